// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Starts a job's process in a session of its own, on pipes or a pseudo-terminal.

use ferro_control::agent::{Message, Spawn};
use ferro_control::program::FAILED;
use rustix::process::{ioctl_tiocsctty, setrlimit, setsid, Resource, Rlimit};
use rustix::pty::{ioctl_tiocgptpeer, openpt, unlockpt, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};
use std::ffi::{OsStr, OsString};
use std::os::unix::{ffi::OsStrExt, process::CommandExt, process::ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::{fs::File, io, os::fd::OwnedFd};

/// One of a job's output streams, and the message that carries it.
pub struct Output(pub File, pub fn(Vec<u8>) -> Message);

pub struct Started {
    pub child: Child,
    pub input: File,
    pub outputs: Vec<Output>,
    pub terminal: Option<File>,
}

pub fn start(spawn: &Spawn) -> io::Result<Started> {
    let leader = ["/proc/self/exe", crate::leader::OPTION].map(OsString::from);
    let leader = leader.iter().filter(|_| spawn.terminal.stdin);
    let argv = Vec::from_iter(leader.chain(&spawn.argv));
    let mut command = Command::new(argv[0]);
    command.args(&argv[1..]).current_dir(&spawn.directory);
    for variable in &spawn.env {
        let mut parts = variable.as_bytes().splitn(2, |&byte| byte == b'=');
        let mut part = || OsStr::from_bytes(parts.next().unwrap_or_default());
        command.env(part(), part());
    }
    let streams = [
        spawn.terminal.stdin,
        spawn.terminal.stdout,
        spawn.terminal.stderr,
    ];
    let pty = streams.contains(&true).then(|| open_terminal(spawn));
    let (terminal, peer) = pty.transpose()?.unzip();
    let [stdin, stdout, stderr] = streams.map(|is_terminal| match &peer {
        Some(peer) if is_terminal => peer.try_clone().map(Stdio::from),
        _ => Ok(Stdio::piped()),
    });
    command.stdin(stdin?).stdout(stdout?).stderr(stderr?);
    // Without the user's keys, a prompt on /dev/tty would wait for ever.
    let controlling = peer.filter(|_| spawn.terminal.stdin);
    in_new_session(&mut command, controlling, spawn.dumps_core);
    let mut child = command.spawn()?;

    fn file(pipe: impl Into<OwnedFd>) -> File {
        pipe.into().into()
    }
    let master = || terminal.as_ref().map(File::try_clone).transpose();
    let outputs = [
        master()?.map(|master| Output(master, Message::Stdout)),
        (child.stdout.take()).map(|pipe| Output(file(pipe), Message::Stdout)),
        (child.stderr.take()).map(|pipe| Output(file(pipe), Message::Stderr)),
    ];
    let input = child.stdin.take().map(file).or(master()?);
    Ok(Started {
        input: input.expect("stdin is a pipe or the terminal"),
        outputs: outputs.into_iter().flatten().collect(),
        terminal,
        child,
    })
}

/// The status that a shell would report.
pub fn exit_status(status: ExitStatus) -> u8 {
    let signal = status.signal().map(|signal| 128 + signal);
    status
        .code()
        .or(signal)
        .map_or(FAILED, |status| status as u8)
}

/// The status and the message for a program that could not be started.
pub fn failure(program: &OsStr, error: &io::Error) -> (u8, String) {
    let (status, reason) = match error.kind() {
        io::ErrorKind::NotFound => (127, "command not found in the guest".into()),
        _ => (126, error.to_string()),
    };
    (
        status,
        format!("ferro: {}: {reason}\n", program.to_string_lossy()),
    )
}

/// Returns the master and its peer.
fn open_terminal(spawn: &Spawn) -> io::Result<(File, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = File::from(openpt(flags)?);
    unlockpt(&master)?;
    resize(&master, spawn.terminal.size)?;
    if !spawn.terminal.stdin {
        // The user's terminal is then not raw, and adds carriage returns itself.
        let mut modes = termios::tcgetattr(&master)?;
        modes.output_modes.remove(OutputModes::OPOST);
        termios::tcsetattr(&master, OptionalActions::Now, &modes)?;
    }
    let peer = ioctl_tiocgptpeer(&master, flags)?;
    Ok((master, peer))
}

pub fn resize(terminal: &File, (ws_row, ws_col): (u16, u16)) -> io::Result<()> {
    let size = Winsize {
        ws_row,
        ws_col,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(termios::tcsetwinsize(terminal, size)?)
}

fn in_new_session(command: &mut Command, terminal: Option<OwnedFd>, dumps_core: bool) {
    let prepare = move || {
        setsid()?;
        terminal.iter().try_for_each(ioctl_tiocsctty)?;
        if dumps_core {
            let (current, maximum) = (None, None);
            setrlimit(Resource::Core, Rlimit { current, maximum })?;
        }
        Ok(())
    };
    // SAFETY: `prepare` only makes system calls, through rustix, and turns their errors into
    // `io::Error` by number. It neither allocates nor locks, so it may run between fork and exec.
    unsafe { command.pre_exec(prepare) };
}
