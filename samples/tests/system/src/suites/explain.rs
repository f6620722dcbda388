// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `--explain` names the cause of each common mistake.

use super::faults;
use crate::harness::Harness;
use crate::support::contains_in_order;
use anyhow::{ensure, Result};
use ferro_cluster::Cluster;

/// The names are those of the `mistakes` example.
const MISTAKES: [(&str, &[&str]); 21] = [
    (
        "rkey",
        &[
            "REM_ACCESS_ERR",
            "no region has rkey 0x1234; the one that holds",
            "has key 0x",
        ],
    ),
    (
        "range",
        &[
            "is the region [0x",
            "with rights LOCAL_WRITE|REMOTE_WRITE",
            "ends 16 bytes past it",
        ],
    ),
    (
        "lkey",
        &[
            "LOC_PROT_ERR (vendor_err 0x10)",
            "no region has lkey 0x1234",
        ],
    ),
    (
        "region-access",
        &["REM_ACCESS_ERR", "needs IBV_ACCESS_REMOTE_READ"],
    ),
    (
        "qp-access",
        &["qp_access_flags is REMOTE_READ, and this needs IBV_ACCESS_REMOTE_WRITE"],
    ),
    (
        "lid",
        &["RETRY_EXC_ERR", "no port has dlid 99; node0 port 1 has 1"],
    ),
    (
        "qp-number",
        &["RETRY_EXC_ERR", "has no QP 0xbad", "programs there have 0x"],
    ),
    (
        "psn",
        &["RETRY_EXC_ERR", "sq_psn here was 0x20", "had rq_psn 0x10"],
    ),
    (
        "mtu",
        &[
            "REM_INV_REQ_ERR",
            "path_mtu is 2048 bytes",
            "a packet of 1024",
        ],
    ),
    (
        "peer-state",
        &[
            "RETRY_EXC_ERR",
            "is in INIT, and takes packets only from RTR on",
        ],
    ),
    (
        "no-receive",
        &[
            "RNR_RETRY_EXC_ERR",
            "had no receive posted, and rnr_retry is 1",
        ],
    ),
    (
        "short-receive",
        &["LOC_LEN_ERR", "room for 8 bytes, and the message needs 64"],
    ),
    ("mask", &["ibv_modify_qp", "missing PKEY_INDEX"]),
    ("rnr-timer", &["min_rnr_timer is 200, but must be 0 to 31"]),
    (
        "read-depth",
        &[
            "REM_INV_REQ_ERR",
            "max_dest_rd_atomic is 1",
            "max_rd_atomic 4",
        ],
    ),
    (
        "unmapped-page",
        &[
            "LOC_PROT_ERR",
            "a page fault to read 0x",
            "no readable memory there",
        ],
    ),
    (
        "read-only-page",
        &[
            "a page fault to write 0x",
            "the process may only read that page",
        ],
    ),
    (
        "early-send",
        &[
            "ibv_post_send",
            "is in RESET, and takes sends only from RTS on",
        ],
    ),
    (
        "local-write",
        &["ibv_reg_mr", "need IBV_ACCESS_LOCAL_WRITE too"],
    ),
    (
        "depth",
        &[
            "ibv_create_qp",
            "max_send_wr is 1048576",
            "the limits are 16384",
        ],
    ),
    ("full-queue", &["ibv_post_recv", "the queue is full"]),
];

/// Scripts for node0, and the explanation that each gets. `!` expects the program to fail.
const CONNECTIONS: [(&str, &str, &[&str]); 4] = [
    (
        "no-listener",
        "! rping -c -a node1-ib -p 7300",
        &["node0: the rdma_cm connection to 198.51.100.2:7300 fails: node1 has no listener"],
    ),
    (
        "no-datagram-listener",
        "! udaddy -s node1-ib",
        &["198.51.100.2:7174 fails: node1 has no listener"],
    ),
    (
        "management-peer",
        "! rping -c -a node1",
        &[
            "node0: rdma_resolve_addr fails: 192.0.2.2 is node1 on the management",
            "use node1-rdma",
        ],
    ),
    (
        "management-listener",
        "! rping -s -a node0",
        &[
            "node0: rdma_bind_addr fails: 192.0.2.1 is node0 on the management",
            "use node0-rdma",
        ],
    ),
];

/// What a script on node0 prints, and the log lines that it causes.
pub fn explained(cluster: &Cluster, script: &str) -> Result<String> {
    cluster.sync_log().1?;
    let printed = cluster.nodes[0].shell(&format!("exec 2>&1; {script}"))?;
    Ok(printed + &cluster.sync_log().0.join("\n"))
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    let mistakes = MISTAKES.map(|(name, phrases)| (name, format!("mistakes {name}"), phrases));
    let connections = CONNECTIONS.map(|(name, script, phrases)| (name, script.into(), phrases));
    for (name, script, phrases) in mistakes.into_iter().chain(connections) {
        harness.guest_case(name, &faults::config(), |cluster| {
            contains_in_order(&explained(cluster, &script)?, phrases)
        });
    }
    harness.guest_case("ordinary-disconnect", &faults::config(), |cluster| {
        let rping = "rping -a node0-ib -p 7301 -C 3";
        let script =
            format!("{rping} -s & ferro-await cm-listener 7301; ssh node1 {rping} -c; wait $!");
        let text = explained(cluster, &script)?;
        ensure!(!text.contains("WR_FLUSH_ERR"), "{text}");
        Ok(())
    });
    Ok(())
}
