// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Verbs that must not fail, since memory is reused after them. If the device refuses one, the verb
//! succeeds and the driver gives up on the device.

use crate::{
    injector::{Commands, Injector},
    probe::Function,
    trial::Sweep,
};
use anyhow::{ensure, Context as _, Result};
use ferro_stress::{
    census::Census,
    loopback::{wait_for, Loopback, ALL_RIGHTS, GROUP, GROUP_LID},
};
use ferro_verbs::{Context, EventType, Memory, MwType, QpType, State, PAGE};
use std::time::Duration;

/// Makes what it needs, and calls the closure just before the verb.
type Scenario = fn(&Loopback, &dyn Fn() -> Result<()>) -> Result<()>;

/// The name, the command that fails, and what sends it.
const CASES: [(&str, &str, Scenario); 11] = [
    ("multicast/detach", "multicast", |rig, arm| {
        let qp = rig.looped_qp(QpType::UD)?;
        qp.attach(GROUP, GROUP_LID)?;
        arm()?;
        Ok(qp.detach(GROUP, GROUP_LID)?)
    }),
    ("modify/err", "modify-qp", |rig, arm| {
        stop(rig, arm, State::ERR)
    }),
    ("modify/reset", "modify-qp", |rig, arm| {
        stop(rig, arm, State::RESET)
    }),
    ("destroy/context", "destroy", |_, arm| {
        destroy(Context::open(None)?, arm)
    }),
    ("destroy/pd", "destroy", |rig, arm| {
        destroy(rig.context.alloc_pd()?, arm)
    }),
    ("destroy/xrcd", "destroy", |rig, arm| {
        destroy(rig.context.private_xrcd()?, arm)
    }),
    ("destroy/mr", "destroy", |rig, arm| {
        destroy(rig.pd.register(&Memory::new(PAGE)?, ALL_RIGHTS)?, arm)
    }),
    ("destroy/mw", "destroy", |rig, arm| {
        destroy(rig.pd.alloc_mw(MwType::TYPE_2)?, arm)
    }),
    ("destroy/cq", "destroy", |rig, arm| {
        destroy(rig.context.create_cq(4)?, arm)
    }),
    ("destroy/srq", "destroy", |rig, arm| {
        destroy(rig.pd.create_srq(4, 1)?, arm)
    }),
    ("destroy/qp", "destroy", |rig, arm| {
        destroy(rig.looped_qp(QpType::RC)?, arm)
    }),
];

fn stop(rig: &Loopback, arm: &dyn Fn() -> Result<()>, state: State) -> Result<()> {
    let qp = rig.looped_qp(QpType::RC)?;
    arm()?;
    Ok(qp.set_state(state)?)
}

/// Dropping an object panics if its verb fails.
fn destroy<T>(_object: T, arm: &dyn Fn() -> Result<()>) -> Result<()> {
    arm()
}

pub fn run(sweep: &mut Sweep) -> Result<()> {
    let function = Function::new(&sweep.census)?;
    let mut cases = Vec::from_iter(CASES.iter().filter(|case| case.0.contains(&sweep.only)));
    // The sample always has the first.
    sweep.random.shuffle(cases.get_mut(1..).unwrap_or_default());
    cases.truncate(sweep.sample.map_or(usize::MAX, |more| 1 + more as usize));
    for &(name, command, scenario) in cases {
        gives_up(&sweep.census, command, scenario).context(name)?;
        function.unbind()?;
        function.restore().context(name)?;
        println!("{name}: 1 steps, fatal=1");
    }
    Ok(())
}

fn gives_up(census: &Census, command: &str, scenario: Scenario) -> Result<()> {
    let injector = Commands::named(census, command);
    let before = census.take()?;
    let rig = Loopback::open()?;
    scenario(&rig, &|| injector.arm(Some(1)))?;
    ensure!(injector.disarm()? == 1, "the command did not fail");
    wait_for("DEVICE_FATAL", || {
        let event = rig.context.next_event(Duration::from_millis(100))?;
        Ok(event.filter(|event| event.kind() == EventType::DEVICE_FATAL))
    })?;
    // The rig's memory is still pinned, and the device must have let go of it by now.
    let extents = census.take()?.of("device extents");
    ensure!(extents == 0, "the device still has {extents} extents");
    drop(rig);
    (census.take()?.without("device")).must_equal(&before.without("device"))
}
