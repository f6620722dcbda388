// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro demo`: two guests exchange checked data, and an XRC mask is followed into the driver.

use crate::build;
use crate::cluster::Cluster;
use crate::masks;
use crate::options::Options;
use crate::traffic::Pair;
use anyhow::Result;
use std::time::Instant;

const SIZES: [u64; 4] = [2, 4097, 1 << 20, 8 << 20];

pub fn demo() -> Result<()> {
    let options = Options {
        nodes: 2,
        ..Options::default()
    };
    build::for_demo()?;

    println!("1. Two guests boot Debian's kernel, and load the Rust driver for their HCAs\n");
    let started = Instant::now();
    let cluster = Cluster::start(&options, Vec::new())?;
    for node in &cluster.nodes {
        let port = node.shell(
            r#"cd /sys/class/infiniband/ferro0/ports/1
            echo "Linux $(uname -r), ferro0 port 1 $(cut -c4- state), $(cat link_layer), LID $(($(cat lid)))""#,
        )?;
        print!("   {}: {port}", node.name);
    }
    println!("   ready after {:.0} s", started.elapsed().as_secs_f64());

    println!("\n2. They exchange data, and compare every byte");
    for transport in ["rc", "xrc"] {
        let pair = Pair::checked(transport, 1, &SIZES);
        println!("\n   $ {}", pair.command);
        let exchange = pair.run(&cluster)?;
        exchange
            .client
            .stdout
            .lines()
            .for_each(|line| println!("   {line}"));
        for (node, moved) in cluster.nodes.iter().zip(exchange.counted) {
            println!(
                "   {}'s HCA counted {} bytes sent and {} received",
                node.name, moved.tx_bytes, moved.rx_bytes
            );
        }
    }

    println!("\n3. ib_core strips bits from an XRC modify_qp mask; the driver still gets them all");
    println!("\n   $ {}", masks::COMMAND.join(" "));
    for trace in masks::trace(&cluster.nodes[0])? {
        println!("\n   {}", trace.call);
        println!("     the program sent      {:#08x}", trace.sent);
        println!(
            "     ib_core passed on     {:#08x}  without {}",
            trace.core,
            trace.stripped().join(", ")
        );
        println!("     the driver validated  {:#08x}", trace.validated);
        trace.check()?;
    }
    cluster.check()?;
    let ferro = crate::paths::from_bootstrap("FERRO_COMMAND")?;
    let ferro = ferro.display();
    println!("\nNext: {ferro} run -- ibv_devinfo, or {ferro} shell --nodes 2");
    Ok(())
}
