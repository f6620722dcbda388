// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Races between the verbs of two threads.

use crate::{
    raw::{header, send_wqe, RawContext},
    CaseConfig,
};
use anyhow::Result;
use ferro_abi::{
    completion::Queue,
    memory::Access as Rights,
    work::{Bind, SendOpcode},
};
use ferro_stress::loopback::{Loopback, ALL_ACCESS};
use ferro_verbs::{Memory, MwType, Pd, QpType, Remote, PAGE};
use std::{sync::mpsc, thread, time::Duration};

/// Each round registers an MR, sends its key, and deregisters it after the delay that it receives.
/// An MR that an MW holds is dropped at the next message. Returns how many were held.
fn deregister(pd: &Pd, keys: &mpsc::Sender<Remote>, go: &mpsc::Receiver<Duration>) -> Result<u32> {
    let mut refusals = 0;
    loop {
        let region = pd.register(&Memory::new(PAGE)?, ALL_ACCESS)?;
        let Some(delay) = keys.send(region.at(0)).ok().and_then(|()| go.recv().ok()) else {
            return Ok(refusals);
        };
        thread::sleep(delay);
        let kept = region.deregister().err();
        refusals += u32::from(kept.is_some());
        go.recv()?;
    }
}

/// The PD's only window is made and bound while the region's deregistration is in the kernel.
pub fn bind_during_deregistration(config: &CaseConfig) -> Result<String> {
    let context = ferro_verbs::Context::open(None)?;
    let pd = context.lease_pd()?;
    let raw = RawContext::on(Loopback::on(pd.share().local(), context)?)?;
    let rounds = if config.is_long { 1000 } else { 4 };
    let refusals = thread::scope(|scope| {
        let ((give_key, keys), (go, told), shared) = (mpsc::channel(), mpsc::channel(), pd.share());
        let other = scope.spawn(move || deregister(&shared.local(), &give_key, &told));
        for round in 0..rounds {
            let (end, _peer) = raw.pair(QpType::RC, false)?;
            let target = keys.recv()?;
            go.send(Duration::from_millis(round % 4 * 5))?;
            let window = raw.loopback.pd.alloc_mw(MwType::TYPE_2)?;
            let bind = Bind {
                address: target.addr,
                bytes: PAGE as u64,
                window_key: window.rkey() + 1,
                region_key: target.rkey,
                access: Rights::REMOTE_READ,
                ..Default::default()
            };
            raw.send(&end, &send_wqe(header(SendOpcode::BindWindow, bind), &[]));
            end.completion(Queue::Send)?;
            drop(window);
            go.send(Duration::ZERO)?;
        }
        drop((keys, go));
        other.join().expect("the thread does not panic")
    })?;
    raw.check_health()?;
    Ok(format!(
        "the window came first in {refusals} of {rounds} rounds"
    ))
}
