// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Forking and killing a process whose memory the device is writing to.

use crate::flood::{retry_until_interrupted, Flood, Target, BYTES, WRITABLE};
use crate::{ensure_contents, wait_for, Poisoned, TIME_LIMIT};
use anyhow::{ensure, Context as _, Result};
use ferro_verbs::process::Child;
use ferro_verbs::{Memory, Op, Remote};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

/// Runs `body` in a child. Each of the two gets an end of a socket.
fn spawn(body: impl FnOnce(UnixStream) -> Result<()>) -> Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let child = Child::fork(|| {
        body(theirs)
            .inspect_err(|e| eprintln!("{e:#}"))
            .is_err()
            .into()
    })?;
    ours.set_read_timeout(Some(TIME_LIMIT))?;
    Ok((child, ours))
}

fn receive(mut socket: &UnixStream) -> Result<u32> {
    let mut word = [0; 4];
    socket.read_exact(&mut word)?;
    Ok(u32::from_ne_bytes(word))
}

fn send(mut socket: &UnixStream, word: u32) -> Result<()> {
    Ok(socket.write_all(&word.to_ne_bytes())?)
}

/// After a fork the device keeps writing to the parent's pages, even those that it dirties.
pub fn fork(flood: &mut Flood) -> Result<()> {
    let target = Target::of(flood, 1)?;
    let region = target.under_writes(flood)?;
    let (mut child, socket) = spawn(|socket| {
        receive(&socket)?;
        let copy = Poisoned::new(&region);
        send(&socket, 0)?;
        receive(&socket)?;
        copy.check()
    })?;
    // The parent writes first, since the first writer is the one that gets a copy.
    flood.refill_and_finish()?;
    region.write(0, &[0; BYTES]);
    send(&socket, 0)?;
    receive(&socket)?;
    flood.refill_and_finish()?;
    ensure_contents(&region, &flood.source.to_vec()).context("the parent lost its pages")?;
    send(&socket, 0)?;
    let status = child.wait(TIME_LIMIT)?.context("the child hangs")?;
    ensure!(status.success(), "the child: {}", child.output()?);
    flood.refill_and_finish().context("after the child's exit")
}

/// Starts a child that registers shared memory, and points the flood's writes at it.
fn spawn_target(
    flood: &mut Flood,
    then: impl FnOnce(&UnixStream) -> Result<()>,
) -> Result<(Child, UnixStream, Memory)> {
    let memory = Memory::from_pieces(BYTES, &[0])?;
    let (child, socket) = spawn(|socket| {
        let target = Target::new(flood.kind(), flood.number(), 1)?;
        let region = target.pd.register(&memory, WRITABLE)?;
        then(&socket)?;
        send(&socket, target.qp.number())?;
        send(&socket, region.at(0).rkey)?;
        loop {
            thread::park();
        }
    })?;
    let word = || receive(&socket).with_context(|| child.output().unwrap_or_default());
    flood.connect_to(word()?)?;
    let (addr, rkey) = (memory.address(), word()?);
    flood.start(|_| Op::Write(Remote { addr, rkey }))?;
    flood.await_arrival(&memory)?;
    Ok((child, socket, memory))
}

/// Once a process is gone its pages stay as they are, though UC writes still arrive for them.
pub fn kill(uc_flood: &mut Flood) -> Result<()> {
    retry_until_interrupted(|| {
        let (child, _socket, memory) = spawn_target(uc_flood, |_| Ok(()))?;
        uc_flood.refill()?;
        drop(child);
        let poisoned = Poisoned::new(&memory);
        let before = uc_flood.counter("dropped_unknown_qp")?;
        uc_flood.refill_and_finish()?;
        poisoned.check()?;
        Ok(uc_flood.counter("dropped_unknown_qp")? > before)
    })
}

/// A context outlives its address space for as long as a child of its process has the descriptor.
pub fn orphan(flood: &mut Flood) -> Result<()> {
    let (child, socket, memory) = spawn_target(flood, |socket| {
        let (grandchild, ready) = spawn(|ready| {
            // SAFETY: `PR_SET_PDEATHSIG` takes a signal number and no pointer.
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, 0) };
            socket.set_read_timeout(Some(TIME_LIMIT))?;
            send(&ready, 0)?;
            receive(socket).map(drop)
        })?;
        std::mem::forget(grandchild);
        receive(&ready).map(drop)
    })?;
    drop(child);
    flood.refill_and_finish()?;
    memory.write(0, &[0; BYTES]);
    flood.refill_and_finish()?;
    ensure_contents(&memory, &flood.source.to_vec())?;

    flood.refill()?;
    send(&socket, 0)?;
    wait_for("the end of the context", || flood.refill_or_failure()).map(drop)
}
