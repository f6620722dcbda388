// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Forking and killing a process whose memory the device is writing to.

use crate::flood::{in_time, Flood, Target, BYTES, WRITABLE};
use crate::{holds, until, Poisoned, PATIENCE};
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
    ours.set_read_timeout(Some(PATIENCE))?;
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

/// The device's writes stay with the parent, even in pages that it has written to since.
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
    flood.go_on()?;
    region.write(0, &[0; BYTES]);
    send(&socket, 0)?;
    receive(&socket)?;
    flood.go_on()?;
    holds(&region, &flood.source.to_vec()).context("the parent lost its pages")?;
    send(&socket, 0)?;
    let status = child.wait(PATIENCE)?.context("the child hangs")?;
    ensure!(status.success(), "the child: {}", child.output()?);
    flood.go_on().context("after the child's exit")
}

/// A child that has registered shared memory, in which the flood's writes arrive.
fn victim(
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
    flood.aim(word()?)?;
    let (addr, rkey) = (memory.address(), word()?);
    flood.start(|_| Op::Write(Remote { addr, rkey }))?;
    flood.await_arrival(&memory)?;
    Ok((child, socket, memory))
}

/// Once a process is gone its pages stay as they are, though UC writes still arrive for them.
pub fn kill(blind: &mut Flood) -> Result<()> {
    in_time(|| {
        let (child, _socket, memory) = victim(blind, |_| Ok(()))?;
        blind.top_up()?;
        drop(child);
        let poisoned = Poisoned::new(&memory);
        let before = blind.counter("dropped_unknown_qp")?;
        blind.go_on()?;
        poisoned.check()?;
        Ok(blind.counter("dropped_unknown_qp")? > before)
    })
}

/// A context outlives its address space for as long as a child of its process has the descriptor.
pub fn orphan(flood: &mut Flood) -> Result<()> {
    let (child, socket, memory) = victim(flood, |socket| {
        let (heir, ready) = spawn(|ready| {
            // SAFETY: The call touches no memory.
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, 0) };
            socket.set_read_timeout(Some(PATIENCE))?;
            send(&ready, 0)?;
            receive(socket).map(drop)
        })?;
        std::mem::forget(heir);
        receive(&ready).map(drop)
    })?;
    drop(child);
    flood.go_on()?;
    memory.write(0, &[0; BYTES]);
    flood.go_on()?;
    holds(&memory, &flood.source.to_vec())?;

    flood.top_up()?;
    send(&socket, 0)?;
    until("the end of the context", || flood.top_up_or_failure()).map(drop)
}
