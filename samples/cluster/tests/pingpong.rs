// SPDX-License-Identifier: GPL-2.0 OR MIT

//! An integration test that starts its own cluster. Copy it to begin yours.
//!
//! To run it, from `samples/`:
//!
//! ```text
//! CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="$PWD/../scripts/ferro enter" \
//!     cargo test --package ferro-cluster --test pingpong
//! ```

use anyhow::Result;
use ferro_cluster::{build, Cluster, Config, SubnetManager};

#[test]
fn rc_pingpong_survives_a_lost_packet() -> Result<()> {
    // With one node, both ends share a guest, which boots soonest.
    let config = Config {
        nodes: 1,
        subnet_manager: SubnetManager::Static,
        ..Config::default()
    };
    build::for_config(&config)?;
    let cluster = Cluster::start(&config)?;
    cluster.inject("drop opcode=send nth=10")?;

    let (_server, client) = cluster.client_server(
        ["ibv_rc_pingpong", "-c", "-n", "100"],
        ["ferro-await", "listener", "18515"],
        ["ibv_rc_pingpong", "-c", "-n", "100", "node0"],
    )?;
    assert!(client.stdout.contains("100 iters"), "{}", client.stdout);

    let counter = "/sys/class/infiniband/ferro0/ports/1/hw_counters/retransmissions";
    assert_ne!(cluster.nodes[0].run(["cat", counter])?, "0\n");

    // Fails if a guest's kernel has logged a warning or an oops.
    cluster.check()
}
