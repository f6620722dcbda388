// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The device, driven through its registers and rings over plain memory, with a simulated clock.

mod commands;
mod datagrams;
mod driver;
mod garbage;
mod keys;
mod lossy;
mod management;
mod pair;
mod queues;
mod reliable;
mod socket;
