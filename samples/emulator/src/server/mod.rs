// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Serves the fabric's HCAs to QEMU over vfio-user, a socket each.
//!
//! One thread does everything: it waits for a socket or the next timer, handles what has arrived,
//! runs the fabric for a quantum and raises interrupts. So there is no lock, no thread switch
//! between a doorbell and its work, and no DMA in flight during an unmap or a reset.

mod busy_poll;
mod control;
mod ethernet;
mod function;
mod output;
mod pci;
mod socket;
mod tap;

pub use control::Control;
pub use ethernet::EthernetPorts;
pub use tap::Tap;

use crate::{fabric::Fabric, hca::Hca, inspect::Inspector};
use ferro_control::{Request, MAX_NODES, MAX_PORTS};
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
    mut ethernet: EthernetPorts,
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
                wait((stop, control), &slots, &ethernet, Some(0)).is_ok_and(|ready| ready.0 == 0);
            !is_quiet || deadline.is_some_and(|at| at <= now())
        };
        // The sockets are read even after a command was polled, since it follows earlier doorbells.
        let timeout = match bursts.poll(&mut fabric, now, has_other_work) {
            true => Some(0),
            false => deadline.map(|at| at.saturating_sub(now())),
        };
        let ready = wait((stop, control), &slots, &ethernet, timeout)?;
        fabric.set_time(now());
        if ready.has(Ready::STOP) {
            break;
        }
        for (node, slot) in slots
            .iter_mut()
            .enumerate()
            .filter(|slot| ready.has(Ready::SLOTS + slot.0))
        {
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
        if ready.has(Ready::CONTROL) {
            control.answer_calls(|request| match request {
                Request::Mtu => Ok(ethernet.mtu().to_string()),
                _ => inspector.answer(&mut fabric.subnet, request),
            });
        }
        let ready_ports = ready.0 >> (Ready::SLOTS + slots.len());
        ethernet.receive(ready_ports, &mut fabric.subnet, &mut inspector)?;
        let sockets_due = now() + SOCKET_INTERVAL;
        deadline = loop {
            let next = fabric.work(&mut inspector);
            ethernet.transmit(&mut fabric.subnet);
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
                let next = [next, fabric.subnet.ethernet.next_watchdog()];
                break fabric.stop_polling().or(next.into_iter().flatten().min());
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

/// What [`wait`] has found ready.
#[derive(Clone, Copy)]
struct Ready(u64);

impl Ready {
    const STOP: usize = 0;
    const CONTROL: usize = 1;
    /// The slots start here, and the Ethernet ports follow them.
    const SLOTS: usize = 2;

    fn has(self, place: usize) -> bool {
        self.0 & (1 << place) != 0
    }
}

/// Each node has a slot and its netdevs, and the uplink comes last.
const MAX_FDS: usize = Ready::SLOTS + MAX_NODES * (1 + MAX_PORTS as usize) + 1;
const _: () = assert!(MAX_FDS <= u64::BITS as usize);

fn wait(
    (stop, control): (&UnixStream, &Control),
    slots: &[Slot],
    ethernet: &EthernetPorts,
    timeout: Option<Nanos>,
) -> io::Result<Ready> {
    // This runs between the turns of a busy fabric, so it does not allocate.
    let mut fds: [_; MAX_FDS] = std::array::from_fn(|_| PollFd::new(stop, PollFlags::IN));
    fds[Ready::CONTROL] = PollFd::new(&control.eventfd, PollFlags::IN);
    let mut count = Ready::SLOTS;
    for interest in slots.iter().map(Slot::interest).chain(ethernet.interests()) {
        fds[count] = interest;
        count += 1;
    }
    let fds = &mut fds[..count];
    let timeout = timeout.and_then(|nanos| Timespec::try_from(Duration::from_nanos(nanos)).ok());
    match poll(fds, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => {
            let ready = fds
                .iter()
                .enumerate()
                .filter(|(_, fd)| !fd.revents().is_empty());
            Ok(Ready(ready.map(|(place, _)| 1 << place).sum()))
        }
        Err(error) => Err(error.into()),
    }
}
