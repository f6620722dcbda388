// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One guest: booting it, and running commands in it.

use super::console::{Console, MARK};
use super::link::{Job, Link};
use super::process::Process;
use super::running::Running;
use super::{qemu, Directory};
use crate::options::{Hca, Options};
use crate::paths::Share;
use anyhow::{anyhow, bail, ensure, Context, Error, Result};
use ferro_cli::{Message, Spawn};
use std::ffi::OsStr;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

/// Deadlines only turn a hang into a message, so they allow for a debug kernel on a busy host.
pub(super) const BOOT_LIMIT: Duration = Duration::from_secs(900);
const COMMAND_LIMIT: Duration = Duration::from_secs(300);
/// For the last words of a guest that has stopped.
const CONSOLE_LIMIT: Duration = Duration::from_secs(2);

pub struct Node {
    pub name: String,
    qemu: Process,
    console: Arc<Console>,
    link: Arc<Link>,
}

impl Node {
    pub(super) fn boot(
        index: usize,
        options: &Options,
        shares: &[Share],
        directory: &Directory,
    ) -> Result<Self> {
        let name = format!("node{index}");
        let listener = UnixListener::bind(directory.file(index, "agent"))?;
        let command = qemu::command(index, options, shares, directory)?;
        let log = directory.file(index, "log");
        let (qemu, serial) =
            Process::start(format!("{name}'s QEMU"), command, log, options.verbose)?;
        let console = Console::watch(name.clone(), serial, options.verbose);
        let link = Link::open(accept(&listener, &qemu)?, BOOT_LIMIT).map_err(|error| {
            console.await_mark(usize::MAX, CONSOLE_LIMIT);
            let cause = match error.downcast_ref().map(io::Error::kind) {
                Some(io::ErrorKind::WouldBlock) => anyhow!("no sign after {BOOT_LIMIT:?}"),
                Some(io::ErrorKind::UnexpectedEof) => qemu.failure(),
                _ => error,
            };
            anyhow!("{name} did not boot: {cause}{}", console.tail())
        })?;
        let node = Self {
            name,
            qemu,
            console,
            link,
        };

        for (index, share) in shares.iter().enumerate() {
            // Uncached, so that the host and the other nodes see each write at once.
            let mount = "mount --mkdir -t 9p -o trans=virtio,cache=none,msize=512000";
            let tag = qemu::share_tag(index);
            let words = mount.split(' ').chain([tag.as_str()]).map(OsStr::new);
            node.run(words.chain([share.guest.as_os_str()]))?;
        }
        if options.hca == Hca::Active {
            node.run_or_show_console(["ferro-up", "driver"])?;
        }
        Ok(node)
    }

    /// Loads the driver as a user would, and waits for the ports.
    pub fn load_driver(&self) -> Result<()> {
        self.run_or_show_console(["modprobe", "ferro"])?;
        self.run(["ferro-await", "port"]).map(drop)
    }

    fn run_or_show_console(&self, argv: [&str; 2]) -> Result<()> {
        let output = self.run(argv).map(drop);
        output.map_err(|error| anyhow!("{error}{}", self.console.tail()))
    }

    /// Starts a job whose messages go to `listener`.
    pub fn spawn(
        &self,
        spawn: Spawn,
        listener: impl FnMut(Message) + Send + 'static,
    ) -> Result<Job> {
        self.link
            .spawn(spawn, Box::new(listener))
            .map_err(|_| self.stopped())
    }

    /// Starts a command in `/tmp`, with no input.
    pub fn start(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Running> {
        Running::start(
            self,
            argv.into_iter()
                .map(|word| word.as_ref().to_owned())
                .collect(),
        )
    }

    /// Runs a command that must succeed, and returns its stdout.
    pub fn run(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
        Ok(self.start(argv)?.wait(COMMAND_LIMIT)?.success()?.stdout)
    }

    /// Runs a line of shell that must succeed, and returns its stdout.
    pub fn shell(&self, script: &str) -> Result<String> {
        self.run(["sh", "-ec", script])
    }

    pub(super) fn alive(&self) -> Result<()> {
        self.qemu.alive().map_err(|_| self.stopped())
    }

    /// Fails if the kernel has reported a bug before this call.
    pub fn check_kernel(&self) -> Result<()> {
        let seen = self.console.marks();
        // The command may have quietened the console.
        self.shell(&format!(
            "echo 5 >/proc/sys/kernel/printk; echo '<1>{MARK}' >/dev/kmsg"
        ))?;
        let caught_up = self.console.await_mark(seen, COMMAND_LIMIT);
        if let Some(report) = self.console.report() {
            bail!("{}'s kernel reported a bug: {report}", self.name);
        }
        ensure!(caught_up, "{}'s console has stopped", self.name);
        Ok(())
    }

    /// Says why the agent no longer answers.
    pub(super) fn stopped(&self) -> Error {
        self.console.await_mark(usize::MAX, CONSOLE_LIMIT);
        match (self.console.report(), self.qemu.alive()) {
            (Some(report), _) => anyhow!("{}'s kernel crashed: {report}", self.name),
            (None, Err(error)) => anyhow!("{error}{}", self.console.tail()),
            (None, Ok(())) => anyhow!("{} stopped answering{}", self.name, self.console.tail()),
        }
    }
}

/// Waits for QEMU to connect, unless it gives up first.
fn accept(listener: &UnixListener, qemu: &Process) -> Result<UnixStream> {
    listener.set_nonblocking(true)?;
    loop {
        match listener.accept() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => qemu.alive()?,
            other => return Ok(other.context("cannot accept QEMU's connection")?.0),
        }
        thread::sleep(Duration::from_millis(10));
    }
}
