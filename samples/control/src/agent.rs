// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The protocol between the `ferro` command and the agent in each guest.
//!
//! One byte stream carries any number of jobs. A frame is a kind (one byte), a job number and a
//! payload length (four bytes each, little-endian), and the payload. Both ends always come from
//! the same build, so there is no version.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// Above what Linux accepts as a command line.
const MAX_PAYLOAD: usize = 8 << 20;

/// How much of a stream goes into one frame.
pub const CHUNK: usize = 32 << 10;

/// How many frames of a job's output may await [`Message::OutputTaken`]. So a job whose reader is
/// slow holds up no other.
pub const OUTPUT_WINDOW: usize = 8;

/// A command to run in a guest.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spawn {
    /// The working directory.
    pub directory: OsString,
    /// The program and its arguments. No shell reads them.
    pub argv: Vec<OsString>,
    /// Variables to add to the agent's environment, as `NAME=VALUE`. The last of a name counts.
    pub env: Vec<OsString>,
    /// The streams that are a pseudo-terminal. The others are pipes.
    pub terminal: Terminal,
    /// Whether a crash leaves a core file.
    pub dumps_core: bool,
}

/// Which standard streams share a job's pseudo-terminal, whose output comes as stdout.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Terminal {
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
    /// Rows and columns at the start.
    pub size: (u16, u16),
}

/// What one frame says about its job.
#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// To the guest: start the job.
    Spawn(Spawn),
    /// To the guest: standard input; empty at its end. The next waits for [`Message::InputTaken`].
    Input(Vec<u8>),
    /// To the guest: the terminal's rows and columns.
    Resize(u16, u16),
    /// To the guest: kill every process in the job's session.
    Kill,
    /// To the guest: one more frame of output may come.
    OutputTaken,
    /// To the guest, first of all: entropy that sets it apart from other copies of a saved guest.
    Reseed([u8; 32]),
    /// To the guest: the time, in nanoseconds since 1970.
    SetTime(u64),
    /// To the guest: put this line in the kernel's log, so that the console shows it.
    Log(Vec<u8>),
    /// From the guest: the reply to [`Message::Reseed`].
    Ready,
    /// From the guest: the job has taken the last input.
    InputTaken,
    /// From the guest: standard output.
    Stdout(Vec<u8>),
    /// From the guest: standard error.
    Stderr(Vec<u8>),
    /// From the guest, after all output: the status, as a shell would report it.
    Exit(u8),
}

impl Message {
    /// Writes the message as one frame.
    pub fn write(&self, job: u32, stream: &mut impl Write) -> io::Result<()> {
        let (kind, payload): (u8, &[u8]) = match self {
            Self::Spawn(spawn) => (0, &spawn.encode()),
            Self::Input(data) => (1, data),
            Self::Resize(rows, columns) => {
                (2, &[rows.to_le_bytes(), columns.to_le_bytes()].concat())
            }
            Self::Kill => (3, &[]),
            Self::Ready => (4, &[]),
            Self::InputTaken => (5, &[]),
            Self::Stdout(data) => (6, data),
            Self::Stderr(data) => (7, data),
            Self::Exit(status) => (8, &[*status]),
            Self::OutputTaken => (9, &[]),
            Self::Reseed(seed) => (10, seed),
            Self::SetTime(time) => (11, &time.to_le_bytes()),
            Self::Log(line) => (12, line),
        };
        let length = u32::try_from(payload.len()).map_err(io::Error::other)?;
        stream.write_all(
            &[
                &[kind][..],
                &job.to_le_bytes(),
                &length.to_le_bytes(),
                payload,
            ]
            .concat(),
        )
    }

    /// Reads one frame, and returns its job number and message.
    pub fn read(stream: &mut impl Read) -> io::Result<(u32, Self)> {
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "malformed agent frame");
        let mut header = [0; 9];
        stream.read_exact(&mut header)?;
        let [kind, j0, j1, j2, j3, length @ ..] = header;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_PAYLOAD {
            return Err(malformed());
        }
        let mut payload = vec![0; length];
        stream.read_exact(&mut payload)?;
        let message = match (kind, payload.as_slice()) {
            (0, bytes) => Self::Spawn(Spawn::decode(bytes).ok_or_else(malformed)?),
            (1, _) => Self::Input(payload),
            (2, &[r0, r1, c0, c1]) => {
                Self::Resize(u16::from_le_bytes([r0, r1]), u16::from_le_bytes([c0, c1]))
            }
            (3, []) => Self::Kill,
            (4, []) => Self::Ready,
            (5, []) => Self::InputTaken,
            (6, _) => Self::Stdout(payload),
            (7, _) => Self::Stderr(payload),
            (8, &[status]) => Self::Exit(status),
            (9, []) => Self::OutputTaken,
            (10, seed) => Self::Reseed(seed.try_into().map_err(|_| malformed())?),
            (11, time) => Self::SetTime(u64::from_le_bytes(
                time.try_into().map_err(|_| malformed())?,
            )),
            (12, _) => Self::Log(payload),
            _ => return Err(malformed()),
        };
        Ok((u32::from_le_bytes([j0, j1, j2, j3]), message))
    }
}

impl Spawn {
    /// The flags and the size, then the directory, the variables, an empty string and the
    /// arguments. NUL separates these strings, since none can contain it.
    fn encode(&self) -> Vec<u8> {
        let Terminal {
            stdin,
            stdout,
            stderr,
            size,
        } = self.terminal;
        let mut bytes = [stdin, stdout, stderr, self.dumps_core]
            .map(u8::from)
            .to_vec();
        bytes.extend([size.0, size.1].map(u16::to_le_bytes).concat());
        bytes.extend(self.directory.as_bytes());
        for string in self.env.iter().chain([&OsString::new()]).chain(&self.argv) {
            bytes.push(0);
            bytes.extend(string.as_bytes());
        }
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (flags, rest) = bytes.split_first_chunk()?;
        let [stdin, stdout, stderr, dumps_core] = flags.map(|flag: u8| flag != 0);
        let (&[r0, r1, c0, c1], strings) = rest.split_first_chunk()?;
        let size = (u16::from_le_bytes([r0, r1]), u16::from_le_bytes([c0, c1]));
        let mut strings = strings
            .split(|&byte| byte == 0)
            .map(|s| OsString::from_vec(s.to_vec()));
        let directory = strings.next()?;
        let env = strings.by_ref().take_while(|s| !s.is_empty()).collect();
        let argv: Vec<_> = strings.collect();
        (!argv.is_empty()).then_some(Self {
            directory,
            argv,
            env,
            terminal: Terminal {
                stdin,
                stdout,
                stderr,
                size,
            },
            dumps_core,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_the_stream() {
        let argv = ["", "a b", "\n", ""].map(OsString::from).to_vec();
        let messages = [
            Message::Spawn(Spawn {
                directory: OsString::from_vec(vec![b'/', 0xff]),
                argv,
                env: vec!["A=".into(), "B=\n=".into()],
                terminal: Terminal {
                    stdin: false,
                    stdout: true,
                    stderr: false,
                    size: (31, 300),
                },
                dumps_core: true,
            }),
            Message::Input(vec![]),
            Message::Resize(300, 1000),
            Message::Kill,
            Message::OutputTaken,
            Message::Reseed([7; 32]),
            Message::SetTime(u64::MAX - 1),
            Message::Log(vec![b'x']),
            Message::Ready,
            Message::InputTaken,
            Message::Stdout(vec![0; CHUNK]),
            Message::Stderr(vec![1]),
            Message::Exit(255),
        ];
        let mut stream = Vec::new();
        for (job, message) in (0xfffe..).zip(&messages) {
            message.write(job, &mut stream).unwrap();
        }
        let mut rest = stream.as_slice();
        for expected in (0xfffe..).zip(messages) {
            assert_eq!(Message::read(&mut rest).unwrap(), expected);
        }
        assert!(rest.is_empty());
    }

    #[test]
    fn malformed_frames_are_refused() {
        let huge = [6, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff];
        let unknown_kind = [99, 0, 0, 0, 0, 0, 0, 0, 0];
        let exit_without_status = [8, 0, 0, 0, 0, 0, 0, 0, 0];
        for frame in [huge, unknown_kind, exit_without_status] {
            let error = Message::read(&mut frame.as_slice()).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        }
    }
}
