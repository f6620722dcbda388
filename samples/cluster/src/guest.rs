// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One QEMU process: booting, saving and restoring its guest, and plugging devices into it.

use crate::machine::{Machine, ROOT_PORT};
use crate::{agent::Agent, console::Console, emulator, node::BOOT_TIMEOUT, resources::Resources};
use crate::{process::Process, qmp::Monitor, saved, spawn::Priority};
use anyhow::{anyhow, ensure, Context, Error, Result};
use serde_json::json;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::{ffi::OsString, io, path::Path, process::Command, sync::Arc, thread, time::Duration};

/// QEMU gives the HCA up after a later reply, and a busy host can exceed the default.
const HCA_TIMEOUT_MS: u32 = 60_000;

pub struct Guest {
    pub qemu: Process,
    pub console: Arc<Console>,
    pub agent: Arc<Agent>,
    pub monitor: Arc<Monitor>,
}

impl Guest {
    /// Starts a node from the saved guest if that works, and else boots it.
    pub fn start(index: usize, resources: &Resources) -> Result<Self> {
        let (machine, state) = resources.machine(index)?;
        let name = format!("node{}", resources.config.link.first_node + index);
        let launch = |state: Option<&Path>| {
            let mut command = machine.command()?;
            command.args(Self::node_options(index, machine, resources)?);
            if let Some(state) = state {
                resources.directory.link(&format!("{name}.state"), state)?;
                command.args(["-incoming", &format!("file:{name}.state")]);
            }
            Self::launch(&name, &name, command, resources)
        };
        if let Some(state) = state {
            match launch(Some(state)) {
                Ok(guest) => return Ok(guest),
                Err(_) => saved::discard(state),
            }
        }
        launch(None)
    }

    fn node_options(
        index: usize,
        machine: &Machine,
        resources: &Resources,
    ) -> Result<Vec<OsString>> {
        let network = format!("node{index}.ethernet");
        resources
            .ethernet
            .connect(index, resources.directory.listen(&network)?);
        let mut options = format!(
            "-object memory-backend-memfd,id=ram,size={}M,share=on
             -netdev stream,id=net,server=off,addr.type=unix,addr.path={network}",
            machine.memory_mib
        );
        if !resources.config.no_hca {
            options += &format!(" -chardev socket,id=control,path={}", emulator::SOCKET);
        }
        let mut options = Vec::from_iter(options.split_whitespace().map(OsString::from));
        if let Some(socket) = resources.gdb_socket.as_ref().filter(|_| index == 0) {
            let mut stub = b"socket,id=gdb,server=on,wait=off,path=".to_vec();
            for &byte in socket.as_os_str().as_bytes() {
                // QEMU escapes a comma by doubling it.
                stub.extend([byte].repeat(if byte == b',' { 2 } else { 1 }));
            }
            options.extend([
                "-chardev".into(),
                OsString::from_vec(stub),
                "-gdb".into(),
                "chardev:gdb".into(),
            ]);
        }
        Ok(options)
    }

    /// Boots a guest, and saves it in `state`. False if it boots but cannot be saved.
    pub fn boot_and_save(machine: &Machine, state: &Path, resources: &Resources) -> Result<bool> {
        let stem = state.file_stem().unwrap_or_default().to_string_lossy();
        let mut command = machine.command()?;
        // Saving reads every page, and reading shared memory would allocate it.
        command.args([
            "-object",
            &format!("memory-backend-ram,id=ram,size={}M", machine.memory_mib),
        ]);
        command.args([
            "-netdev",
            "hubport,id=net,hubid=0",
            "-chardev",
            "null,id=control",
        ]);
        let guest = Self::launch("the first guest", &stem, command, resources)?;
        let link = format!("{stem}.state");
        let save = || {
            // Later runs would not see a bug that was reported during the boot.
            ensure!(guest.sync_console() && guest.console.first_bug().is_none());
            resources.directory.link(&link, state)?;
            guest.monitor.execute(
                "migrate-set-parameters",
                json!({ "max-bandwidth": 1_u64 << 40 }),
            )?;
            guest
                .monitor
                .execute("migrate", json!({ "uri": format!("file:{link}") }))?;
            let end = guest
                .monitor
                .wait_while("query-migrate", &["setup", "active", "device"])?;
            Ok(end["status"] == "completed")
        };
        Ok(save().unwrap_or(false))
    }

    /// Starts QEMU, whose files are called `stem`, and waits until the agent replies.
    fn launch(name: &str, stem: &str, mut command: Command, resources: &Resources) -> Result<Self> {
        let [agent, monitor] = ["agent", "qmp"].map(|kind| format!("{stem}.{kind}"));
        command.args([
            "-chardev",
            &format!("socket,id=agent,path={agent}"),
            "-qmp",
            &format!("unix:{monitor}"),
        ]);
        let [agent, monitor] = [agent, monitor].map(|socket| resources.directory.listen(&socket));
        let (log, verbose) = (
            resources.file(&format!("{stem}.log")),
            resources.config.verbose,
        );
        let (qemu, serial) = Process::start(
            &format!("{name}'s QEMU"),
            command,
            Priority::Low,
            log,
            verbose,
        )?;
        let console = Console::watch(name.into(), serial, verbose, resources.console_sink.clone());
        let (agent, monitor) = (accept(&agent?, &qemu)?, accept(&monitor?, &qemu)?);
        let agent = Agent::open(agent, BOOT_TIMEOUT).map_err(|error| {
            console.drain();
            let cause = match error.downcast_ref().map(io::Error::kind) {
                Some(io::ErrorKind::WouldBlock) => anyhow!("no sign after {BOOT_TIMEOUT:?}"),
                Some(io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => {
                    qemu.exit_error()
                }
                _ => error,
            };
            anyhow!("{name} did not boot: {cause}{}", console.tail())
        })?;
        agent.set_time();
        let monitor = Monitor::open(monitor, BOOT_TIMEOUT)?.into();
        Ok(Self {
            qemu,
            console,
            agent,
            monitor,
        })
    }

    /// The guest finds it when it next scans the bus.
    pub fn plug_hca(&self, index: usize, resources: &Resources) -> Result<()> {
        let is_roce = resources.config.is_roce();
        if is_roce {
            resources.netdevs.plug(index, &self.monitor)?;
        }
        let device = json!({
            "driver": "vfio-user-pci",
            "bus": ROOT_PORT,
            "addr": "0.0",
            "multifunction": is_roce,
            "x-msg-timeout": HCA_TIMEOUT_MS,
            "socket": { "type": "unix", "path": emulator::hca_socket(index) },
        });
        self.monitor.execute("device_add", device).map(drop)
    }

    /// Waits until the console has shown all that the kernel has logged. False if it never does.
    pub fn sync_console(&self) -> bool {
        // A kernel at a breakpoint must not hold up the commands on other nodes.
        let status = || self.monitor.execute("query-status", json!({}));
        let is_paused = || status().is_ok_and(|status| status["running"] == false);
        self.console
            .catch_up(|marker| self.agent.log(marker), is_paused)
    }

    /// Explains why the agent no longer responds.
    pub fn stop_error(&self, name: &str) -> Error {
        let Self { console, qemu, .. } = self;
        console.drain();
        match (console.first_bug(), qemu.check_stays_running()) {
            (Some(bug), _) => anyhow!("{name}'s kernel crashed: {bug}"),
            (None, Err(error)) => anyhow!("{error}{}", console.tail()),
            (None, Ok(())) => anyhow!("{name} stopped answering{}", console.tail()),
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
        thread::sleep(Duration::from_millis(2));
    }
}
