// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One node: giving a guest its identity and devices, and running commands in it.

use crate::config::name_of;
use crate::subnet;
use crate::{
    emulator, ethernet, guest::Guest, process::Process, resources::Resources, share, Job, Running,
    Share,
};
use anyhow::{anyhow, Error, Result};
use ferro_control::{
    agent::{Message, Spawn},
    Request,
};
use std::ffi::{OsStr, OsString};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Timeouts only turn a hang into an error, so they allow for a debug kernel on a busy host.
pub const BOOT_TIMEOUT: Duration = Duration::from_secs(900);
/// How long [`Node::run`] and [`Node::shell`] wait for their command.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(300);

/// A guest of a cluster. Its commands run as root in `/tmp`.
pub struct Node {
    /// Its host name: `node0`, `node1` and so on, or from `--first-node` on.
    pub name: String,
    /// Its place in [`crate::Cluster::nodes`].
    pub index: usize,
    /// What every command finds in its environment.
    env: Vec<OsString>,
    guest: Mutex<Arc<Guest>>,
    share_servers: Mutex<Vec<Process>>,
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
    /// listener blocks, so does the command's output.
    pub fn spawn(
        &self,
        mut spawn: Spawn,
        listener: impl FnMut(Message) + Send + 'static,
    ) -> Result<Job> {
        spawn.env.splice(..0, self.env.clone());
        let job = self.guest().agent.spawn(spawn, listener);
        job.ok_or_else(|| self.stop_error())
    }

    /// Writes a file in the guest.
    pub fn write_file(&self, path: &str, data: &[u8]) -> Result<()> {
        self.feed(["busybox", "dd", "bs=1M", &format!("of={path}")], data)
    }

    /// Runs a command that must succeed, with this input.
    fn feed(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>, input: &[u8]) -> Result<()> {
        let running = self.start_interactive(argv)?;
        running.write(input);
        running.finish()
    }

    /// Kills the guest without a shutdown. Fails if its kernel has reported a bug.
    pub fn power_off(&self) -> Result<()> {
        self.check_kernel().map(|()| self.kill())
    }

    pub(crate) fn kill(&self) {
        self.guest().qemu.kill();
        self.share_servers.lock().unwrap().clear();
    }

    /// Fails if the kernel has reported a bug before this call.
    pub fn check_kernel(&self) -> Result<()> {
        let synced = self.sync_console();
        self.check_console().and(synced)
    }

    /// Waits until the console has shown all that the kernel has logged.
    pub(crate) fn sync_console(&self) -> Result<()> {
        let synced = self.guest().sync_console();
        synced.then_some(()).ok_or_else(|| self.stop_error())
    }

    /// Fails if the console has shown a bug so far. It works on a guest that no longer responds.
    pub fn check_console(&self) -> Result<()> {
        let bug = self.guest().console.first_bug();
        bug.map_or(Ok(()), |bug| Err(self.bug_error(&bug)))
    }

    /// Like [`Self::check_console`], but each bug is reported once.
    pub(crate) fn take_bug(&self) -> Option<Error> {
        (self.guest().console.take_bug()).map(|bug| self.bug_error(&bug))
    }

    fn bug_error(&self, bug: &str) -> Error {
        anyhow!("{}'s kernel reported a bug: {bug}", self.name)
    }

    pub(crate) fn boot(index: usize, resources: &Resources) -> Result<Self> {
        let (config, first) = (&resources.config, resources.config.link.first_node);
        let mut env = vec![
            format!("FERRO_NODE={}", first + index).into(),
            format!("FERRO_NODES={}", config.nodes).into(),
            format!("FERRO_FIRST_NODE={first}").into(),
            format!("FERRO_LINK={}", name_of(&config.link.layer)).into(),
            format!("FERRO_SM={}", name_of(&config.subnet_manager)).into(),
        ];
        env.extend(config.explain.then(|| "FERRO_EXPLAIN=1".into()));
        let node = Self {
            name: format!("node{}", first + index),
            index,
            env,
            guest: Arc::new(Guest::start(index, resources)?).into(),
            share_servers: Mutex::default(),
        };
        node.set_up(resources).map(|()| node)
    }

    pub(crate) fn boot_again(&self, resources: &Resources) -> Result<()> {
        *self.guest.lock().unwrap() = Guest::start(self.index, resources)?.into();
        self.set_up(resources)
    }

    fn guest(&self) -> Arc<Guest> {
        self.guest.lock().unwrap().clone()
    }

    fn set_up(&self, resources: &Resources) -> Result<()> {
        let (config, guest) = (&resources.config, self.guest());
        if !config.no_hca {
            guest.plug_hca(self.index, resources)?;
        }
        let driver = if config.loads_driver() {
            "load"
        } else {
            "leave"
        };
        let mac = ethernet::mac_address(self.index);
        let place = subnet::place_of(self.index, resources);
        let mut join = vec!["ferro-join", &mac, driver];
        join.extend(place.iter().map(String::as_str));
        let mtu = config
            .is_roce()
            .then(|| emulator::ask(&resources.file(emulator::SOCKET), &Request::Mtu))
            .transpose()?;
        join.extend(mtu.as_deref());
        join.extend(config.link.uplink.as_ref().map(|_| "uplink"));
        let joined = self.feed(join, &resources.module);
        joined.map_err(|error| anyhow!("{error}{}", guest.console.tail()))?;
        let shares = resources.shares.lock().unwrap().clone();
        (shares.iter().enumerate()).try_for_each(|(slot, share)| self.mount(share, slot, resources))
    }

    pub(crate) fn mount(&self, share: &Share, slot: usize, resources: &Resources) -> Result<()> {
        let server = share.plug(&self.guest(), &self.name, slot, resources)?;
        self.share_servers.lock().unwrap().push(server);
        let tag = share::tag(slot);
        self.run([
            OsStr::new("ferro-mount-share"),
            tag.as_ref(),
            share.path().as_ref(),
        ])
        .map(drop)
    }

    pub(crate) fn set_time(&self) {
        self.guest().agent.set_time();
    }

    pub(crate) fn check_running(&self) -> Result<()> {
        let servers = self
            .share_servers
            .lock()
            .unwrap()
            .iter()
            .try_for_each(Process::check_running);
        let qemu = &self.guest().qemu;
        // The servers exit when QEMU does, which is then the cause.
        let running = match servers {
            Ok(()) => qemu.check_running(),
            Err(_) => qemu.check_stays_running(),
        };
        running.map_err(|_| self.stop_error()).and(servers)
    }

    /// Explains why the agent no longer responds.
    pub(crate) fn stop_error(&self) -> Error {
        self.guest().stop_error(&self.name)
    }
}
