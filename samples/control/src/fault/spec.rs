// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Parses a fault from its kind and its `key=value` settings.

use super::{
    values, Action, Errno, Fault, Nanos, Operation, Owner, PacketAction, Queue, Schedule, Selector,
    StateChange,
};
use crate::Shape;
use anyhow::{anyhow, bail, ensure, Context, Result};

const MILLISECOND: Nanos = 1_000_000;
const MAX_CYCLES: u64 = 10_000;

const MAX_QPN: u64 = 0xff_ffff;

const SCHEDULE_KEYS: &str = "nth every after probability count at optional";
const PACKET_SELECTORS: &str = "node port qp owner transport opcode class";
const QP_SELECTORS: &str = "node port qp owner transport opcode";
const MEMORY_SELECTORS: &str = "node port qp owner transport";
const FLAP: StateChange = StateChange::Flap {
    time: 1000 * MILLISECOND,
    cycles: 3,
};

/// For each kind: its default action, the keys that adjust that action, and its selectors.
const KINDS: &[(&str, (Action, &str, &str))] = &[
    (
        "drop",
        (Action::Packet(PacketAction::Drop), "", PACKET_SELECTORS),
    ),
    (
        "duplicate",
        (
            Action::Packet(PacketAction::Duplicate),
            "",
            PACKET_SELECTORS,
        ),
    ),
    (
        "delay",
        (
            Action::Packet(PacketAction::Delay(MILLISECOND)),
            "time",
            PACKET_SELECTORS,
        ),
    ),
    (
        "reorder",
        (
            Action::Packet(PacketAction::Reorder(MILLISECOND)),
            "time",
            PACKET_SELECTORS,
        ),
    ),
    (
        "corrupt",
        (
            Action::Packet(PacketAction::Corrupt),
            "crc",
            PACKET_SELECTORS,
        ),
    ),
    (
        "ecn",
        (Action::Packet(PacketAction::MarkEcn), "", PACKET_SELECTORS),
    ),
    (
        "link-down",
        (
            Action::State(StateChange::LinkDown),
            "time",
            PACKET_SELECTORS,
        ),
    ),
    (
        "link-up",
        (Action::State(StateChange::LinkUp), "", "node port"),
    ),
    (
        "link-flap",
        (Action::State(FLAP), "time cycles", PACKET_SELECTORS),
    ),
    ("rnr", (Action::Rnr, "", QP_SELECTORS)),
    (
        "complete",
        (
            Action::Complete(values::GENERAL_ERROR),
            "status queue",
            QP_SELECTORS,
        ),
    ),
    (
        "fail-qp",
        (Action::State(StateChange::FailQp), "", QP_SELECTORS),
    ),
    (
        "fail-cq",
        (
            Action::State(StateChange::FailCq(Queue::Send)),
            "queue",
            QP_SELECTORS,
        ),
    ),
    (
        "fail-srq",
        (Action::State(StateChange::FailSrq), "", QP_SELECTORS),
    ),
    (
        "fail-command",
        (
            Action::FailCommand(Errno::NoMemory),
            "error",
            "node command",
        ),
    ),
    (
        "hang-command",
        (Action::HangCommand(None), "time", "node command"),
    ),
    (
        "fatal",
        (Action::State(StateChange::Fatal), "", PACKET_SELECTORS),
    ),
    (
        "relax",
        (Action::Relax(MILLISECOND), "time", MEMORY_SELECTORS),
    ),
    (
        "delay-page-fault",
        (
            Action::DelayPageFault(10 * MILLISECOND),
            "time",
            MEMORY_SELECTORS,
        ),
    ),
    (
        "fail-page-fault",
        (Action::FailPageFault, "", MEMORY_SELECTORS),
    ),
];

/// Builds a fault from its settings, for both specs and plans.
pub(super) struct Builder {
    fault: Fault,
    keys: Vec<(&'static str, &'static str)>,
    given: Vec<&'static str>,
    kind: &'static str,
    shape: Shape,
}

impl Builder {
    pub fn new(kind: &str, shape: Shape) -> Result<Self> {
        let kinds = Vec::from_iter(KINDS.iter().map(|&(name, rest)| (name, (name, rest))));
        let (kind, (action, own, selectors)) = values::choose("the kind", kind, &kinds)?;
        let when = if action == Action::State(StateChange::LinkUp) {
            "at optional"
        } else {
            SCHEDULE_KEYS
        };
        let keys = [own, selectors, when]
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
                let (first, nodes) = (self.shape.first_node as u64, self.shape.nodes as u64);
                let node = values::number(key, digits, first..=first + nodes - 1)
                    .map_err(|error| anyhow!("{error} (the number of nodes is {nodes})"))?;
                selector.node = Some((node - first) as usize);
            }
            "port" => {
                selector.port = Some(values::number(key, value, 1..=self.shape.ports.into())? as u8)
            }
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

    pub fn finish(self) -> Result<Fault> {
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

/// Applies a key that adjusts the action.
fn with_setting(action: Action, key: &str, value: &str) -> Result<Action> {
    let time = || values::time(key, value);
    Ok(match action {
        Action::Packet(PacketAction::Delay(_)) => Action::Packet(PacketAction::Delay(time()?)),
        Action::Packet(PacketAction::Reorder(_)) => Action::Packet(PacketAction::Reorder(time()?)),
        Action::Packet(_) => {
            let actions = [
                ("bad", PacketAction::Corrupt),
                ("good", PacketAction::CorruptSilently),
            ];
            Action::Packet(values::choose(key, value, &actions)?)
        }
        Action::State(StateChange::LinkDown) => Action::State(StateChange::Flap {
            time: time()?,
            cycles: 1,
        }),
        Action::State(StateChange::Flap { cycles, .. }) if key == "time" => {
            Action::State(StateChange::Flap {
                time: time()?,
                cycles,
            })
        }
        Action::State(StateChange::Flap { time, .. }) => {
            let cycles = values::number(key, value, 1..=MAX_CYCLES)?;
            Action::State(StateChange::Flap { time, cycles })
        }
        Action::State(_) => Action::State(StateChange::FailCq(values::choose(
            key,
            value,
            values::QUEUES,
        )?)),
        Action::Complete(_) => Action::Complete(values::status(value)?),
        Action::FailCommand(_) => {
            Action::FailCommand(values::choose(key, value, values::COMMAND_ERRORS)?)
        }
        Action::HangCommand(_) => Action::HangCommand(Some(time()?)),
        Action::Relax(_) => Action::Relax(time()?),
        Action::DelayPageFault(_) => Action::DelayPageFault(time()?),
        Action::Rnr | Action::FailPageFault => bail!("this kind has no key {key}"),
    })
}

impl Fault {
    /// Reads `KIND KEY=VALUE...`, with spaces or commas between the parts.
    pub fn parse(spec: &str, shape: Shape) -> Result<Self> {
        let read = || {
            let tight = Vec::from_iter(spec.split('=').map(str::trim)).join("=");
            let mut parts = tight
                .split(|c: char| c.is_whitespace() || c == ',' || c == ':')
                .filter(|part| !part.is_empty());
            let mut builder = Builder::new(parts.next().unwrap_or_default(), shape)?;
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
