// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The kinds of fault, and the keys that each one takes.

use super::{values, Action, CounterChange, Errno, Nanos, PacketAction, Queue, StateChange};
use anyhow::{bail, Error, Result};
use ferro_ib::management::{LinkMode, PortCounter};

const MILLISECOND: Nanos = 1_000_000;
const MAX_CYCLES: u64 = 10_000;

const PACKET_SELECTORS: &str = "node port qp owner transport opcode class";
const CABLE_SELECTORS: &str = "node port qp owner transport opcode class switch adapter";
const PORT_SELECTORS: &str = "node port switch adapter";
const QP_SELECTORS: &str = "node port qp owner transport opcode";
const MEMORY_SELECTORS: &str = "node port qp owner transport";
const FLAP: StateChange = StateChange::Flap {
    time: 1000 * MILLISECOND,
    cycles: 3,
};
const COUNTER: StateChange = StateChange::Counter(CounterChange {
    counter: PortCounter::SymbolErrors,
    value: None,
    per_second: 0,
});

/// For each kind: its default action, the keys that adjust that action, and its selectors.
pub(super) const KINDS: &[(&str, (Action, &str, &str))] = &[
    (
        "drop",
        (Action::Packet(PacketAction::Drop), "", CABLE_SELECTORS),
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
            CABLE_SELECTORS,
        ),
    ),
    (
        "link-up",
        (Action::State(StateChange::LinkUp), "", PORT_SELECTORS),
    ),
    (
        "link-flap",
        (Action::State(FLAP), "time cycles", CABLE_SELECTORS),
    ),
    (
        "degrade",
        (
            Action::State(StateChange::Degrade(LinkMode::FASTEST)),
            "width speed",
            CABLE_SELECTORS,
        ),
    ),
    (
        "switch-down",
        (
            Action::State(StateChange::SwitchDown(None)),
            "time",
            "switch opcode class",
        ),
    ),
    (
        "switch-up",
        (Action::State(StateChange::SwitchUp), "", "switch"),
    ),
    (
        "counter",
        (Action::State(COUNTER), "name value rate", PORT_SELECTORS),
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

/// The keys that say when a fault with this action fires.
pub(super) fn schedule_keys(action: Action) -> &'static str {
    match action {
        Action::State(StateChange::LinkUp | StateChange::SwitchUp | StateChange::Counter(_)) => {
            "at optional"
        }
        _ => "nth every after probability count at optional",
    }
}

/// Applies a key that adjusts the action.
pub(super) fn with_setting(action: Action, key: &str, value: &str) -> Result<Action> {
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
        Action::State(StateChange::Degrade(mut limit)) => {
            match key {
                "width" => limit.width = value.trim().parse().map_err(Error::msg)?,
                _ => limit.speed = value.trim().parse().map_err(Error::msg)?,
            }
            Action::State(StateChange::Degrade(limit))
        }
        Action::State(StateChange::SwitchDown(_)) => {
            Action::State(StateChange::SwitchDown(Some(time()?)))
        }
        Action::State(StateChange::Counter(mut change)) => {
            match key {
                "name" => change.counter = values::choose(key, value, PortCounter::ALL)?,
                "value" => change.value = Some(values::number(key, value, 0..=u64::MAX)?),
                _ => {
                    let rate = value.trim().trim_end_matches("/s");
                    change.per_second = values::number(key, rate, 1..=u64::MAX)?;
                }
            }
            Action::State(StateChange::Counter(change))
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
