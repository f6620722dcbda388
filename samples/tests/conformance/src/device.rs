// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The device under test, and the expectations that every area shares.

use crate::runner::{Result, Stop};
use ferro_verbs::{
    errno, pattern, Access, Address, Completion, Context, Cq, DeviceAttr, DeviceCaps, Element,
    EventType, Memory, Mr, Pd, QpType, Status,
};
use std::{
    fmt::Debug,
    fs,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

/// How long to wait for something that must not happen. A slow device cannot fail because of it.
pub const QUIET_TIME: Duration = Duration::from_millis(30);

pub const UC: &[QpType] = &[QpType::UC];
pub const UD: &[QpType] = &[QpType::UD];
pub const XRC: &[QpType] = &[QpType::XRC_SEND];
pub const RELIABLE: &[QpType] = &[QpType::RC, QpType::XRC_SEND];
pub const CONNECTED: &[QpType] = &[QpType::RC, QpType::XRC_SEND, QpType::UC];
pub const ALL_TYPES: &[QpType] = &[QpType::RC, QpType::XRC_SEND, QpType::UC, QpType::UD];
/// The transports whose responder has an RQ of its own.
pub const WITH_RQ: &[QpType] = &[QpType::RC, QpType::UC, QpType::UD];

/// The remote access flags of the tests' ordinary MRs and QPs.
pub const REMOTE_ACCESS: Access = Access::REMOTE_WRITE
    .union(Access::REMOTE_READ)
    .union(Access::REMOTE_ATOMIC);
pub const FULL_ACCESS: Access = REMOTE_ACCESS.union(Access::LOCAL_WRITE);

/// Events that a subnet manager may cause at any time.
const SM_EVENTS: [EventType; 5] = [
    EventType::LID_CHANGE,
    EventType::PKEY_CHANGE,
    EventType::GID_CHANGE,
    EventType::SM_CHANGE,
    EventType::CLIENT_REREGISTER,
];

/// An open device, and the transport that the test is to use.
#[derive(Clone)]
pub struct Device {
    pub context: Context,
    pub pd: Pd,
    pub address: Address,
    pub limits: DeviceAttr,
    pub kind: QpType,
}

impl Device {
    pub fn open(device: &str, kind: QpType) -> Result<Self> {
        let context = Context::open(Some(device))?;
        let dev = Self {
            pd: context.alloc_pd()?,
            address: context.address(1)?,
            limits: context.query()?.orig_attr,
            context,
            kind,
        };
        if kind == QpType::XRC_SEND {
            dev.require_cap(DeviceCaps::XRC)?;
        }
        Ok(dev)
    }

    pub fn is_ferro(&self) -> bool {
        fs::read_link(self.context.sysfs().join("device/driver"))
            .is_ok_and(|driver| driver.ends_with("ferro"))
    }

    pub fn require_ferro(&self) -> Result {
        require(self.is_ferro(), "only Ferro offers this")
    }

    /// Skips the test of a limit that a small machine cannot reach. Ferro must advertise none.
    pub fn require_reachable(&self, objects: usize) -> Result {
        require(
            objects <= 1 << 17 || self.is_ferro(),
            &format!("{objects} objects are more than this test can hold"),
        )
    }

    pub fn require_cap(&self, cap: DeviceCaps) -> Result {
        let names: Vec<_> = cap.iter_names().map(|(name, _)| name).collect();
        require(
            self.context.capabilities()?.contains(cap),
            &format!("the device lacks {}", names.join(", ")),
        )
    }

    /// Skips the test if a verb that has no capability bit is not supported. Ferro has them all.
    #[track_caller]
    pub fn skip_if_unsupported<T>(&self, result: ferro_verbs::Result<T>) -> Result<T> {
        match result {
            Err(error) if error.errno == errno::EOPNOTSUPP && !self.is_ferro() => {
                Err(Stop::Skip(error.to_string()))
            }
            result => Ok(result?),
        }
    }

    /// A new region that holds seeded bytes.
    pub fn region(&self, len: usize, access: Access) -> Result<Mr> {
        let memory = Memory::new(len)?;
        memory.write(0, &pattern::bytes(len, memory.address()));
        Ok(self.pd.register(&memory, access)?)
    }

    pub fn require_odp(&self) -> Result {
        let has_odp = self.context.query()?.odp_caps.general_caps != 0;
        require(
            has_odp || self.is_ferro(),
            "the device lacks on-demand paging",
        )
    }

    /// Registers `memory` with on-demand paging and every right.
    pub fn on_demand(&self, memory: &Memory) -> Result<Mr> {
        self.require_odp()?;
        Ok(self.pd.register(memory, FULL_ACCESS | Access::ON_DEMAND)?)
    }

    /// Expects exactly these events, in any order.
    #[track_caller]
    pub fn expect_events(&self, expected: &[(EventType, Element)]) {
        self.expect_events_allowing(expected, &[]);
    }

    /// Expects the `expected` events, and tolerates the `allowed` ones.
    #[track_caller]
    pub fn expect_events_allowing(
        &self,
        expected: &[(EventType, Element)],
        allowed: &[(EventType, Element)],
    ) {
        let mut missing = expected.to_vec();
        loop {
            let timeout = if missing.is_empty() {
                QUIET_TIME
            } else {
                deadline()
            };
            let Some(event) = self.context.next_event(timeout).unwrap() else {
                return assert!(missing.is_empty(), "these events did not come: {missing:?}");
            };
            let event = (event.kind(), event.element());
            match missing.iter().position(|&wanted| wanted == event) {
                Some(index) => drop(missing.remove(index)),
                None if allowed.contains(&event) || SM_EVENTS.contains(&event.0) => {}
                // An XRC target uses SRQs without being attached to one, so this is optional.
                None if self.kind == QpType::XRC_SEND
                    && event.0 == EventType::QP_LAST_WQE_REACHED => {}
                None => panic!("unexpected event {event:?}, while waiting for {missing:?}"),
            }
        }
    }
}

/// The seconds of [`deadline`].
pub static DEADLINE_SECONDS: AtomicU64 = AtomicU64::new(30);

/// How long something that must happen may take.
pub fn deadline() -> Duration {
    Duration::from_secs(DEADLINE_SECONDS.load(Ordering::Relaxed))
}

/// Skips the test unless the device has what it needs.
pub fn require(present: bool, otherwise: &str) -> Result {
    present
        .then_some(())
        .ok_or_else(|| Stop::Skip(otherwise.to_owned()))
}

/// Prints which case of a table a test was in, if it panics.
pub struct Case<T: Debug>(T);

impl<T: Debug> Case<T> {
    pub fn new(case: T) -> Self {
        Self(case)
    }
}

impl<T: Debug> Drop for Case<T> {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("in the case of {:?}", self.0);
        }
    }
}

/// Calls `probe` until it returns a value, and panics at the deadline.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let mut start = None;
    loop {
        if let Some(answer) = (0..256).find_map(|_| probe()) {
            return answer;
        }
        assert!(
            start.get_or_insert_with(Instant::now).elapsed() < deadline(),
            "waited {:?} for {what}",
            deadline()
        );
        thread::yield_now();
    }
}

#[track_caller]
pub fn next_completion(cq: &Cq) -> Completion {
    wait_for("a completion", || cq.poll().unwrap())
}

/// Expects the next completion to end request `id` with `status`.
#[track_caller]
pub fn expect(cq: &Cq, id: u64, status: Status) -> Completion {
    let wc = next_completion(cq);
    assert_eq!((wc.id, wc.status), (id, status), "in {wc:?}");
    wc
}

#[track_caller]
pub fn expect_success(cq: &Cq, id: u64) -> Completion {
    expect(cq, id, Status::SUCCESS)
}

#[track_caller]
pub fn expect_no_completion(cq: &Cq) {
    thread::sleep(QUIET_TIME);
    assert_eq!(cq.poll().unwrap(), None, "no completion was due");
}

/// Expects a call to fail with `errno`.
#[track_caller]
pub fn expect_errno<T>(result: ferro_verbs::Result<T>, errno: i32) -> ferro_verbs::Error {
    let Err(error) = result else {
        panic!("the call succeeded; expected error {errno}")
    };
    assert_eq!(error.errno, errno, "{error}");
    error
}

#[track_caller]
pub fn assert_same_bytes(found: &[u8], expected: &[u8]) {
    if let Some(difference) = pattern::difference(found, expected) {
        panic!("{difference}");
    }
}
