// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Moves seeded data both ways with each kind of transfer, and compares every byte.

mod args;
mod connection;

use anyhow::{bail, ensure, Context as _, Result};
use args::Args;
use clap::Parser;
use connection::Connection;
use ferro_verbs::{pattern, Context, Op, Opcode};

#[derive(Clone, Copy, Debug)]
enum Kind {
    Send,
    Write,
    WriteWithImmediate,
    Read,
}

const KINDS: [Kind; 4] = [
    Kind::Send,
    Kind::Write,
    Kind::WriteWithImmediate,
    Kind::Read,
];

/// Both ends at once move `scratch[0].len()` bytes from their send MR to the peer's receive MR.
fn exchange(
    connection: &Connection,
    kind: Kind,
    seeds: [u64; 2],
    scratch: [&mut [u8]; 2],
) -> Result<()> {
    let ([own_seed, peer_seed], [expected, found]) = (seeds, scratch);
    let len = expected.len();
    pattern::fill(expected, own_seed);
    connection.send_mr.write(0, expected);
    connection.barrier()?;

    let outgoing = connection.send_mr.sge(0, len);
    match kind {
        Kind::Send => connection.post_and_wait(Op::Send, outgoing),
        Kind::Write => connection.post_and_wait(Op::Write(connection.peer_recv_mr), outgoing),
        Kind::WriteWithImmediate => connection.post_and_wait(
            Op::WriteImm(connection.peer_recv_mr, own_seed as u32),
            outgoing,
        ),
        Kind::Read => connection.post_and_wait(
            Op::Read(connection.peer_send_mr),
            connection.recv_mr.sge(0, len),
        ),
    }?;
    let recv_completion = match kind {
        Kind::Send => Some((Opcode::RECV, len, None)),
        Kind::WriteWithImmediate => Some((Opcode::RECV_RDMA_WITH_IMM, len, Some(peer_seed as u32))),
        Kind::Write | Kind::Read => None,
    };
    if let Some(wanted) = recv_completion {
        let wc = connection.receive()?;
        let got = (wc.opcode, wc.byte_len as usize, wc.immediate);
        ensure!(got == wanted, "received {got:?}, not {wanted:?}");
    }
    connection.barrier()?;

    pattern::fill(expected, peer_seed);
    connection.recv_mr.read_into(0, found);
    if let Some(difference) = pattern::difference(found, expected) {
        bail!("wrong data: {difference}");
    }
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    let context = Context::open(args.device.as_deref())?;
    let largest = args.sizes.iter().copied().max().unwrap_or(1) as usize;
    let socket = connection::tcp_connect(args.server.as_deref(), args.port)?;
    let transport = format!("{:?}", args.transport).to_uppercase();
    let settings = format!(
        "{transport}, sizes {:?}, {} iterations",
        args.sizes, args.iterations
    );
    let connection = Connection::new(&context, socket, args.transport, largest, &settings)?;

    let side = u64::from(args.server.is_some());
    let (mut expected, mut found) = (vec![0; largest], vec![0; largest]);
    let (mut messages, mut bytes) = (0, 0);
    for &size in &args.sizes {
        for kind in (0..args.iterations).flat_map(|_| KINDS) {
            let seeds = [2 * messages + side, 2 * messages + 1 - side];
            let scratch = [&mut expected[..size as usize], &mut found[..size as usize]];
            exchange(&connection, kind, seeds, scratch)
                .with_context(|| format!("message {messages}, a {kind:?} of {size} bytes"))?;
            messages += 1;
            bytes += u64::from(size);
        }
    }
    connection.close()?;

    println!("{settings}: send, write, write with immediate and read");
    println!("{messages} messages and {bytes} bytes each way, every byte correct");
    Ok(())
}
