// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Two guests and the switch, under stock OpenSM and the stock diagnostics.

mod administration;
mod counters;
mod links;
mod managers;
mod policy;
mod topology;

use crate::harness::Harness;
use crate::support::static_subnet;
use anyhow::Result;
use ferro_cluster::{Cluster, Config, SubnetManager};

type Case = (&'static str, fn(&Cluster) -> Result<()>);

/// Each starts its own managers. The first needs ports that have never had one.
const UNMANAGED: [Case; 7] = [
    ("cold-ports", managers::cold_ports),
    ("restart", managers::restart),
    ("handover", managers::handover),
    ("perfquery", counters::perfquery),
    ("partitions", policy::partitions),
    ("lmc", policy::lmc),
    ("m-key", policy::m_key),
];

/// On the subnet that `run` sets up, with two ports a node.
const MANAGED: [Case; 15] = [
    ("ready", links::ready),
    ("ibstat", topology::ibstat),
    ("inventory", topology::inventory),
    ("renamed", topology::renamed),
    ("ibnetdiscover", topology::ibnetdiscover),
    ("iblinkinfo", topology::iblinkinfo),
    ("ibtracert", topology::ibtracert),
    ("smpquery", topology::smpquery),
    ("ibping", topology::ibping),
    ("saquery", administration::saquery),
    ("osmtest", administration::osmtest),
    ("reports", administration::reports),
    ("link-down-at-adapter", links::down_at_adapter),
    ("link-down-at-switch", links::down_at_switch),
    ("driver-reload", links::driver_reload),
];

pub fn cases(harness: &mut Harness) -> Result<()> {
    for (group, subnet_manager, ports, cases) in [
        ("none", SubnetManager::None, 1, &UNMANAGED[..]),
        ("opensm", SubnetManager::OpenSm, 2, &MANAGED[..]),
    ] {
        let config = Config {
            nodes: 2,
            ports,
            subnet_manager,
            ..static_subnet(1)
        };
        for (name, case) in cases {
            harness.guest_case(&format!("{group}/{name}"), &config, case);
        }
    }
    Ok(())
}
