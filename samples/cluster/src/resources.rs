// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What a cluster's guests start from and connect to.

use crate::machine::{BootFiles, Machine};
use crate::{accelerator, console, directory::Directory, ethernet, gdb, guest::Guest};
use crate::{
    netdevs::Netdevs, runtime, saved, share::add_share, Config, Kernel, Share, SubnetManager,
};
use anyhow::{anyhow, Result};
use ferro_topology::Topology;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

pub struct Resources {
    /// With the accelerator that really runs the guests, and on RoCE without a subnet manager.
    pub config: Config,
    pub topology: Arc<Topology>,
    pub ethernet: ethernet::Switch,
    pub netdevs: Arc<Netdevs>,
    /// `ferro.ko`. A saved guest lacks it, and so outlives a change to the driver.
    pub module: Vec<u8>,
    /// In the order of mounting.
    pub shares: Mutex<Vec<Share>>,
    pub gdb_socket: Option<PathBuf>,
    pub console_sink: console::Sink,
    /// The machines without and with an IOMMU, and their saved guests.
    machines: [(Machine, OnceLock<Result<Option<PathBuf>>>); 2],
    pub directory: Directory,
}

impl Resources {
    pub fn new(config: &Config, directory: Directory, console_sink: console::Sink) -> Result<Self> {
        let (mut config, shape) = (config.clone(), config.shape()?);
        if config.is_roce() {
            config.subnet_manager = SubnetManager::None;
        }
        if config.kernel != Kernel::Stock {
            runtime::needs_checkout(&format!("--kernel {}", config.kernel))?;
        }
        let gdb_socket = config
            .gdb
            .as_ref()
            .map(|socket| gdb::prepare(socket, &directory));
        let files = BootFiles::link(&config, &directory)?;
        // Outer directories must be mounted first, or they would cover the inner ones.
        config.shares.sort();
        let mut shares = Vec::new();
        for share in &config.shares {
            add_share(&mut shares, share)?;
        }
        config.accelerator = accelerator::choose(config.accelerator, &directory)?;
        let least_mib = match config.subnet_manager {
            SubnetManager::Static => 0,
            _ => crate::opensm::memory_mib(&shape.topology),
        };
        Ok(Self {
            ethernet: ethernet::Switch::new(config.nodes),
            module: fs::read(runtime::file(format!(
                "module-{}/ferro.ko",
                config.kernel.name()
            ))?)?,
            topology: shape.topology.clone(),
            netdevs: Netdevs::new(shape).into(),
            shares: shares.into(),
            gdb_socket: gdb_socket.transpose()?,
            machines: [false, true].map(|iommu| {
                (
                    Machine::new(&config, &files, least_mib, iommu),
                    OnceLock::new(),
                )
            }),
            console_sink,
            config,
            directory,
        })
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A node's machine, and the saved guest to start it from. The first call may have to boot one.
    pub fn machine(&self, node: usize) -> Result<(&Machine, Option<&Path>)> {
        let (machine, saved) = &self.machines[usize::from(self.config.iommu_nodes.contains(&node))];
        let save = |state: &Path| Guest::boot_and_save(machine, state, self);
        match saved.get_or_init(|| saved::find_or_make(machine, save)) {
            Ok(state) => Ok((machine, state.as_deref())),
            Err(error) => Err(anyhow!("{error:#}")),
        }
    }
}
