// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Serves the fabric's HCAs to QEMU over vfio-user, a socket each.
//!
//! One thread does everything: it waits for a socket or the next timer, handles what has arrived,
//! runs the fabric for a quantum and raises interrupts. So there is no lock, no thread switch
//! between a doorbell and its work, and no DMA in flight during an unmap or a reset.

mod busy_poll;
mod control;
mod function;
mod output;
mod pci;
mod socket;

pub use control::Control;

use crate::{fabric::Fabric, hca::Hca, inspect::Inspector};
use ferro_control::MAX_NODES;
use ferro_ib::Nanos;
use function::Function;
use rustix::{
    event::{poll, PollFd, PollFlags, Timespec},
    io::Errno,
};
use socket::Socket;
use std::{
    io,
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    time::{Duration, Instant},
};

/// While there is work, the sockets are polled at this interval.
const SOCKET_INTERVAL: Nanos = 30_000;

/// One vfio-user connection.
pub struct Guest {
    socket: Socket,
    function: Function,
}

impl Guest {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        Ok(Self {
            socket: Socket::new(stream)?,
            function: Function::new(),
        })
    }

    /// Sends waiting replies, or else serves what has arrived. False if the guest has gone.
    pub fn serve(&mut self, hca: &mut Hca) -> io::Result<bool> {
        let Self { socket, function } = self;
        let open = socket.has_output()
            || socket.receive(|message, reply| function.serve(hca, message, reply))?;
        socket.flush()?;
        Ok(open)
    }

    /// Answers the requests already sent, and accepts no more. Without a reply, QEMU would stall
    /// the guest until its timeout.
    fn shut_down(mut self, hca: &mut Hca) -> io::Result<()> {
        let Self { socket, function } = &mut self;
        socket.stream.shutdown(Shutdown::Read)?;
        while socket.receive(|message, reply| function.serve(hca, message, reply))? {}
        socket.flush()
    }

    /// Delivers the HCA's pending interrupts.
    pub fn interrupt(&mut self, hca: &mut Hca) {
        self.function.raise(hca.take_interrupts());
    }
}

/// An HCA's socket. It has one guest at a time, and takes another when that one has gone.
struct Slot {
    listener: UnixListener,
    guest: Option<Guest>,
}

impl Slot {
    fn interest(&self) -> PollFd<'_> {
        match &self.guest {
            None => PollFd::new(&self.listener, PollFlags::IN),
            // Reading pauses until the replies have been sent, which bounds their buffer.
            Some(Guest { socket, .. }) if socket.has_output() => {
                PollFd::new(&socket.stream, PollFlags::OUT)
            }
            Some(Guest { socket, .. }) => PollFd::new(&socket.stream, PollFlags::IN),
        }
    }

    /// Accepts a guest, or serves the present one. False if the guest has gone.
    fn serve(&mut self, hca: &mut Hca) -> io::Result<bool> {
        if let Some(guest) = &mut self.guest {
            return guest.serve(hca);
        }
        self.guest = Some(Guest::new(self.listener.accept()?.0)?);
        hca.power_cycle();
        Ok(true)
    }
}

/// Serves node `n` of the fabric on listener `n`, until `stop` can be read. There are 1 to
/// [`MAX_NODES`] listeners.
pub fn serve(
    mut fabric: Fabric,
    mut inspector: Inspector,
    listeners: Vec<UnixListener>,
    control: &Control,
    stop: &UnixStream,
) -> io::Result<()> {
    let slot = |listener| Slot {
        listener,
        guest: None,
    };
    let mut slots: Vec<Slot> = listeners.into_iter().map(slot).collect();
    let start = Instant::now();
    let now = || start.elapsed().as_nanos() as Nanos;
    let mut poller = busy_poll::BusyPoller::new();
    let mut bursts = busy_poll::BurstPoller::default();
    let mut deadline: Option<Nanos> = Some(0);
    loop {
        let has_other_work = || {
            let is_quiet =
                wait(&slots, control, stop, Some(0)).is_ok_and(|ready| !ready.contains(&true));
            !is_quiet || deadline.is_some_and(|at| at <= now())
        };
        // The sockets are read even after a command was polled, since it follows earlier doorbells.
        let timeout = match bursts.poll(&mut fabric, now, has_other_work) {
            true => Some(0),
            false => deadline.map(|at| at.saturating_sub(now())),
        };
        let ready = wait(&slots, control, stop, timeout)?;
        fabric.set_time(now());
        if ready[slots.len() + 1] {
            break;
        }
        for (node, slot) in slots.iter_mut().enumerate().filter(|slot| ready[slot.0]) {
            let served = slot.serve(fabric.hca(node));
            if let Some(memory_error) =
                (slot.guest.as_mut()).and_then(|guest| guest.function.memory_error.take())
            {
                output::log(format_args!("node {node}: {memory_error}"));
            }
            match served {
                Ok(true) => continue,
                Ok(false) => output::log(format_args!("node {node} has disconnected")),
                Err(error) if slot.guest.is_none() => return Err(error),
                Err(error) => output::log(format_args!("dropping node {node}: {error}")),
            }
            slot.guest = None;
            fabric.hca(node).power_cycle();
        }
        if ready[slots.len()] {
            control.answer_calls(|request| inspector.answer(&mut fabric.subnet, request));
        }
        let sockets_due = now() + SOCKET_INTERVAL;
        deadline = loop {
            let next = fabric.work(&mut inspector);
            for (node, slot) in slots.iter_mut().enumerate() {
                if let Some(guest) = &mut slot.guest {
                    guest.interrupt(fabric.hca(node));
                }
            }
            let time = now();
            if let Some(node) = fabric.take_last_commanded() {
                bursts.note_command(node, time);
            }
            let is_busy = next.is_some_and(|at| at <= time) || poller.poll(&mut fabric, now);
            if !is_busy {
                break fabric.stop_polling().or(next);
            }
            if time >= sockets_due {
                break Some(time);
            }
            fabric.set_time(now());
        };
        output::print(inspector.take_log());
    }
    for (node, slot) in slots.into_iter().enumerate() {
        // This fails only if the guest has already disconnected.
        _ = slot.guest.map(|guest| guest.shut_down(fabric.hca(node)));
    }
    output::print(inspector.finish());
    output::drain();
    Ok(())
}

/// Says, by node, which sockets are ready, and after them whether `control` and `stop` are.
fn wait(
    slots: &[Slot],
    control: &Control,
    stop: &UnixStream,
    timeout: Option<Nanos>,
) -> io::Result<[bool; MAX_NODES + 2]> {
    let mut fds: [_; MAX_NODES + 2] = std::array::from_fn(|n| match slots.get(n) {
        Some(slot) => slot.interest(),
        None if n == slots.len() => PollFd::new(&control.eventfd, PollFlags::IN),
        None => PollFd::new(stop, PollFlags::IN),
    });
    let timeout = timeout.and_then(|nanos| Timespec::try_from(Duration::from_nanos(nanos)).ok());
    match poll(&mut fds[..slots.len() + 2], timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(fds.map(|fd| !fd.revents().is_empty())),
        Err(error) => Err(error.into()),
    }
}
