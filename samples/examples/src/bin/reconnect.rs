// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Counts to a total with fetch-and-add, exactly, whatever happens to the connection.
//!
//! After a failure it is unknown whether the outstanding WRs were executed, so the program
//! reconnects and reads the counter before it continues.

use anyhow::{ensure, Context as _, Result};
use clap::Parser;
use ferro_verbs::{
    Access, Context, Cq, Destination, Mask, Memory, Migration, Op, PortState, Qp, QpAttr, QpInit,
    QpType, SendWr, State, Status,
};
use std::{
    thread,
    time::{Duration, Instant},
};

/// Counts with fetch-and-add over a loopback connection, reconnecting after each failure.
#[derive(Parser)]
#[command(name = "reconnect")]
struct Args {
    /// Arm path migration to port 2
    #[arg(long)]
    alternate: bool,
}

const TOTAL: u64 = 400;
const BATCH: u64 = 8;
/// An ACK timeout of 67 ms, and with `RETRIES` eight tries.
const TIMEOUT: u8 = 14;
const RETRIES: u8 = 7;
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Connects two QPs of this node through port 1, with an alternate path through port 2 if asked.
fn connect(context: &Context, qps: &[Qp; 2], alternate: bool) -> Result<()> {
    let start = Instant::now();
    while PortState(context.port(1)?.state) != PortState::ACTIVE {
        ensure!(start.elapsed() < TIME_LIMIT, "port 1 did not come back");
        thread::sleep(Duration::from_millis(10));
    }
    for (qp, peer) in qps.iter().zip(qps.iter().rev()) {
        let mut attr = QpAttr {
            access: Access::REMOTE_READ | Access::REMOTE_ATOMIC,
            timeout: TIMEOUT,
            retry_cnt: RETRIES,
            ..QpAttr::towards(context.address(1)?.loopback(), peer.number())
        };
        qp.set_state(State::RESET)?;
        qp.bring_up(attr, State::RTS)?;
        if alternate {
            attr.alt_ah_attr = context
                .address(2)
                .context("--alternate needs two ports")?
                .loopback();
            (attr.alt_port_num, attr.alt_timeout, attr.migration) = (2, TIMEOUT, Migration::REARM);
            qp.modify(attr, Mask::ALT_PATH | Mask::PATH_MIG_STATE)?;
        }
    }
    Ok(())
}

/// Posts a request `count` times and waits for them all. False if the connection has failed.
fn post_and_wait(qp: &Qp, cq: &Cq, request: &SendWr<'_>, count: u64) -> Result<bool> {
    let (mut progress, mut failures) = (Instant::now(), Vec::new());
    qp.post_send(&vec![request.clone(); count as usize])?;
    for _ in 0..count {
        let completion = loop {
            match cq.poll()? {
                Some(completion) => break completion,
                None => ensure!(progress.elapsed() < TIME_LIMIT, "the device has stopped"),
            }
        };
        match completion.status {
            Status::SUCCESS => progress = Instant::now(),
            status => failures.push((status, progress.elapsed().as_millis())),
        }
    }
    if let Some(((status, millis), rest)) = failures.split_first() {
        let flushed = rest
            .iter()
            .filter(|later| later.0 == Status::WR_FLUSH_ERR)
            .count();
        println!(
            "{status:?} after {millis} ms, and {flushed} of the {} after it flushed",
            rest.len()
        );
    }
    Ok(failures.is_empty())
}

fn main() -> Result<()> {
    let Args { alternate } = Args::parse();
    let context = Context::open(None)?;
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(BATCH as u32)?);
    let access = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
    let counter = pd.register(&Memory::new(8)?, access)?;
    let answer = pd.register(&Memory::new(8)?, Access::LOCAL_WRITE)?;
    let new_qp = || pd.create_qp(QpInit::new(QpType::RC, &cq, BATCH as u32));
    let qps = [new_qp()?, new_qp()?];
    let request = |op| SendWr::new(op, answer.sge(0, 8), &Destination::Connected);
    let (read, add) = (
        request(Op::Read(counter.at(0))),
        request(Op::FetchAdd(counter.at(0), 1)),
    );

    let (mut done, mut connections) = (0, 0);
    while done < TOTAL {
        connect(&context, &qps, alternate)?;
        connections += 1;
        if !post_and_wait(&qps[0], &cq, &read, 1)? {
            continue;
        }
        done = answer.read_u64(0);
        while done < TOTAL && post_and_wait(&qps[0], &cq, &add, BATCH.min(TOTAL - done))? {
            done = TOTAL.min(done + BATCH);
        }
    }
    let (total, port) = (counter.read_u64(0), qps[0].query()?.port_num);
    println!("counted to {total} on connection {connections}, ending on port {port}");
    ensure!(total == TOTAL, "the total should be {TOTAL}");
    Ok(())
}
