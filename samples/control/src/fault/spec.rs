// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Parses a fault from its kind and its `key=value` settings.

use super::{
    kinds::{schedule_keys, with_setting, KINDS},
    values, Action, Fault, Operation, Owner, PacketAction, Queue, Schedule, Selector, StateChange,
};
use crate::Shape;
use anyhow::{anyhow, bail, ensure, Context, Result};
use ferro_topology::PortId;

const MAX_QPN: u64 = 0xff_ffff;

/// Builds a fault from its settings, for both specs and plans.
pub(super) struct Builder<'a> {
    fault: Fault,
    keys: Vec<(&'static str, &'static str)>,
    given: Vec<&'static str>,
    kind: &'static str,
    shape: &'a Shape,
    /// As it was typed. Its range depends on the other keys.
    port: Option<String>,
}

impl<'a> Builder<'a> {
    pub fn new(kind: &str, shape: &'a Shape) -> Result<Self> {
        let kinds = Vec::from_iter(KINDS.iter().map(|&(name, rest)| (name, (name, rest))));
        let (kind, (action, own, selectors)) = values::choose("the kind", kind, &kinds)?;
        let keys = [own, selectors, schedule_keys(action)]
            .into_iter()
            .flat_map(str::split_whitespace);
        Ok(Self {
            fault: Fault {
                text: kind.into(),
                action,
                selector: Selector::default(),
                schedule: Schedule::default(),
            },
            keys: keys.map(|key| (key, key)).collect(),
            given: Vec::new(),
            kind,
            shape,
            port: None,
        })
    }

    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let key = values::choose(&format!("a key of {}", self.kind), key, &self.keys)?;
        ensure!(!self.given.contains(&key), "{key} is given twice");
        self.given.push(key);
        let Fault {
            text,
            action,
            selector,
            schedule,
        } = &mut self.fault;
        let positive = || values::number(key, value, 1..=u64::MAX).map(Some);
        match key {
            "node" => {
                let lower = value.trim().to_lowercase();
                let digits = lower.strip_prefix("node").unwrap_or(value);
                let (first, nodes) = (
                    self.shape.first_node as u64,
                    self.shape.topology.guests as u64,
                );
                let node = values::number(key, digits, first..=first + nodes - 1)
                    .map_err(|error| anyhow!("{error} (the number of nodes is {nodes})"))?;
                selector.node = Some((node - first) as usize);
            }
            "switch" | "adapter" => {
                ensure!(
                    !self.shape.is_roce(),
                    "{key} needs InfiniBand; on RoCE, select by node"
                );
                ensure!(
                    selector.device.is_none(),
                    "give a switch or an adapter, not both"
                );
                let topology = &self.shape.topology;
                let device = topology.find(key == "switch", value)?;
                selector.device = Some(device);
                let name = match values::quote(value.trim()) {
                    Some(name) => name,
                    None => format!("{:#x}", topology.nodes[device].guid),
                };
                text.push_str(&format!(" {key}={name}"));
                return Ok(());
            }
            "port" => self.port = Some(value.into()),
            "qp" => selector.qpn = Some(values::number(key, value, 2..=MAX_QPN)? as u32),
            "owner" => selector.owner = values::choose(key, value, values::OWNERS)?,
            "transport" => {
                selector.transport = Some(values::choose(key, value, values::TRANSPORTS)?)
            }
            "opcode" => {
                selector.operation = Some(values::choose(key, value, &operations(*action))?)
            }
            "class" => selector.class = Some(values::class(value)?),
            "command" => selector.command = Some(values::command(value)?),
            "nth" => schedule.nth = positive()?,
            "every" => schedule.every = positive()?,
            "after" => schedule.after = Some(values::number(key, value, 0..=u64::MAX)?),
            "count" => schedule.count = positive()?,
            "probability" => schedule.probability = Some(values::probability(value)?),
            "at" => schedule.at = values::time(key, value)?,
            "optional" => {
                let answers = [
                    ("yes", true),
                    ("no", false),
                    ("true", true),
                    ("false", false),
                ];
                schedule.optional = values::choose(key, value, &answers)?;
            }
            "queue" if matches!(action, Action::Complete(_)) => {
                selector.queue = Some(values::choose(key, value, values::QUEUES)?);
            }
            _ => *action = with_setting(*action, key, value)?,
        }
        let value = value.to_lowercase().replace(char::is_whitespace, "");
        text.push_str(&format!(" {key}={value}"));
        Ok(())
    }

    /// Checks that the selected ports exist, and that the action can apply to them.
    fn select_ports(&mut self) -> Result<()> {
        let (selector, topology) = (&mut self.fault.selector, &self.shape.topology);
        let of_sender = ["node", "qp", "owner", "transport"];
        if let Some(key) = of_sender.iter().find(|key| self.given.contains(key)) {
            ensure!(
                selector.device.is_none(),
                "{key} selects a sender, so it goes with neither switch nor adapter"
            );
        }
        let node = selector.device.or(selector.node);
        if let Some(text) = &self.port {
            let most = node.map_or(self.shape.ports(), |node| topology.nodes[node].port_count());
            let port = values::number("port", text, 1..=most.into())? as u8;
            selector.port = Some(port);
            if let Some(id) = node.map(|node| PortId { node, port }) {
                let name = topology.port_name(id);
                ensure!(topology.cable_at(id).is_some(), "{name} has no cable");
            }
        }
        let has_one_of = |keys: [&str; 2]| keys.iter().any(|key| self.given.contains(key));
        match self.fault.action {
            Action::State(change) if change.targets_switch() && selector.device.is_none() => {
                bail!("{} needs switch=NAME", self.kind)
            }
            Action::State(StateChange::Degrade(_)) => {
                ensure!(!self.shape.is_roce(), "degrade needs InfiniBand");
                ensure!(
                    has_one_of(["width", "speed"]),
                    "degrade needs a width or a speed"
                );
            }
            Action::State(StateChange::Counter(_)) => {
                ensure!(
                    has_one_of(["value", "rate"]),
                    "counter needs a value or a rate"
                )
            }
            _ => {}
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Fault> {
        self.select_ports()?;
        let Self {
            mut fault,
            given,
            shape,
            ..
        } = self;
        ensure!(
            fault.action != Action::Packet(PacketAction::MarkEcn) || shape.is_roce(),
            "ecn needs --link roce"
        );
        let is_timed = fault.is_timed();
        let Fault {
            action,
            selector,
            schedule,
            ..
        } = &mut fault;
        ensure!(
            schedule.nth.is_none() || schedule.every.or(schedule.after).is_none(),
            "nth goes with neither every nor after"
        );
        ensure!(
            selector.queue != Some(Queue::Receive)
                || matches!(
                    selector.operation,
                    None | Some(Operation::Send | Operation::Write)
                ),
            "only opcode=send and opcode=write complete a receive"
        );
        // By default, faults that break a QP spare the kernel's QPs, such as IPoIB's.
        let breaks_a_qp = match *action {
            Action::State(change) => change.targets_qp(),
            other => matches!(other, Action::Rnr | Action::Complete(_)),
        };
        if breaks_a_qp && !given.contains(&"owner") && selector.qpn.is_none() {
            selector.owner = Some(Owner::User);
        }
        let repeats = matches!(
            action,
            Action::Packet(_) | Action::Rnr | Action::Relax(_) | Action::DelayPageFault(_)
        ) || schedule.every.or(schedule.after).is_some()
            || schedule.probability.is_some();
        if !repeats && !is_timed {
            schedule.count.get_or_insert(1);
        }
        Ok(fault)
    }
}

/// The opcodes that can be selected for an action.
fn operations(action: Action) -> Vec<(&'static str, Operation)> {
    match action {
        Action::Rnr => values::OPERATIONS[..2].to_vec(),
        Action::Complete(_) => [values::OPERATIONS, values::LOCAL_OPERATIONS].concat(),
        _ => [values::OPERATIONS, values::RESPONSES].concat(),
    }
}

impl Fault {
    /// Reads `KIND KEY=VALUE...`, with spaces or commas between the parts. A value may be in quotes.
    pub fn parse(spec: &str, shape: &Shape) -> Result<Self> {
        let read = || {
            let mut parts = values::words(spec)?.into_iter();
            let mut builder = Builder::new(&parts.next().unwrap_or_default(), shape)?;
            for part in parts {
                let setting = part.split_once('=');
                let (key, value) = setting.with_context(|| format!("{part:?} is not KEY=VALUE"))?;
                builder.set(key, value)?;
            }
            builder.finish()
        };
        read().with_context(|| format!("fault {spec:?}"))
    }
}
