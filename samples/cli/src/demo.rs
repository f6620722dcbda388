// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro demo`: two guests exchange checked data, and an XRC mask is followed into the driver.

use anyhow::{ensure, Result};
use ferro_cluster::{build, runtime, Cluster, Config, SubnetManager};

const SIZES: [u64; 4] = [2, 4097, 1 << 20, 8 << 20];
const SHOW_PORT: &str = r#"cd /sys/class/infiniband/ferro0/ports/1
    echo "Linux $(uname -r), ferro0 port 1 $(cut -c4- state), $(cat link_layer), LID $(($(cat lid)))""#;

pub fn demo() -> Result<()> {
    let config = Config {
        nodes: 2,
        subnet_manager: SubnetManager::Static,
        ..Config::default()
    };
    build::for_config(&config)?;

    println!("1. Two guests boot Debian's kernel, and load the Rust driver for their HCAs\n");
    let started = std::time::Instant::now();
    let cluster = Cluster::start(&config)?;
    for node in &cluster.nodes {
        print!("   {}: {}", node.name, node.shell(SHOW_PORT)?);
    }
    println!("   ready after {:.0} s", started.elapsed().as_secs_f64());

    println!("\n2. They exchange data, and compare every byte");
    transfer(&cluster, "rc", "20000")?;
    transfer(&cluster, "xrc", "20001")?;

    println!("\n3. ib_core strips bits from an XRC modify_qp mask; the driver still gets them all");
    print!("\n{}", cluster.nodes[0].run(["ferro-trace-mask"])?);
    cluster.check()?;
    let ferro = runtime::env_path("FERRO_COMMAND")?;
    println!(
        "\nNext: {0} run -- ibv_devinfo, or {0} up --nodes 2",
        ferro.display()
    );
    Ok(())
}

fn transfer(cluster: &Cluster, transport: &str, port: &str) -> Result<()> {
    let sizes = SIZES.map(|size| size.to_string()).join(",");
    let line = format!("checked_transfer --transport {transport} --iterations 1 --sizes {sizes}");
    println!("\n   $ {line}");
    let argv = || line.split(' ').chain(["--port", port]);
    let ready = ["ferro-await", "listener", port];
    let run = || cluster.client_server(argv(), ready, argv().chain(["node0"]));
    let ((_, client), traffic) = cluster.count_traffic(run)?;
    client.stdout.lines().for_each(|line| println!("   {line}"));
    for (node, traffic) in cluster.nodes.iter().zip(traffic) {
        let (name, sent, received) = (&node.name, traffic.tx_bytes, traffic.rx_bytes);
        println!("   {name}'s HCA counted {sent} bytes sent and {received} received");
        // Each size crosses in both directions, with four kinds of request.
        let expected = 4 * SIZES.iter().sum::<u64>();
        ensure!(
            sent.min(received) >= expected,
            "that is less than {expected} bytes"
        );
    }
    Ok(())
}
