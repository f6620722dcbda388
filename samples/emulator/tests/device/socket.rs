// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The `ferro-emulator` program, through its sockets.

use crate::pair::{ram_file, with, CommandHeader, IntoBytes, Opcode, RAM_BYTES};
use ferro_abi::registers::*;
use rustix::{
    event::{eventfd, EventfdFlags},
    net::{sendmsg, SendAncillaryBuffer, SendAncillaryMessage, SendFlags},
    process::{kill_process, waitid, Pid, Signal, WaitId, WaitIdOptions},
};
use std::{
    fs::File,
    io::{BufRead, BufReader, IoSlice, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{fs::FileExt, net::UnixStream},
    },
    process::{Child, Command, Stdio},
    time::Duration,
};
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_ferro-emulator");
const CONFIG: u32 = 7;

struct Emulator {
    child: Child,
    directory: TempDir,
}

impl Emulator {
    fn start() -> Self {
        Self::start_in(TempDir::new().unwrap(), &[])
    }

    /// Its output stays open, and is not read any further.
    fn start_in(directory: TempDir, options: &[&str]) -> Self {
        let mut command = Command::new(PROGRAM);
        command
            .current_dir(&directory)
            .args(options)
            .args(["--sm", "static", "a", "b"]);
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut first = [0; 6];
        let read = child.stdout.as_mut().unwrap().read_exact(&mut first);
        let emulator = Self { child, directory };
        assert_eq!((read.ok(), &first), (Some(()), b"ready\n"));
        emulator
    }

    fn connect(&self, name: &str) -> Client {
        let stream = UnixStream::connect(self.directory.path().join(name)).unwrap();
        (stream.set_read_timeout(Some(Duration::from_secs(60)))).unwrap();
        Client(stream)
    }

    /// Stops the emulator while `meanwhile` runs, so that it finds all of that at once.
    fn paused(&self, meanwhile: impl FnOnce(Pid)) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, Signal::STOP).unwrap();
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
        meanwhile(pid);
        kill_process(pid, Signal::CONT).unwrap();
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

struct Client(UnixStream);

fn access(region: u32, offset: usize, bytes: u32) -> Vec<u8> {
    [offset as u32, 0, region, bytes].as_bytes().to_vec()
}

impl Client {
    /// Returns the reply, or the errno.
    fn call(&mut self, command: u32, body: &[u8], fds: &[BorrowedFd<'_>]) -> Result<Vec<u8>, u32> {
        let mut header = [command << 16, 16 + body.len() as u32, 0, 0];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(fds));
        // In two parts, as a full socket would cut it.
        let start = [IoSlice::new(header.as_bytes())];
        sendmsg(&self.0, &start, &mut control, SendFlags::empty()).unwrap();
        self.0.write_all(body).unwrap();
        self.0.read_exact(header.as_mut_bytes()).unwrap();
        let mut reply = vec![0; header[1] as usize - 16];
        self.0.read_exact(&mut reply).unwrap();
        (header[3] == 0).then_some(reply).ok_or(header[3])
    }

    fn read(&mut self, region: u32, offset: usize) -> u32 {
        let reply = self.call(9, &access(region, offset, 4), &[]).unwrap();
        u32::from_le_bytes(reply[16..].try_into().unwrap())
    }

    fn write(&mut self, region: u32, offset: usize, value: u32) {
        let body = [&access(region, offset, 4), value.as_bytes()].concat();
        self.call(10, &body, &[]).unwrap();
    }
}

#[test]
fn a_command_runs_and_interrupts_until_a_function_level_reset() {
    let emulator = Emulator::start();
    let (mut client, ram) = (emulator.connect("a"), ram_file());
    let mut vector = File::from(eventfd(0, EventfdFlags::CLOEXEC).unwrap());
    assert_eq!(client.read(CONFIG, 0), 0x10f0_1af4);
    client.write(CONFIG, 0x18, u32::MAX);
    assert_eq!(client.read(CONFIG, 0x18), 0xffc0_0004);
    client.write(CONFIG, 4, 0b110);
    let map = [(3 << 32) | 32, 0, 0, RAM_BYTES];
    client.call(2, map.as_bytes(), &[ram.as_fd()]).unwrap();
    (client.call(8, [20u32, 0x24, 2, 0, 1].as_bytes(), &[vector.as_fd()])).unwrap();

    let mut header = with!(CommandHeader {
        opcode: Opcode::QueryDevice as u16
    });
    ram.write_all_at(header.as_bytes(), 0).unwrap();
    let write = |offset, value: u64| [&access(CONTROL_BAR, offset, 4), value.as_bytes()].concat();
    let both = [
        2u64.as_bytes(),
        &write(CONTROL, 1),
        &write(COMMAND_DOORBELL, 1),
    ]
    .concat();
    client.call(15, &both, &[]).unwrap();
    assert_eq!(client.read(CONTROL_BAR, STATE), DeviceState::Running as u32);
    ram.read_exact_at(header.as_mut_bytes(), 0).unwrap();
    assert_eq!((header.done, header.status), (1, 0));
    vector.read_exact(&mut [0; 8]).unwrap();

    client.write(CONFIG, 0x48, 1 << 15);
    assert_eq!(client.read(CONTROL_BAR, STATE), DeviceState::Reset as u32);
    assert_eq!(client.read(CONFIG, 4) & 0xffff, 0);
}

#[test]
fn a_client_that_breaks_the_protocol_loses_only_its_own_connection() {
    let emulator = Emulator::start();
    let (mut bad, mut good) = (emulator.connect("a"), emulator.connect("b"));
    assert_eq!(bad.call(9, &access(CONFIG, 4094, 4), &[]), Err(22));
    assert_eq!(bad.call(10, &access(CONTROL_BAR, 0, 4), &[]), Err(22));
    assert_eq!(bad.call(99, &[], &[]), Err(95));
    let unsealed = tempfile::tempfile().unwrap();
    unsealed.set_len(4096).unwrap();
    let map = [(3u64 << 32) | 32, 0, 0, 4096];
    assert_eq!(bad.call(2, map.as_bytes(), &[unsealed.as_fd()]), Err(22));
    bad.0.write_all(&[0xff; 16]).unwrap();
    assert_eq!(bad.0.read(&mut [0]).unwrap(), 0);
    for client in [&mut good, &mut emulator.connect("a")] {
        assert_eq!(client.read(CONTROL_BAR, VERSION), DEVICE_ABI_VERSION);
    }
}

#[test]
fn a_dropped_client_with_more_to_say_gets_the_end_and_no_reset() {
    let emulator = Emulator::start();
    let mut bad = emulator.connect("a");
    // More than the emulator reads at once.
    emulator.paused(|_| bad.0.write_all(&[0xff; 80 << 10]).unwrap());
    // The socket's next client shows that this one's connection is closed.
    emulator.connect("a").read(CONTROL_BAR, VERSION);
    assert_eq!(bad.0.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_signal_ends_it_with_every_request_answered_and_no_socket_left() {
    for signal in [Signal::INT, Signal::TERM] {
        let mut emulator = Emulator::start();
        let mut client = emulator.connect("a");
        client.read(CONTROL_BAR, VERSION);
        let header = [9u32 << 16, 32, 0, 0];
        let request = [header.as_bytes(), &access(CONTROL_BAR, VERSION, 4)].concat();
        emulator.paused(|pid| {
            client.0.write_all(&request.repeat(3000)).unwrap();
            kill_process(pid, signal).unwrap();
        });
        assert!(emulator.child.wait().unwrap().success());
        let mut replies = Vec::new();
        client.0.read_to_end(&mut replies).unwrap();
        assert_eq!(replies.len(), 3000 * 36);
        assert!(replies.ends_with(DEVICE_ABI_VERSION.as_bytes()));
        assert_eq!(emulator.directory.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn bad_arguments_are_named_and_leave_no_socket() {
    let directory = TempDir::new().unwrap();
    for (arguments, complaint) in [
        ("a", "not provided:\n  --sm <MODE>"),
        ("--sm static", "not provided:\n  <SOCKET>"),
        ("--sm static --ports 3 a", "3 is not in 1..=2"),
        ("--sm static a missing/b", "cannot listen on \"missing/b\""),
    ] {
        let mut command = Command::new(PROGRAM);
        let output = command
            .current_dir(&directory)
            .args(arguments.split(' '))
            .output()
            .unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && text.contains(complaint),
            "{text}"
        );
        assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn ram_without_a_descriptor_is_refused_by_name_and_all_maps_can_go_at_once() {
    let mut emulator = Emulator::start();
    let (mut client, ram) = (emulator.connect("a"), ram_file());
    let map = |flags: u64, address, bytes| [(flags << 32) | 32, 0, address, bytes];
    assert_eq!(
        client.call(2, map(3, 0, RAM_BYTES).as_bytes(), &[]),
        Err(22)
    );
    let mut log = BufReader::new(emulator.child.stderr.take().unwrap()).lines();
    assert!(log.next().unwrap().unwrap().contains("share=on"));

    // A ROM, the RAM, and a frame buffer.
    client
        .call(2, map(1, 1 << 31, 1 << 18).as_bytes(), &[])
        .unwrap();
    client
        .call(2, map(3, 0, RAM_BYTES).as_bytes(), &[ram.as_fd()])
        .unwrap();
    client
        .call(2, map(3, 1 << 30, 16 << 20).as_bytes(), &[])
        .unwrap();
    let unmap = |flags: u64| [(flags << 32) | 24, 0, 0];
    assert_eq!(client.call(3, unmap(1 << 2).as_bytes(), &[]), Err(95));
    client.call(3, unmap(1 << 1).as_bytes(), &[]).unwrap();
    client.write(CONFIG, 4, 0b110);
    client.write(CONTROL_BAR, CONTROL, Control::Enable as u32);
    client.write(CONTROL_BAR, COMMAND_DOORBELL, 1);
    client.read(CONTROL_BAR, STATE);
    assert_eq!(client.read(CONTROL_BAR, STATE), DeviceState::Fatal as u32);
}

#[test]
fn readers_who_stop_hold_up_neither_the_guests_nor_a_signal() {
    let directory = TempDir::new().unwrap();
    assert!(Command::new("mkfifo")
        .arg(directory.path().join("fifo"))
        .status()
        .unwrap()
        .success());
    let mut emulator = Emulator::start_in(directory, &["--control", "c", "--capture", "fifo"]);
    // Each request prints a line, and together they overfill a pipe.
    let control = emulator.connect("c").0;
    for _ in 0..10_000 {
        ferro_control::ask(&control, &ferro_control::Request::Sync).unwrap();
    }
    assert_eq!(
        emulator.connect("a").read(CONTROL_BAR, VERSION),
        DEVICE_ABI_VERSION
    );
    kill_process(Pid::from_child(&emulator.child), Signal::TERM).unwrap();
    assert!(emulator.child.wait().unwrap().success());
}
