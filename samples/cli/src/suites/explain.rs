// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Each common mistake gets a line that leads to its fix.

use super::{faults, service::says};
use crate::commands::test::Harness;
use anyhow::Result;

/// The names are those of the `mistakes` example.
const MISTAKES: [(&str, &[&str]); 17] = [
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

pub fn cases(harness: &mut Harness) -> Result<()> {
    for (name, phrases) in MISTAKES {
        harness.guest_case(name, &faults::shape(), |cluster| {
            let emulator = cluster.emulator()?;
            emulator.notes().1?;
            let refusals = cluster.nodes[0].shell(&format!("mistakes {name} 2>&1"))?;
            says(&(refusals + &emulator.notes().0.join("\n")), phrases)
        });
    }
    Ok(())
}
