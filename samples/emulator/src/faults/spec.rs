// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reading a rule from its kind and its `key=value` settings.

use super::{words, Action, Fate, Operation, Owner, Rule, Schedule, Selector, Upset};
use crate::Nanos;
use anyhow::{bail, ensure, Context, Result};
use ferro_abi::{
    command::Status,
    completion::{CompletionStatus, Queue},
    limits::MAX_24_BITS,
};

const MILLISECOND: Nanos = 1_000_000;
const MAX_CYCLES: u64 = 10_000;

/// The subnet that a rule must fit.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub nodes: usize,
    pub ports: u8,
}

const WHEN: &str = "nth every after probability count at optional";
const PACKETS: &str = "node port qp owner transport opcode class";
const QPS: &str = "node port qp owner transport opcode";
const FLAP: Upset = Upset::Flap {
    time: 1000 * MILLISECOND,
    cycles: 3,
};

/// Each kind's action before its settings, the keys of its own, and its selectors.
const KINDS: &[(&str, (Action, &str, &str))] = &[
    ("drop", (Action::Packet(Fate::Drop), "", PACKETS)),
    ("duplicate", (Action::Packet(Fate::Duplicate), "", PACKETS)),
    (
        "delay",
        (Action::Packet(Fate::Delay(MILLISECOND)), "time", PACKETS),
    ),
    (
        "reorder",
        (Action::Packet(Fate::Reorder(MILLISECOND)), "time", PACKETS),
    ),
    ("corrupt", (Action::Packet(Fate::Corrupt), "crc", PACKETS)),
    (
        "link-down",
        (Action::Upset(Upset::LinkDown), "time", PACKETS),
    ),
    ("link-up", (Action::Upset(Upset::LinkUp), "", "node port")),
    ("link-flap", (Action::Upset(FLAP), "time cycles", PACKETS)),
    ("rnr", (Action::NotReady, "", QPS)),
    (
        "complete",
        (
            Action::Complete(CompletionStatus::General),
            "status queue",
            QPS,
        ),
    ),
    ("fail-qp", (Action::Upset(Upset::FailQp), "", QPS)),
    (
        "fail-cq",
        (Action::Upset(Upset::FailCq(Queue::Send)), "queue", QPS),
    ),
    ("fail-srq", (Action::Upset(Upset::FailSrq), "", QPS)),
    (
        "fail-command",
        (
            Action::FailCommand(Status::Exhausted),
            "error",
            "node command",
        ),
    ),
    (
        "hang-command",
        (Action::HangCommand(None), "time", "node command"),
    ),
    ("fatal", (Action::Upset(Upset::Fatal), "", PACKETS)),
    (
        "relax",
        (
            Action::Relax(MILLISECOND),
            "time",
            "node port qp owner transport",
        ),
    ),
];

/// A rule that is being read.
pub(super) struct Draft {
    rule: Rule,
    keys: Vec<(&'static str, &'static str)>,
    given: Vec<&'static str>,
    kind: &'static str,
    shape: Shape,
}

impl Draft {
    pub fn new(kind: &str, shape: Shape) -> Result<Self> {
        let kinds = Vec::from_iter(KINDS.iter().map(|&(name, rest)| (name, (name, rest))));
        let (kind, (action, own, selectors)) = words::choose("the kind", kind, &kinds)?;
        let when = if action == Action::Upset(Upset::LinkUp) {
            "at optional"
        } else {
            WHEN
        };
        let keys = [own, selectors, when]
            .into_iter()
            .flat_map(str::split_whitespace);
        Ok(Self {
            rule: Rule {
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
        let key = words::choose(&format!("a key of {}", self.kind), key, &self.keys)?;
        ensure!(!self.given.contains(&key), "{key} is given twice");
        self.given.push(key);
        let Rule {
            text,
            action,
            selector,
            schedule,
        } = &mut self.rule;
        let positive = || words::number(key, value, 1..=u64::MAX).map(Some);
        match key {
            "node" => {
                let lower = value.trim().to_lowercase();
                let digits = lower.strip_prefix("node").unwrap_or(value);
                let node = words::number(key, digits, 0..=self.shape.nodes as u64 - 1)?;
                selector.node = Some(node as usize);
            }
            "port" => {
                selector.port = Some(words::number(key, value, 1..=self.shape.ports.into())? as u8)
            }
            "qp" => selector.qpn = Some(words::number(key, value, 2..=MAX_24_BITS.into())? as u32),
            "owner" => selector.owner = words::choose(key, value, words::OWNERS)?,
            "transport" => selector.service = Some(words::choose(key, value, words::SERVICES)?),
            "opcode" => selector.operation = Some(words::choose(key, value, &operations(*action))?),
            "class" => selector.class = Some(words::class(value)?),
            "command" => selector.command = Some(words::command(value)?),
            "nth" => schedule.nth = positive()?,
            "every" => schedule.every = positive()?,
            "after" => schedule.after = Some(words::number(key, value, 0..=u64::MAX)?),
            "count" => schedule.count = positive()?,
            "probability" => schedule.probability = Some(words::probability(value)?),
            "at" => schedule.at = words::time(key, value)?,
            "optional" => {
                let answers = [
                    ("yes", true),
                    ("no", false),
                    ("true", true),
                    ("false", false),
                ];
                schedule.optional = words::choose(key, value, &answers)?;
            }
            "queue" if matches!(action, Action::Complete(_)) => {
                selector.queue = Some(words::choose(key, value, words::QUEUES)?);
            }
            _ => *action = adjusted(*action, key, value)?,
        }
        let value = value.to_lowercase().replace(char::is_whitespace, "");
        text.push_str(&format!(" {key}={value}"));
        Ok(())
    }

    pub fn finish(self) -> Result<Rule> {
        let Self {
            mut rule, given, ..
        } = self;
        let is_timed = rule.is_timed();
        let Rule {
            action,
            selector,
            schedule,
            ..
        } = &mut rule;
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
        // What breaks a QP aims at the user's program, and not at IPoIB beside it.
        let breaks_a_qp = match *action {
            Action::Upset(upset) => upset.is_of_a_qp(),
            other => matches!(other, Action::NotReady | Action::Complete(_)),
        };
        if breaks_a_qp && !given.contains(&"owner") && selector.qpn.is_none() {
            selector.owner = Some(Owner::User);
        }
        let repeats = matches!(
            action,
            Action::Packet(_) | Action::NotReady | Action::Relax(_)
        ) || schedule.every.or(schedule.after).is_some()
            || schedule.probability.is_some();
        if !repeats && !is_timed {
            schedule.count.get_or_insert(1);
        }
        Ok(rule)
    }
}

/// The opcodes that an action can meet.
fn operations(action: Action) -> Vec<(&'static str, Operation)> {
    match action {
        Action::NotReady => words::OPERATIONS[..2].to_vec(),
        Action::Complete(_) => [words::OPERATIONS, words::LOCAL_OPERATIONS].concat(),
        _ => [words::OPERATIONS, words::RESPONSES].concat(),
    }
}

/// Applies one of a kind's own keys.
fn adjusted(action: Action, key: &str, value: &str) -> Result<Action> {
    let time = || words::time(key, value);
    Ok(match action {
        Action::Packet(Fate::Delay(_)) => Action::Packet(Fate::Delay(time()?)),
        Action::Packet(Fate::Reorder(_)) => Action::Packet(Fate::Reorder(time()?)),
        Action::Packet(_) => {
            let fates = [("bad", Fate::Corrupt), ("good", Fate::CorruptSilently)];
            Action::Packet(words::choose(key, value, &fates)?)
        }
        Action::Upset(Upset::LinkDown) => Action::Upset(Upset::Flap {
            time: time()?,
            cycles: 1,
        }),
        Action::Upset(Upset::Flap { cycles, .. }) if key == "time" => Action::Upset(Upset::Flap {
            time: time()?,
            cycles,
        }),
        Action::Upset(Upset::Flap { time, .. }) => {
            let cycles = words::number(key, value, 1..=MAX_CYCLES)?;
            Action::Upset(Upset::Flap { time, cycles })
        }
        Action::Upset(_) => Action::Upset(Upset::FailCq(words::choose(key, value, words::QUEUES)?)),
        Action::Complete(_) => Action::Complete(words::status(value)?),
        Action::FailCommand(_) => {
            Action::FailCommand(words::choose(key, value, words::COMMAND_ERRORS)?)
        }
        Action::HangCommand(_) => Action::HangCommand(Some(time()?)),
        Action::Relax(_) => Action::Relax(time()?),
        Action::NotReady => bail!("rnr has no key {key}"),
    })
}

impl Rule {
    /// Reads `KIND KEY=VALUE...`, with spaces or commas between the parts.
    pub fn parse(spec: &str, shape: Shape) -> Result<Self> {
        let read = || {
            let tight = Vec::from_iter(spec.split('=').map(str::trim)).join("=");
            let mut parts = tight
                .split(|c: char| c.is_whitespace() || c == ',' || c == ':')
                .filter(|part| !part.is_empty());
            let mut draft = Draft::new(parts.next().unwrap_or_default(), shape)?;
            for part in parts {
                let setting = part.split_once('=');
                let (key, value) = setting.with_context(|| format!("{part:?} is not KEY=VALUE"))?;
                draft.set(key, value)?;
            }
            draft.finish()
        };
        read().with_context(|| format!("fault {spec:?}"))
    }
}
