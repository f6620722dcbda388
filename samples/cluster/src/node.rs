// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One guest: booting it, and running commands in it.

use crate::agent::{Agent, Job};
use crate::console::{Console, MARKER};
use crate::{cluster::Resources, process::Process, qemu, Running};
use anyhow::{anyhow, ensure, Context, Error, Result};
use ferro_control::agent::{Message, Spawn};
use std::ffi::{OsStr, OsString};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::{fs, io, thread, time::Duration};

/// Timeouts only turn a hang into an error, so they allow for a debug kernel on a busy host.
pub const BOOT_TIMEOUT: Duration = Duration::from_secs(900);
/// How long [`Node::run`] and [`Node::shell`] wait for their command.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(300);

/// A guest of a cluster. Its commands run as root in `/tmp`.
pub struct Node {
    /// Its host name: `node0`, `node1` and so on.
    pub name: String,
    /// Its place in [`crate::Cluster::nodes`].
    pub index: usize,
    guest: Mutex<Arc<Guest>>,
}

/// One boot of a node.
struct Guest {
    qemu: Process,
    console: Arc<Console>,
    agent: Arc<Agent>,
}

impl Guest {
    fn boot(name: &str, index: usize, resources: &Resources) -> Result<Arc<Self>> {
        let listen = |extension| {
            let socket = resources.node_file(index, extension);
            // An earlier boot may have left one.
            let _ = fs::remove_file(&socket);
            UnixListener::bind(socket)
        };
        resources.ethernet.connect(index, listen("ethernet")?);
        let listener = listen("agent")?;
        let (command, verbose) = (qemu::command(index, resources)?, resources.config.verbose);
        let log = resources.node_file(index, "log");
        let (qemu, serial) = Process::start(&format!("{name}'s QEMU"), command, log, verbose)?;
        let console = Console::watch(name.into(), serial, verbose);
        let agent = Agent::open(accept(&listener, &qemu)?, BOOT_TIMEOUT).map_err(|error| {
            console.drain();
            let cause = match error.downcast_ref().map(io::Error::kind) {
                Some(io::ErrorKind::WouldBlock) => anyhow!("no sign after {BOOT_TIMEOUT:?}"),
                Some(io::ErrorKind::UnexpectedEof) => qemu.exit_error(),
                _ => error,
            };
            anyhow!("{name} did not boot: {cause}{}", console.tail())
        })?;
        Ok(Arc::new(Self {
            qemu,
            console,
            agent,
        }))
    }
}

impl Node {
    /// Runs a command that must succeed, and returns its stdout.
    pub fn run(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
        Ok(self.start(argv)?.wait(COMMAND_TIMEOUT)?.success()?.stdout)
    }

    /// Runs a shell script that must succeed, and returns its stdout.
    pub fn shell(&self, script: &str) -> Result<String> {
        self.run(["sh", "-ec", script])
    }

    /// Starts a command with no input.
    pub fn start(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Running<'_>> {
        self.start_interactive(argv).inspect(Running::close_stdin)
    }

    /// Starts a command whose input stays open, for [`Running::request`].
    pub fn start_interactive(
        &self,
        argv: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<Running<'_>> {
        Running::start(self, argv.into_iter().map(|word| (&word).into()).collect())
    }

    /// Starts a command, and passes its output and exit to `listener` as they arrive. While the
    /// listener blocks, so does all output of this guest.
    pub fn spawn(
        &self,
        spawn: Spawn,
        listener: impl FnMut(Message) + Send + 'static,
    ) -> Result<Job> {
        let job = self.guest().agent.spawn(spawn, Box::new(listener));
        job.ok_or_else(|| self.stop_error())
    }

    /// Kills the guest without a shutdown. Fails if its kernel has reported a bug.
    pub fn power_off(&self) -> Result<()> {
        self.check_kernel().map(|()| self.guest().qemu.kill())
    }

    /// Fails if the kernel has reported a bug before this call.
    pub fn check_kernel(&self) -> Result<()> {
        let console = &self.guest().console;
        let seen = console.markers();
        // A command may have lowered the console's log level.
        self.shell(&format!(
            "echo 5 >/proc/sys/kernel/printk; echo '<1>{MARKER}' >/dev/kmsg"
        ))?;
        let caught_up = console.wait_for_marker(seen, COMMAND_TIMEOUT);
        self.check_console()?;
        ensure!(caught_up, "{}'s console has stopped", self.name);
        Ok(())
    }

    /// Fails if the console has shown a bug so far. It works on a guest that no longer responds.
    pub fn check_console(&self) -> Result<()> {
        let error = |bug| Err(anyhow!("{}'s kernel reported a bug: {bug}", self.name));
        self.guest().console.first_bug().map_or(Ok(()), error)
    }

    pub(crate) fn boot(index: usize, resources: &Resources) -> Result<Self> {
        let name = format!("node{index}");
        let guest = Guest::boot(&name, index, resources)?.into();
        let node = Self { name, index, guest };
        node.set_up(resources).map(|()| node)
    }

    pub(crate) fn boot_again(&self, resources: &Resources) -> Result<()> {
        *self.guest.lock().unwrap() = Guest::boot(&self.name, self.index, resources)?;
        self.set_up(resources)
    }

    fn guest(&self) -> Arc<Guest> {
        self.guest.lock().unwrap().clone()
    }

    fn set_up(&self, Resources { config, .. }: &Resources) -> Result<()> {
        if !config.shares.is_empty() {
            let mut argv = vec![OsString::from("ferro-mount-shares")];
            for (index, share) in config.shares.iter().enumerate() {
                argv.extend([qemu::share_tag(index).into(), (&share.mount_point).into()]);
            }
            self.run(argv)?;
        }
        if config.loads_driver() {
            let loaded = self.run(["ferro-up", "driver"]);
            loaded.map_err(|error| anyhow!("{error}{}", self.guest().console.tail()))?;
        }
        Ok(())
    }

    pub(crate) fn check_running(&self) -> Result<()> {
        (self.guest().qemu.check_running()).map_err(|_| self.stop_error())
    }

    /// Explains why the agent no longer responds.
    pub(crate) fn stop_error(&self) -> Error {
        let Guest { console, qemu, .. } = &*self.guest();
        console.drain();
        match (console.first_bug(), qemu.check_running()) {
            (Some(bug), _) => anyhow!("{}'s kernel crashed: {bug}", self.name),
            (None, Err(error)) => anyhow!("{error}{}", console.tail()),
            (None, Ok(())) => anyhow!("{} stopped answering{}", self.name, console.tail()),
        }
    }
}

/// Waits for QEMU to connect, unless it exits first.
fn accept(listener: &UnixListener, qemu: &Process) -> Result<UnixStream> {
    listener.set_nonblocking(true)?;
    loop {
        match listener.accept() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => qemu.check_running()?,
            other => return Ok(other.context("cannot accept QEMU's connection")?.0),
        }
        thread::sleep(Duration::from_millis(10));
    }
}
