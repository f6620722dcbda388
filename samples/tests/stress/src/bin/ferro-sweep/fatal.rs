// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Verbs that must not fail, since memory is reused after them. If the device fails the command,
//! the verb still succeeds and the driver declares the device dead.

use crate::{
    injector::{CommandInjector, Injector},
    probe::PciFunction,
    trial::Sweep,
};
use anyhow::{ensure, Context as _, Result};
use ferro_stress::{
    loopback::{wait_for, Loopback, ALL_ACCESS, GROUP, GROUP_LID},
    resources::ResourceCounter,
};
use ferro_verbs::{Context, EventType, Memory, MwType, QpType, State, PAGE};
use std::time::Duration;

/// Sets up its objects, and calls the closure to arm the fault just before the verb.
type Scenario = fn(&Loopback, &dyn Fn() -> Result<()>) -> Result<()>;

/// The name, the command that fails, and what sends it.
const CASES: [(&str, &str, Scenario); 11] = [
    ("multicast/detach", "multicast", |loopback, arm| {
        let qp = loopback.self_connected_qp(QpType::UD)?;
        qp.attach(GROUP, GROUP_LID)?;
        arm()?;
        Ok(qp.detach(GROUP, GROUP_LID)?)
    }),
    ("modify/err", "modify-qp", |loopback, arm| {
        stop(loopback, arm, State::ERR)
    }),
    ("modify/reset", "modify-qp", |loopback, arm| {
        stop(loopback, arm, State::RESET)
    }),
    ("destroy/context", "destroy", |_, arm| {
        destroy(Context::open(None)?, arm)
    }),
    ("destroy/pd", "destroy", |loopback, arm| {
        destroy(loopback.context.alloc_pd()?, arm)
    }),
    ("destroy/xrcd", "destroy", |loopback, arm| {
        destroy(loopback.context.private_xrcd()?, arm)
    }),
    ("destroy/mr", "destroy", |loopback, arm| {
        destroy(loopback.pd.register(&Memory::new(PAGE)?, ALL_ACCESS)?, arm)
    }),
    ("destroy/mw", "destroy", |loopback, arm| {
        destroy(loopback.pd.alloc_mw(MwType::TYPE_2)?, arm)
    }),
    ("destroy/cq", "destroy", |loopback, arm| {
        destroy(loopback.context.create_cq(4)?, arm)
    }),
    ("destroy/srq", "destroy", |loopback, arm| {
        destroy(loopback.pd.create_srq(4, 1)?, arm)
    }),
    ("destroy/qp", "destroy", |loopback, arm| {
        destroy(loopback.self_connected_qp(QpType::RC)?, arm)
    }),
];

fn stop(loopback: &Loopback, arm: &dyn Fn() -> Result<()>, state: State) -> Result<()> {
    let qp = loopback.self_connected_qp(QpType::RC)?;
    arm()?;
    Ok(qp.set_state(state)?)
}

/// Dropping an object panics if its verb fails.
fn destroy<T>(_object: T, arm: &dyn Fn() -> Result<()>) -> Result<()> {
    arm()
}

pub fn run(sweep: &mut Sweep) -> Result<()> {
    let function = PciFunction::new(&sweep.resources)?;
    let mut cases = Vec::from_iter(CASES.iter().filter(|case| case.0.contains(&sweep.only)));
    // The sample always has the first.
    sweep.random.shuffle(cases.get_mut(1..).unwrap_or_default());
    cases.truncate(sweep.sample.map_or(usize::MAX, |more| 1 + more as usize));
    for &(name, command, scenario) in cases {
        check_device_fails(&sweep.resources, command, scenario).context(name)?;
        function.unbind()?;
        function.restore().context(name)?;
        println!("{name}: 1 steps, fatal=1");
    }
    Ok(())
}

fn check_device_fails(
    resources: &ResourceCounter,
    command: &str,
    scenario: Scenario,
) -> Result<()> {
    let injector = CommandInjector::named(resources, command);
    let before = resources.snapshot()?;
    let loopback = Loopback::open()?;
    scenario(&loopback, &|| injector.arm(Some(1)))?;
    ensure!(injector.disarm()? == 1, "the command did not fail");
    wait_for("DEVICE_FATAL", || {
        let event = loopback.context.next_event(Duration::from_millis(100))?;
        Ok(event.filter(|event| event.kind() == EventType::DEVICE_FATAL))
    })?;
    // The loopback buffer is still pinned, and the device must have unmapped it by now.
    let extents = resources.snapshot()?.of("device extents");
    ensure!(extents == 0, "the device still has {extents} extents");
    drop(loopback);
    (resources.snapshot()?.without("device")).must_equal(&before.without("device"))
}
