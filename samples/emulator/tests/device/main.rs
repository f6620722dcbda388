// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The device, driven through its registers and rings over plain memory, with a simulated clock.

mod allocations;
mod cable_faults;
mod capture;
mod command_latency;
mod command_queue;
mod commands;
mod counter_sets;
mod datagrams;
mod device_faults;
mod device_memory;
mod driver;
mod drops;
mod ethernet;
mod explain;
mod fuzz;
mod garbage;
mod heap;
mod keys;
mod links;
mod lossy;
mod management;
mod manager;
mod medium;
mod moderation;
mod packet_faults;
mod pager;
mod paging;
mod paging_races;
mod pair;
mod polling;
mod queues;
mod rates;
mod read_depth;
mod reliable;
mod roce;
mod socket;
mod switches;
mod topologies;
mod uplink;
mod user;
