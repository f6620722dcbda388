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
    let outbox = pd.register(&Memory::new(BYTES)?, Access::empty())?;
    let rights = Access::LOCAL_WRITE | Access::REMOTE_WRITE | ordering;
    let inbox = pd.register(&Memory::new(BYTES)?, rights)?;
    let qp = pd.create_qp(QpInit::new(QpType::RC, &cq, 1))?;
    qp.bring_up(
        QpAttr::towards(context.address(1)?.loopback(), qp.number()),
        State::RTS,
    )?;

    let mut stale = 0;
    for round in 1..=ROUNDS {
        outbox.write(0, &[round; BYTES]);
        let write = Op::Write(inbox.at(0));
        qp.post_send(&[SendWr::new(
            write,
            outbox.sge(0, BYTES),
            &Destination::Connected,
        )])?;

        // The flag says that the message has come. Only an ordinary region keeps that promise.
        let mut completion = None;
        while inbox.watch(BYTES - 1) != round && completion.is_none() {
            completion = cq.poll()?;
        }
        stale += u32::from(inbox.to_vec() != [round; BYTES]);

        // A completion keeps it in any region.
        while completion.is_none() {
            completion = cq.poll()?;
        }
        let status = completion.map(|completion| completion.status);
        ensure!(
            status == Some(Status::SUCCESS),
            "the write ended with {status:?}"
        );
        ensure!(
            inbox.to_vec() == [round; BYTES],
            "data is missing after its completion"
        );
    }
    println!("stale data behind the flag in {stale} of {ROUNDS} messages");
    ensure!(stale == 0, "the flag cannot be trusted");
    Ok(())
}
