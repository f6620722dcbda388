// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A common bug: polling the last byte of a message in a region with relaxed ordering.
//!
//! Most adapters write in order most of the time, so the bug hides. `--fault relax` shows it.

use anyhow::{bail, ensure, Result};
use ferro_verbs::{
    Access, Context, Destination, Memory, Op, QpAttr, QpInit, QpType, SendWr, State, Status,
};

const BYTES: usize = 4096;
const ROUNDS: u8 = 250;

fn main() -> Result<()> {
    let ordering = match Vec::from_iter(std::env::args().skip(1)).join(" ").as_str() {
        "relaxed" => Access::RELAXED_ORDERING,
        "ordinary" => Access::empty(),
        _ => bail!("usage: relaxed_flag relaxed|ordinary"),
    };
    let context = Context::open(None)?;
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(1)?);
    let send_mr = pd.register(&Memory::new(BYTES)?, Access::empty())?;
    let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | ordering;
    let recv_mr = pd.register(&Memory::new(BYTES)?, access)?;
    let qp = pd.create_qp(QpInit::new(QpType::RC, &cq, 1))?;
    let attr = QpAttr::towards(context.address(1)?.loopback(), qp.number());
    qp.bring_up(attr, State::RTS)?;

    let mut stale = 0;
    for round in 1..=ROUNDS {
        send_mr.write(0, &[round; BYTES]);
        let (write, sge) = (Op::Write(recv_mr.at(0)), send_mr.sge(0, BYTES));
        qp.post_send(&[SendWr::new(write, sge, &Destination::Connected)])?;

        // Poll the last byte. Only without relaxed ordering does it imply the rest.
        let mut completion = None;
        while recv_mr.watch(BYTES - 1) != round && completion.is_none() {
            completion = cq.poll()?;
        }
        stale += u32::from(recv_mr.to_vec() != [round; BYTES]);

        // The completion implies all the data, in any MR.
        while completion.is_none() {
            completion = cq.poll()?;
        }
        let status = completion.map(|completion| completion.status);
        ensure!(
            status == Some(Status::SUCCESS),
            "the write ended with {status:?}"
        );
        ensure!(
            recv_mr.to_vec() == [round; BYTES],
            "data is missing after its completion"
        );
    }
    println!("stale data behind the flag in {stale} of {ROUNDS} messages");
    ensure!(stale == 0, "the flag cannot be trusted");
    Ok(())
}
