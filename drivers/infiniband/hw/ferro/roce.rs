// SPDX-License-Identifier: GPL-2.0

//! RoCE ports. The device is told each GID, and the state of each port's network interface.

use crate::{ah::saturate, device::Ferro};
use ferro_abi::{
    command::{Command, SetGid, SetNetdev},
    port::NO_VLAN,
};
use kernel::prelude::*;
use rdma::roce::{GidEntry, HasRoce, Mac, Netdev};

impl Ferro<'_> {
    /// Nobody can be told that such a change failed, so a device that refuses one is stopped.
    fn insist<C: Command>(&self, command: C) {
        if let Err(error) = self.0.control.run(command) {
            self.0
                .control
                .give_up(fmt!("it refused {:?}: {:?}", C::OPCODE, error));
        }
    }
}

impl HasRoce for Ferro<'_> {
    fn permanent_mac(&self, port: u32) -> Option<Mac> {
        self.0
            .port_macs
            .get((port as usize).checked_sub(1)?)
            .copied()
    }

    fn netdev_changed(&self, port: u32, netdev: Option<Netdev>) {
        self.insist(SetNetdev {
            port: saturate(port),
            mtu: netdev.map_or(0, |netdev| netdev.mtu),
            up: netdev.is_some_and(|netdev| netdev.is_up).into(),
            ..Default::default()
        });
    }

    fn add_gid(&self, port: u32, index: u16, entry: &GidEntry) -> Result {
        let command = SetGid {
            gid: entry.gid,
            mac: entry.mac,
            vlan: entry.vlan.unwrap_or(NO_VLAN),
            index,
            port: saturate(port),
            ..Default::default()
        };
        match self.0.control.run(command) {
            // The core would log each address that a dead device refuses.
            Err(_) if self.0.control.is_dead() => Ok(()),
            result => result.map(drop),
        }
    }

    fn remove_gid(&self, port: u32, index: u16) {
        self.insist(SetGid {
            index,
            port: saturate(port),
            ..Default::default()
        });
    }
}
