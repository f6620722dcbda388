// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One guest: booting it, and running commands in it.

use super::console::{Console, MARK};
use super::link::{Job, Link};
use super::process::Process;
use super::running::Running;
use super::{qemu, Site};
use crate::options::Hca;
use anyhow::{anyhow, bail, ensure, Context, Error, Result};
use ferro_control::agent::{Message, Spawn};
use std::ffi::{OsStr, OsString};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

/// Deadlines only turn a hang into a message, so they allow for a debug kernel on a busy host.
pub(super) const BOOT_LIMIT: Duration = Duration::from_secs(900);
pub const COMMAND_LIMIT: Duration = Duration::from_secs(300);
/// For the last words of a guest that has stopped.
const CONSOLE_LIMIT: Duration = Duration::from_secs(2);

pub struct Node {
    pub name: String,
    pub index: usize,
    guest: Mutex<Arc<Guest>>,
}

/// One boot of a node.
struct Guest {
    qemu: Process,
    console: Arc<Console>,
    link: Arc<Link>,
}

impl Guest {
    fn boot(name: &str, index: usize, site: &Site) -> Result<Arc<Self>> {
        let (options, directory) = (&site.options, &site.directory);
        site.ethernet
            .plug(index, &directory.vacant(index, "ethernet"))?;
        let listener = UnixListener::bind(directory.vacant(index, "agent"))?;
        let command = qemu::command(index, options, &site.shares, directory)?;
        let log = directory.file(index, "log");
        let (qemu, serial) =
            Process::start(format!("{name}'s QEMU"), command, log, options.verbose)?;
        let console = Console::watch(name.into(), serial, options.verbose);
        let link = Link::open(accept(&listener, &qemu)?, BOOT_LIMIT).map_err(|error| {
            console.await_mark(usize::MAX, CONSOLE_LIMIT);
            let cause = match error.downcast_ref().map(io::Error::kind) {
                Some(io::ErrorKind::WouldBlock) => anyhow!("no sign after {BOOT_LIMIT:?}"),
                Some(io::ErrorKind::UnexpectedEof) => qemu.failure(),
                _ => error,
            };
            anyhow!("{name} did not boot: {cause}{}", console.tail())
        })?;
        Ok(Arc::new(Self {
            qemu,
            console,
            link,
        }))
    }
}

impl Node {
    pub(super) fn boot(index: usize, site: &Site) -> Result<Self> {
        let name = format!("node{index}");
        let guest = Guest::boot(&name, index, site)?.into();
        let node = Self { name, index, guest };
        node.set_up(site).map(|()| node)
    }

    /// Ends the guest without warning, unless its kernel has something to report.
    pub fn power_off(&self) -> Result<()> {
        self.check_kernel()?;
        self.guest().qemu.end();
        Ok(())
    }

    pub(super) fn boot_again(&self, site: &Site) -> Result<()> {
        let guest = Guest::boot(&self.name, self.index, site)?;
        *self.guest.lock().unwrap() = guest;
        self.set_up(site)
    }

    fn guest(&self) -> Arc<Guest> {
        self.guest.lock().unwrap().clone()
    }

    fn set_up(&self, site: &Site) -> Result<()> {
        if !site.shares.is_empty() {
            let mut argv = vec![OsString::from("ferro-mount-shares")];
            for (index, share) in site.shares.iter().enumerate() {
                argv.extend([qemu::share_tag(index).into(), share.guest.clone().into()]);
            }
            self.run(argv)?;
        }
        if site.options.hca == Hca::Active {
            self.run_or_show_console(["ferro-up", "driver"])?;
        }
        Ok(())
    }

    /// Loads the driver as a user would, and waits for the ports.
    pub fn load_driver(&self) -> Result<()> {
        self.run_or_show_console(["modprobe", "ferro"])?;
        self.run(["ferro-await", "--timeout=0", "port"]).map(drop)
    }

    fn run_or_show_console(&self, argv: [&str; 2]) -> Result<()> {
        let output = self.run(argv).map(drop);
        output.map_err(|error| anyhow!("{error}{}", self.guest().console.tail()))
    }

    /// Starts a job whose messages go to `listener`.
    pub fn spawn(
        &self,
        spawn: Spawn,
        listener: impl FnMut(Message) + Send + 'static,
    ) -> Result<Job> {
        self.guest()
            .link
            .spawn(spawn, Box::new(listener))
            .map_err(|_| self.stopped())
    }

    /// Starts a command in `/tmp`, with no input.
    pub fn start(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Running> {
        let running = self.converse(argv)?;
        running.end_input();
        Ok(running)
    }

    /// Starts a command in `/tmp` that answers each line of input with a line.
    pub fn converse(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Running> {
        let words = argv.into_iter().map(|word| word.as_ref().to_owned());
        Running::start(self, words.collect())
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
        self.guest().qemu.alive().map_err(|_| self.stopped())
    }

    /// Fails if the kernel has reported a bug before this call.
    pub fn check_kernel(&self) -> Result<()> {
        let console = &self.guest().console;
        let seen = console.marks();
        // The command may have quietened the console.
        self.shell(&format!(
            "echo 5 >/proc/sys/kernel/printk; echo '<1>{MARK}' >/dev/kmsg"
        ))?;
        let caught_up = console.await_mark(seen, COMMAND_LIMIT);
        self.check_console()?;
        ensure!(caught_up, "{}'s console has stopped", self.name);
        Ok(())
    }

    /// The same for what the console has shown so far, which needs no answer from the guest.
    pub fn check_console(&self) -> Result<()> {
        match self.guest().console.report() {
            Some(report) => bail!("{}'s kernel reported a bug: {report}", self.name),
            None => Ok(()),
        }
    }

    /// Says why the agent no longer answers.
    pub(super) fn stopped(&self) -> Error {
        let Guest { console, qemu, .. } = &*self.guest();
        console.await_mark(usize::MAX, CONSOLE_LIMIT);
        match (console.report(), qemu.alive()) {
            (Some(report), _) => anyhow!("{}'s kernel crashed: {report}", self.name),
            (None, Err(error)) => anyhow!("{error}{}", console.tail()),
            (None, Ok(())) => anyhow!("{} stopped answering{}", self.name, console.tail()),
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
