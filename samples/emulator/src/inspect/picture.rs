// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A picture of the running fabric.

use crate::fabric::Subnet;
use ferro_topology::picture::{Picture, PortStatus};

pub(super) fn of(subnet: &Subnet) -> Picture<'_> {
    Picture::new(&subnet.topology, |cable| {
        Some(subnet.topology.cables[cable].ends.map(|end| {
            let port = subnet.port(end);
            PortStatus {
                state: port.state(),
                mode: port.mode(),
                counters: &port.counters,
            }
        }))
    })
}
