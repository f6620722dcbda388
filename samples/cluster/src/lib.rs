// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Starts a cluster of QEMU guests with emulated InfiniBand or RoCE HCAs, and runs commands in it.
//!
//! ```no_run
//! use ferro_cluster::{build, Cluster, Config};
//!
//! let config = Config { nodes: 2, ..Config::default() };
//! build::for_config(&config)?;
//! let cluster = Cluster::start(&config)?;
//! cluster.inject("drop probability=1%")?;
//! println!("{}", cluster.nodes[1].shell("ping -c 3 node0-rdma")?);
//! cluster.check()?;
//! # anyhow::Ok(())
//! ```
//!
//! A program that uses this crate must be told where QEMU and the guests' files are.
//! `scripts/ferro enter PROGRAM` does that, so make it cargo's runner:
//!
//! ```toml
//! # .cargo/config.toml
//! [target.x86_64-unknown-linux-gnu]
//! runner = ["/path/to/ferro/scripts/ferro", "enter"]
//! ```

#![deny(unsafe_code)]
#![warn(missing_docs)]

mod accelerator;
mod agent;
pub mod build;
mod clock;
mod cluster;
mod cm_trace;
mod config;
mod console;
pub mod directory;
mod emulator;
mod ethernet;
mod gdb;
mod guest;
mod inherited;
mod kernel_args;
mod machine;
mod netdevs;
mod node;
mod opensm;
mod process;
mod qmp;
pub mod remote;
mod resources;
mod running;
pub mod runtime;
mod saved;
pub mod server;
mod share;
pub mod socket;
mod spawn;
mod subnet;
mod traffic;

pub use build::Package;
pub use config::{Accelerator, Config, Kernel, SubnetManager};
pub use ferro_control::args::{FabricArgs, LinkArgs, TopologyFile};
pub use ferro_control::network::LinkLayer;
pub use ferro_topology::FatTree;
pub use inherited::withhold_descriptors;
pub use node::{Node, COMMAND_TIMEOUT};
pub use running::{Output, Running};
pub use {agent::Job, clock::ClockReading, cluster::Cluster, emulator::Emulator};
pub use {kernel_args::default_kernel_args, share::Share, traffic::Counters};
