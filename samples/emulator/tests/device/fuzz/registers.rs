// SPDX-License-Identifier: GPL-2.0 OR MIT

//! vfio-user messages for node 0, and the registers and configuration space behind them.

use super::{
    fixture::Fixture,
    input::Input,
    side::{ram_of, RAM},
};
use crate::pair::*;
use ferro_abi::registers::*;
use ferro_emulator::server::Guest;
use rustix::{
    event::{eventfd, EventfdFlags},
    net::{sendmsg, SendAncillaryBuffer, SendAncillaryMessage, SendFlags},
};
use std::{
    io::{IoSlice, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
};
use zerocopy::FromBytes;

const DMA_MAP: u16 = 2;
const DMA_UNMAP: u16 = 3;
const SET_IRQS: u16 = 8;
const REGION_READ: u16 = 9;
const REGION_WRITE: u16 = 10;
const DEVICE_RESET: u16 = 13;
const REGION_WRITE_MULTI: u16 = 15;
const CONFIG: u32 = 7;
const NO_REPLY: u32 = 1 << 4;
const ERROR: u32 = 1 << 5;

struct Client {
    stream: UnixStream,
    guest: Guest,
    /// False once a header has been corrupted, after which replies are unpredictable.
    is_in_step: bool,
}

impl Client {
    fn connect(fixture: &Fixture) -> Self {
        let (stream, far) = UnixStream::pair().unwrap();
        stream.set_nonblocking(true).unwrap();
        let mut client = Self {
            stream,
            guest: Guest::new(far).unwrap(),
            is_in_step: true,
        };
        let enable = [&access(CONFIG, 4, 1)[..], &[0b110]].concat();
        client.call(fixture, REGION_WRITE, &enable);
        client
    }

    /// Returns what comes back, or `None` if the emulator hangs up.
    fn send(&mut self, fixture: &Fixture, bytes: &[u8], fds: &[OwnedFd]) -> Option<Vec<u8>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(10))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let fds = Vec::from_iter(fds.iter().map(AsFd::as_fd));
        control.push(SendAncillaryMessage::ScmRights(&fds));
        let data = [IoSlice::new(bytes)];
        sendmsg(&self.stream, &data, &mut control, SendFlags::empty()).unwrap();
        let mut fabric = fixture.subnet.fabric.borrow_mut();
        let is_open = self.guest.serve(fabric.hca(0)).unwrap_or(false);
        self.guest.interrupt(fabric.hca(0));
        let mut replies = Vec::new();
        // It ends with `WouldBlock`.
        _ = self.stream.read_to_end(&mut replies);
        is_open.then_some(replies)
    }

    fn call(&mut self, fixture: &Fixture, command: u16, body: &[u8]) -> Vec<u8> {
        let header = header(command, body, 0);
        let reply = self.send(fixture, &[header.as_bytes(), body].concat(), &[]);
        assert!(check_reply(header, reply.as_ref().unwrap()));
        reply.unwrap().split_off(size_of_val(&header))
    }

    /// Sends a message in two parts, and says whether it was carried out.
    fn try_any(&mut self, input: &mut Input<'_>, fixture: &Fixture) -> Option<bool> {
        let (command, mut body, fds) = message(input, fixture);
        input.mutate(&mut body);
        if input.rarely() {
            body.resize(input.below(64), 0);
        }
        let sound = header(command, &body, NO_REPLY * u32::from(input.rarely()));
        let mut header = sound;
        if input.rarely() {
            input.mutate(header.as_mut_bytes());
        }
        self.is_in_step &= header == sound;
        let bytes = [header.as_bytes(), &body].concat();
        let (first, second) = bytes.split_at(bytes.len() - input.below(bytes.len()));
        let replies = [(first, &fds[..]), (second, &[])].map(|(b, fds)| self.send(fixture, b, fds));
        assert!(!self.is_in_step || replies.iter().all(Option::is_some));
        let reply = replies.into_iter().collect::<Option<Vec<_>>>()?.concat();
        Some(self.is_in_step && check_reply(header, &reply))
    }
}

fn header(command: u16, body: &[u8], flags: u32) -> [u32; 4] {
    let id_and_command = (u32::from(command) << 16) | 0x1234;
    [id_and_command, 16 + body.len() as u32, flags, 0]
}

/// A request gets exactly the one reply that it asks for. Says whether that tells of success.
fn check_reply(request: [u32; 4], reply: &[u8]) -> bool {
    if request[2] & NO_REPLY != 0 {
        assert_eq!(reply, [0u8; 0]);
        return false;
    }
    let ([id, bytes, flags, errno], _) = <[u32; 4]>::read_from_prefix(reply).unwrap();
    assert_eq!((id, bytes as usize), (request[0], reply.len()));
    assert_eq!(flags, 1 | (ERROR * u32::from(errno != 0)));
    errno == 0
}

pub fn run(input: &mut Input<'_>) -> usize {
    let mut fixture = Fixture::new(input);
    let (mut client, mut accepted) = (Client::connect(&fixture), 0);
    while !input.is_empty() {
        match input.below(8) {
            0..=4 => match client.try_any(input, &fixture) {
                Some(succeeded) => accepted += usize::from(succeeded),
                None => {
                    fixture.subnet.fabric.borrow_mut().hca(0).power_cycle();
                    client = Client::connect(&fixture);
                }
            },
            5 => {
                let (subject, opcode) = (input.below(4), Opcode::QueryDevice as u16);
                fixture.post_receive(input, subject ^ 1, false);
                fixture.post_send(input, subject, false);
                if input.rarely() {
                    (fixture.sides[0].node).submit(with!(CommandHeader { opcode }), &[0; 8]);
                }
            }
            6 => _ = fixture.poll(input.below(4)),
            _ => fixture.wait(input.below(3)),
        }
    }
    if !client.is_in_step {
        client = Client::connect(&fixture);
    }
    let identity = client.call(&fixture, REGION_READ, &access(CONFIG, 0, 4));
    assert_eq!(identity[16..], *[VENDOR_ID, DEVICE_ID].as_bytes());
    client.call(&fixture, DEVICE_RESET, &[]);
    let at_reset = ram_of(0);
    fixture.wait(4);
    fixture.check_bystanders();
    assert!(ram_of(0) == at_reset, "memory changed after a reset");
    fixture.check_reboot();
    accepted
}

fn access(region: u32, offset: u64, bytes: u32) -> Vec<u8> {
    [offset.as_bytes(), [region, bytes].as_bytes()].concat()
}

/// An access to a register, and eight bytes to write there.
fn any_access(input: &mut Input<'_>, fixture: &Fixture) -> Vec<u8> {
    let end = &fixture.subjects[input.pick(&[0, 2])];
    let doorbells = end.context as usize * PAGE as usize;
    let (region, offset, value) = input.pick(&[
        (DOORBELL_BAR, doorbells + QP_DOORBELL, end.qpn),
        (DOORBELL_BAR, doorbells + CLOCK, 0),
        (CONTROL_BAR, VERSION, 0),
        (CONTROL_BAR, STATE, 0),
        (CONTROL_BAR, CONTROL, Control::Reset as u32),
        (CONTROL_BAR, CONTROL, Control::Enable as u32),
        (CONTROL_BAR, COMMAND_QUEUE_LOW, PAGE as u32),
        (CONTROL_BAR, COMMAND_QUEUE_HIGH, 0),
        (CONTROL_BAR, COMMAND_DOORBELL, 1),
        (CONTROL_BAR, COMMAND_DOORBELL, end.node.submitted() + 1),
        (CONTROL_BAR, EVENT_DOORBELL, 0),
        (CONFIG, 0x04, 0b110),
        (CONFIG, 0x04, 0),
        (CONFIG, 0x18, u32::MAX),
        (CONFIG, 0x48, 1 << 15),
        (CONFIG, 4092, 0),
    ]);
    let (offset, bytes) = (input.mostly(offset as u64), input.pick(&[4, 4, 4, 8, 1, 2]));
    [
        &access(region, offset, bytes),
        input.mostly(value.into()).as_bytes(),
    ]
    .concat()
}

fn message(input: &mut Input<'_>, fixture: &Fixture) -> (u16, Vec<u8>, Vec<OwnedFd>) {
    let mut range = || {
        let address = input.below((RAM / PAGE) as usize) as u64 * PAGE;
        let bytes = input.pick(&[PAGE, 2 * PAGE, 100]);
        [input.mostly(address), input.mostly(bytes)]
    };
    let [address, bytes] = range();
    let mut fds = Vec::new();
    let (command, body) = match input.below(12) {
        0..=3 => (REGION_WRITE, any_access(input, fixture)),
        4 | 5 => (REGION_READ, any_access(input, fixture)),
        6 => {
            let writes = Vec::from_iter((0..input.below(5)).map(|_| any_access(input, fixture)));
            let count = writes.len() as u64;
            (
                REGION_WRITE_MULTI,
                [count.as_bytes(), &writes.concat()].concat(),
            )
        }
        7 => {
            fds.extend((!input.rarely()).then(|| sealed_file(2 * PAGE).into()));
            let (rights, offset) = (input.pick(&[3, 3, 1, 2]), input.mostly(0));
            let words = [(rights << 32) | 32, offset, address, bytes];
            (DMA_MAP, words.as_bytes().to_vec())
        }
        8 => {
            let words = [(u64::from(input.rarely()) << 34) | 24, address, bytes];
            (DMA_UNMAP, words.as_bytes().to_vec())
        }
        9 => {
            let count = input.pick(&[1, 0, 5, 10]);
            fds.extend((0..count).map(|_| eventfd(0, EventfdFlags::NONBLOCK).unwrap()));
            let (flags, index) = (input.pick(&[0x24, 0x21]), input.pick(&[2, 2, 0]));
            let words = [20, flags, index, input.below(3) as u32, count];
            (SET_IRQS, words.as_bytes().to_vec())
        }
        _ => {
            let words = [0, 0, input.below(10) as u32];
            (input.below(17) as u16, words.as_bytes().to_vec())
        }
    };
    (command, body, fds)
}
