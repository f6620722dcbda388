// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Partitions, LMC and M_Keys follow the manager's settings, and are enforced.

use crate::support::eventually;
use crate::support::opensm::OpenSm;
use crate::support::probe::{lid, nodes, port, refused, Printout};
use crate::support::traffic::Pair;
use anyhow::{bail, ensure, Context, Result};
use ferro_cluster::{Cluster, Node};

/// The P_Key table, as the kernel has it.
fn pkeys(node: &Node) -> Result<Vec<String>> {
    let table = node.shell("cd /sys/class/infiniband/ferro0/ports/1/pkeys; cat ? ??")?;
    Ok(table.lines().map(Into::into).collect())
}

/// Waits for a table with just these entries, and returns the index of each.
fn await_pkeys<const N: usize>(node: &Node, wanted: [&str; N]) -> Result<[usize; N]> {
    eventually(|| {
        let table = pkeys(node)?;
        let used = table.iter().filter(|pkey| *pkey != "0x0000").count();
        let index = |pkey| table.iter().position(|entry| entry == pkey);
        let indices: Vec<_> = wanted.into_iter().filter_map(index).collect();
        let indices = indices.try_into().ok().filter(|_| used == N);
        indices.with_context(|| format!("{}'s P_Keys are {table:?}", node.name))
    })
}

pub fn partitions(cluster: &Cluster) -> Result<()> {
    let [first, second] = nodes(cluster);
    let guid = |node| Printout::of(node, "ibstat ferro0 1")?.number("Port GUID:");
    let (server, client) = (guid(first)?, guid(second)?);
    first.shell(&format!(
        "echo 'Default=0x7fff: ALL=full;
               mixed=0x10: {server:#x}=full, {client:#x}=limited;
               limited=0x11: {server:#x}=limited, {client:#x}=limited;
               ours=0x12: {server:#x}=full;
               theirs=0x13: {client:#x}=full;' >partitions"
    ))?;
    let partitions = "partition_config_file /tmp/partitions";
    let manager = OpenSm::master(first, &[partitions])?;
    let indices = await_pkeys(first, ["0xffff", "0x8010", "0x0011", "0x8012"])?;
    let others = await_pkeys(second, ["0xffff", "0x0010", "0x0011", "0x8013"])?;
    ensure!(indices == others, "indices {indices:?} and {others:?}");
    let [_, mixed, limited, separate] = indices;

    let write = |index: usize| {
        let mut pair = Pair::perftest("ib_write_bw", "RC", 5, 4096);
        pair.command += &format!(" --pkey_index={index}");
        pair.run(cluster)
    };
    let is_enforced = |mut manager: OpenSm, query: &str, counter: &str, trap: &str| {
        let violations = || Printout::of(first, query)?.number(counter);
        write(mixed)?;
        for (index, members) in [
            (limited, "limited members"),
            (separate, "members of different partitions"),
        ] {
            let before = violations()?;
            let Err(error) = write(index) else {
                bail!("{members} exchanged data");
            };
            // Status 12 is an exhausted retry count.
            ensure!(error.to_string().contains("Failed status 12"), error);
            ensure!(violations()? > before, "{members} caused no violation");
        }
        manager.await_log(trap)
    };
    let switch = Printout::of(first, "smpquery -D portinfo 0,1 0")?.number("Lid:")?;
    let at_switch = format!("perfquery {switch} 1");
    is_enforced(manager, &at_switch, "PortXmitConstraintErrors:", "num:259")?;
    // Where the switch lets such packets through, the HCA drops them.
    let manager = OpenSm::master(first, &[partitions, "part_enforce off"])?;
    is_enforced(
        manager,
        "smpquery -D portinfo 0",
        "PkeyViolations:",
        "num:257",
    )?;

    let _manager = OpenSm::master(first, &[])?;
    cluster.on_each(|node| await_pkeys(node, ["0xffff"]))?;
    Ok(())
}

pub fn lmc(cluster: &Cluster) -> Result<()> {
    let [first, second] = nodes(cluster);
    let manager = OpenSm::master(first, &["lmc 2"])?;
    for node in [first, second] {
        port(node)?.shows(&["lid_mask_count 2\n"])?;
    }
    let base = lid(second)?;
    ensure!(base % 4 == 0, "node1's first LID is {base}");
    for lid in base..base + 4 {
        // One for QP 0, and one for QP 1.
        let answers = Printout::of(first, &format!("smpquery nodedesc {lid}; perfquery {lid}"))?;
        answers.shows(&["node1 ferro0", &format!("Port counters: Lid {lid} ")])?;
    }
    Pair::checked("rc", 1, &[4097]).run(cluster)?;

    drop(manager);
    let _manager = OpenSm::master(first, &[])?;
    port(second)?.shows(&["lid_mask_count 0\n", &format!("\nlid {base:#x}\n")])?;
    let unassigned = format!("smpquery -t 50 nodedesc {}", base + 3);
    refused(first, &unassigned, "node info query failed")
}

pub fn m_key(cluster: &Cluster) -> Result<()> {
    let [first, second] = nodes(cluster);
    let protected = ["m_key 0x1234", "m_key_protection_level 2"];
    let mut manager = OpenSm::master(first, &protected)?;
    let query = |options| format!("smpquery {options} -D portinfo 0,1,2");
    let info = Printout::of(first, &query("--show_keys --m_key 0x1234"))?;
    info.shows(&["Mkey: 0x0000000000001234\n", "ProtectBits: 2\n"])?;
    // The port's own driver needs no M_Key.
    port(second)?.shows(&["state 4: ACTIVE"])?;
    for options in ["-t 50", "-t 50 --m_key 0x4321"] {
        refused(first, &query(options), "port info query failed")?;
    }
    manager.await_log(&format!("num:256.* from LID:{} ", lid(second)?))?;
    Pair::checked("rc", 1, &[4097]).run(cluster)?;

    // At level 1 anyone may read all but the key, and only its holder may write.
    drop(manager);
    let manager = OpenSm::master(first, &["m_key 0x1234", "m_key_protection_level 1"])?;
    let before = Printout::of(first, &query("--show_keys"))?
        .shows(&["Mkey: 0x0000000000000000\n", "ProtectBits: 1\n"])?
        .number("MkeyViolations:")?;
    let disable = "ibportstate -D 0,1,2 1 disable";
    refused(first, disable, "smp set portinfo failed")?;
    let after = Printout::of(first, &query(""))?
        .shows(&["LinkState: Active\n"])?
        .number("MkeyViolations:")?;
    ensure!(
        after > before,
        "the violations went from {before} to {after}"
    );

    drop(manager);
    let _manager = OpenSm::master(first, &[])?;
    let info = Printout::of(first, &query("--show_keys"))?;
    info.shows(&["Mkey: 0x0000000000000000\n", "ProtectBits: 0\n"])?;
    Ok(())
}
