// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The link counters equal the traffic that was sent, to the word.

use crate::support::opensm::OpenSm;
use crate::support::probe::{lid, nodes, Printout};
use crate::support::traffic::Pair;
use anyhow::{ensure, Result};
use ferro_cluster::{Cluster, Node};

/// In bytes: LRH, BTH and ICRC, which every packet has.
const FRAME: u64 = 8 + 12 + 4;
const DETH: u64 = 8;
const RETH: u64 = 16;
const MAD_WORDS: u64 = (FRAME + DETH + 256) / 4;
/// Queries cross the links too: perfquery's own, and the kernel's to a new manager.
const MAX_MADS: u64 = 12;

#[derive(Clone, Copy, Debug)]
struct Count {
    packets: u64,
    words: u64,
}

/// What a port has sent and received.
fn read(node: &Node, command: &str) -> Result<[Count; 2]> {
    let printout = Printout::of(node, command)?;
    let count = |way| -> Result<Count> {
        Ok(Count {
            packets: printout.number(&format!("Port{way}Pkts:"))?,
            words: printout.number(&format!("Port{way}Data:"))?,
        })
    };
    Ok([count("Xmit")?, count("Rcv")?])
}

/// Fails unless `counted` is `sent` and a few whole management datagrams.
fn compare(what: &str, counted: Count, sent: Count) -> Result<()> {
    let mads = counted.packets.checked_sub(sent.packets);
    ensure!(
        mads.is_some_and(|mads| mads <= MAX_MADS && counted.words == sent.words + mads * MAD_WORDS),
        "{what} {counted:?}, but the traffic was {sent:?}"
    );
    Ok(())
}

pub fn perfquery(cluster: &Cluster) -> Result<()> {
    let [first, second] = nodes(cluster);
    let _manager = OpenSm::master(first, &[])?;
    let switch = Printout::of(first, "smpquery -D portinfo 0,1 0")?.number("Lid:")?;
    let down = Count {
        packets: 100,
        words: 100 * (FRAME + DETH + 1000) / 4,
    };
    // UC has no acknowledgements. Each write of 10,001 bytes is three packets, padded to a word.
    let up = Count {
        packets: down.packets + 50 * 3,
        words: down.words + 50 * (3 * FRAME + RETH + 10_004) / 4,
    };
    // Both ends of node1's link, in 32-bit and 64-bit counters, and node0's port from node1.
    let views = [
        (second, String::new(), [up, down]),
        (second, "-x".into(), [up, down]),
        (first, format!("{switch} 2"), [down, up]),
        (first, format!("-x {switch} 2"), [down, up]),
        (second, format!("-x {} 1", lid(first)?), [down, up]),
    ];

    // Earlier cases' packets to absent managers count as errors, so it exits non-zero here.
    second.shell("ibqueryerrors --clear-errors || true")?;
    for (node, arguments, _) in &views {
        node.shell(&format!("perfquery --Reset_only {arguments}"))?;
    }
    Pair::pingpong("ibv_ud_pingpong", 100, 1000).run(cluster)?;
    Pair::perftest("ib_write_bw", "UC", 50, 10_001).run(cluster)?;
    // Neither subnet management nor loopback counts.
    second.shell(
        "ibnetdiscover; ibv_ud_pingpong -n 30 & ferro-await listener 18515
         ibv_ud_pingpong -n 30 localhost; wait $!",
    )?;
    for (node, arguments, [sent, received]) in &views {
        let command = format!("perfquery {arguments}");
        let counted = read(node, &command)?;
        let title = format!("`{command}` on {} says the port", node.name);
        compare(&format!("{title} sent"), counted[0], *sent)?;
        compare(&format!("{title} received"), counted[1], *received)?;
    }
    Printout::of(second, "ibqueryerrors")?.shows(&["3 nodes checked, 0 bad nodes found"])?;
    Ok(())
}
