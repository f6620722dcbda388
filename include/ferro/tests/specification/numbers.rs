// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Numbers and bits. Where a page has a table of them, the page itself is read.

use ferro_abi::{
    cause::Cause,
    command::*,
    completion::*,
    counters,
    event::EventKind,
    memory::*,
    qp::*,
    registers::*,
    work::{SendFlags, SendOpcode},
};

const DEVICE: &str = include_str!("../../../../Documentation/device.rst");
const COMMANDS: &str = include_str!("../../../../Documentation/device-commands.rst");
const MEMORY: &str = include_str!("../../../../Documentation/device-memory.rst");
const QUEUES: &str = include_str!("../../../../Documentation/device-queues.rst");
const TRANSPORT: &str = include_str!("../../../../Documentation/device-transport.rst");

/// Expects a row of a table that starts with the number and the name.
#[track_caller]
fn listed(page: &str, number: usize, name: &str) {
    let found = page.lines().any(|line| {
        let mut cells = line.split_whitespace().map(|cell| cell.trim_matches('`'));
        let numbers = [number.to_string(), format!("{number:#04x}")];
        cells
            .next()
            .is_some_and(|cell| numbers.iter().any(|n| n == cell))
            && cells.next() == Some(name)
    });
    assert!(found, "the specification has no row for {name} = {number}");
}

#[test]
fn every_choice_is_in_its_table() {
    macro_rules! tables {
        ($($page:ident: $($kind:ident)*;)*) => {$($(
            for &choice in $kind::ALL {
                listed($page, choice as usize, &format!("{choice:?}"));
            }
        )*)*};
    }
    let commands = &[COMMANDS, MEMORY].concat();
    tables! {
        DEVICE: EventKind;
        commands: Opcode Status;
        MEMORY: RegionKind FaultError;
        QUEUES: SendOpcode CompletionStatus Cause;
    }
    for (index, name) in counters::NAMES.iter().enumerate() {
        listed(TRANSPORT, index, name.to_str().unwrap());
    }
    for bit in (0..32).filter(|bit| Access::KNOWN.contains(Access(1 << bit))) {
        listed(MEMORY, bit, &Access(1 << bit).to_string());
    }
}

#[test]
fn registers() {
    macro_rules! offsets {
        ($($name:ident)*) => {$(listed(DEVICE, $name, stringify!($name));)*};
    }
    offsets!(VERSION STATE CONTROL COMMAND_QUEUE_LOW COMMAND_QUEUE_HIGH COMMAND_DOORBELL);
    offsets!(EVENT_DOORBELL DOORBELL_STRIDE QP_DOORBELL CLOCK);
    assert_eq!(
        (VENDOR_ID, DEVICE_ID, CLASS_CODE),
        (0x1af4, 0x10f0, 0x020700)
    );
    assert_eq!((DEVICE_ABI_VERSION, CONTROL_BAR, DOORBELL_BAR), (1, 0, 2));
    assert_eq!(
        (COMMAND_SLOTS, COMMAND_SLOT_BYTES, EXTENT_LISTS),
        (8, 512, 8)
    );
}

#[test]
fn choices_given_in_the_text() {
    macro_rules! numbers {
        ($($kind:ident => $expected:expr;)*) => {$(
            let all = $kind::ALL.iter().map(|&choice| format!("{} {choice:?}", choice as u32));
            assert_eq!(all.collect::<Vec<_>>().join(", "), $expected);
        )*};
    }
    numbers! {
        DeviceState => "0 Reset, 1 Running, 2 Fatal";
        Control => "0 Reset, 1 Enable";
        ObjectKind => "0 Context, 1 Pd, 2 Xrcd, 3 Region, 4 Cq, 5 Srq, 6 Qp, 7 Memory, 8 CounterSet";
        QpType => "0 Smi, 1 Gsi, 2 Rc, 3 Uc, 4 Ud, 9 XrcInitiator, 10 XrcTarget";
        QpState => "0 Reset, 1 Init, 2 Rtr, 3 Rts, 4 Sqd, 5 Sqe, 6 Error";
        MigrationState => "0 Migrated, 1 Rearm, 2 Armed";
        Queue => "0 Send, 1 Receive, 2 SharedReceive";
        CompletionOpcode => "0 Send, 1 Write, 2 Read, 3 CompareSwap, 4 FetchAdd, 5 BindWindow, \
            6 LocalInvalidate, 8 Flush, 9 AtomicWrite, 32 FastRegister, 128 Receive, \
            129 ReceiveWriteWithImmediate";
    }
}

#[test]
fn bits_given_in_the_text() {
    macro_rules! bits {
        ($($set:ident: $($bit:literal $flag:ident)*;)*) => {$($(
            assert_eq!($set::$flag.0, 1 << $bit, stringify!($flag));
        )*)*};
    }
    bits! {
        Features: 0 DOORBELL_STRIDE 1 EXTENT_LISTS 2 SHADOW_DOORBELL 3 ROCE 4 ODP
            5 DEVICE_MEMORY 6 COUNTER_SETS 7 CQ_MODERATION;
        SendFlags: 0 FENCE 1 SIGNALED 2 SOLICITED 3 INLINE;
        CompletionFlags: 0 GRH 1 IMMEDIATE 3 INVALIDATED;
        RegionChanges: 0 TRANSLATION 1 PD 2 ACCESS;
        SrqChanges: 0 RING 1 LIMIT;
        QpFlags: 0 SIGNAL_ALL 1 BLOCK_MULTICAST_LOOPBACK;
        QpMask: 0 STATE 2 EN_SQD_ASYNC_NOTIFY 3 ACCESS_FLAGS 4 PKEY_INDEX 5 PORT 6 QKEY 7 AV
            8 PATH_MTU 9 TIMEOUT 10 RETRY_CNT 11 RNR_RETRY 12 RQ_PSN 13 MAX_QP_RD_ATOMIC
            14 ALT_PATH 15 MIN_RNR_TIMER 16 SQ_PSN 17 MAX_DEST_RD_ATOMIC 18 PATH_MIG_STATE
            20 DEST_QPN;
    }
}
