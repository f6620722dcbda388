// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What OpenSM needs in order to manage a topology.

use crate::{node::BOOT_TIMEOUT, Config};
use anyhow::{bail, ensure, Result};
use ferro_topology::{Node, Topology};
use std::time::Duration;

/// OpenSM counts a node's ports in a byte, and with one more it loops forever.
const MAX_PORTS: u8 = 254;
/// Linux gives it a second to answer a query.
const MAX_QUERY_ROUND_TRIP: Duration = Duration::from_millis(800);
/// Its memory, as measured on fat trees, and that of the rest of its guest.
const BYTES_PER_PORT: u64 = 5 << 10;
const BYTES_PER_ROUTE: u64 = 20;
const GUEST_MIB: u64 = 400;
/// Ten times what it takes under emulation.
const MICROS_PER_ROUTE: u64 = 100;

/// The entries of all forwarding tables.
fn routes(topology: &Topology) -> u64 {
    let switches = topology.nodes.iter().filter(|node| node.is_switch());
    let lids = (topology.nodes.iter()).map(|node| match node.is_switch() {
        true => 1,
        false => node.cabled_ports().count(),
    });
    (switches.count() * lids.sum::<usize>()) as u64
}

/// The least memory for its guest.
pub(crate) fn memory_mib(topology: &Topology) -> u64 {
    let ports = topology.nodes.iter().map(|it| u64::from(it.port_count()));
    let bytes = ports.sum::<u64>() * BYTES_PER_PORT + routes(topology) * BYTES_PER_ROUTE;
    GUEST_MIB + (bytes >> 20)
}

/// For bringing the subnet up.
pub(crate) fn timeout(topology: &Topology) -> Duration {
    BOOT_TIMEOUT + Duration::from_micros(routes(topology) * MICROS_PER_ROUTE)
}

/// Refuses a subnet that would never come up.
pub(crate) fn check(config: &Config, topology: &Topology) -> Result<()> {
    let mut nodes = topology.nodes.iter();
    if let Some(Node { label, .. }) = nodes.find(|node| node.port_count() > MAX_PORTS) {
        bail!(
            "{label} has more than the {MAX_PORTS} ports that OpenSM can manage; give it fewer, \
             or use --sm static"
        );
    }
    let needed = memory_mib(topology);
    ensure!(
        config.memory_mib.is_none_or(|given| given >= needed),
        "OpenSM needs --memory {needed}M for this topology; give that, or use --sm static"
    );
    let distances = topology.distances([0]).into_iter();
    let links = 2 * distances.take(config.nodes).flatten().max().unwrap_or(0);
    let round_trip = Duration::from_nanos(config.fabric.delay.unwrap_or(0) * links as u64);
    ensure!(
        round_trip <= MAX_QUERY_ROUND_TRIP,
        "with this --delay a query of OpenSM takes {round_trip:?} over {links} links, and IPoIB \
         needs it within {MAX_QUERY_ROUND_TRIP:?}; use less, or --sm static"
    );
    Ok(())
}
