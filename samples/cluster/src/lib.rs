// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Starts a cluster of QEMU guests with emulated InfiniBand HCAs, and runs commands in it.
//!
//! ```no_run
//! use ferro_cluster::{build, Cluster, Config};
//!
//! let config = Config { nodes: 2, ..Config::default() };
//! build::for_config(&config)?;
//! let cluster = Cluster::start(&config)?;
//! cluster.inject("drop probability=1%")?;
//! println!("{}", cluster.nodes[1].shell("ping -c 3 node0-ib")?);
//! cluster.check()?;
//! # anyhow::Ok(())
//! ```
//!
//! QEMU and the guests' files are in a Debian root, and a program that uses this crate must run
//! there. `scripts/ferro enter PROGRAM` does that, so make it cargo's runner:
//!
//! ```toml
//! # .cargo/config.toml
//! [target.x86_64-unknown-linux-gnu]
//! runner = ["/path/to/ferro/scripts/ferro", "enter"]
//! ```
//!
//! Paths given to this crate are the host's. For other uses see [`root::host_path`].

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod agent;
pub mod build;
mod clock;
mod cluster;
mod cm_trace;
mod config;
mod console;
mod emulator;
mod ethernet;
mod node;
mod process;
mod qemu;
pub mod root;
mod running;
mod share;
mod subnet;
mod traffic;

pub use config::{Accelerator, Config, Kernel, SubnetManager};
pub use node::{Node, COMMAND_TIMEOUT};
pub use running::{Output, Running};
pub use {agent::Job, clock::ClockReading, cluster::Cluster, emulator::Emulator};
pub use {qemu::default_kernel_args, share::Share, traffic::Counters};
