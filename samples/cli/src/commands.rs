// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The subcommands.

pub mod bench;
pub mod demo;
pub mod fault;
pub mod package;
pub mod run;
pub mod test;
