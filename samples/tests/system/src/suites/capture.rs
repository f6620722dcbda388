// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A run's capture, from OpenSM's first sweep to a SIGKILL under load, as tshark reads it.

use crate::harness::Harness;
use crate::support::caller::{all_end, descendants, Caller};
use crate::support::{contains_in_order, output_of};
use anyhow::{ensure, Result};
use ferro_cluster::Kernel;
use std::io::{BufRead, BufReader, Read};
use std::process::Command;

/// Connects through the CM, says so, and then keeps the link busy.
const JOB: &str = "[ $FERRO_NODE = 0 ] || exit 0
    rping -s -a 198.51.100.1 -p 7174 -C 3 & ferro-await cm-listener 7174
    ssh node1 rping -c -a 198.51.100.1 -p 7174 -C 3 -V || exit; wait
    load='ib_write_bw -F -d ferro0 -s 65536 -t 2 -n 1000000'
    $load >/dev/null & ferro-await listener 18515; $load node0 >/dev/null &
    cd /sys/class/infiniband/ferro0/ports/1/hw_counters
    until [ $(cat tx_bytes) -gt 1000000 ]; do sleep 0.05; done; echo busy; wait";

/// Display filters that must each find a packet.
const FILTERS: [&str; 7] = [
    "infiniband.lrh.vl == 15 && infiniband.mad.mgmtclass == 0x81 && infiniband.nodeinfo.nodeguid == 0x02fe220000000200",
    "infiniband.mad.mgmtclass == 0x81 && infiniband.mad.method == 2 && infiniband.portinfo.lid == 2",
    "infiniband.mad.mgmtclass == 3 && infiniband.mad.method == 0x81 && infiniband.pathrecord.dlid == 1 && infiniband.pathrecord.slid == 2",
    "infiniband.lrh.slid == 2 && infiniband.cm.req.serviceid.dport == 7174",
    "infiniband.lrh.slid == 1 && infiniband.cm.rep.localqpn",
    "infiniband.lrh.dlid >= 0xc000 && infiniband.grh && arp.opcode == 1 && arp.dst.proto_ipv4 == 198.51.100.0/30",
    "infiniband.bth.opcode == 6 && infiniband.reth.dmalen == 65536",
];

fn killed_under_load(caller: &Caller) -> Result<()> {
    // The delay bounds the file, however long the kill takes to come.
    let slow = "delay opcode=ack time=20ms";
    let files = ["--capture", "all.pcap", "--control", "control"];
    let mut run = caller.start(
        &[
            &files[..],
            &["--nodes", "2", "--fault", slow, "sh", "-c", JOB],
        ]
        .concat(),
    )?;
    let mut lines = BufReader::new(run.stdout.take().expect("stdout is piped")).lines();
    if !lines.any(|line| line.is_ok_and(|line| line.ends_with("busy"))) {
        let mut log = String::new();
        run.stderr
            .take()
            .expect("stderr is piped")
            .read_to_string(&mut log)?;
        anyhow::bail!("the job ended: {log}");
    }
    let report = caller.ferro("fault", &["--control", "control", "rnr", "--report"]);
    let processes = descendants(run.id())?;
    run.kill()?;
    run.wait()?;
    all_end(&processes)?;
    contains_in_order(
        &report?.with_status(0)?.stdout(),
        &[
            "(delay opcode=ack time=20ms) fired",
            "fault 2 (rnr) never fired",
        ],
    )?;

    // tshark fails on a file that ends within a record.
    let matching = |filter: &str| {
        let mut tshark = Command::new("tshark");
        tshark
            .arg("-r")
            .arg(caller.file("all.pcap"))
            .args(["-Y", filter]);
        output_of(&mut tshark)
    };
    let malformed = matching("_ws.malformed")?;
    ensure!(
        malformed.is_empty(),
        "tshark finds these malformed:\n{malformed}"
    );
    for filter in FILTERS {
        ensure!(!matching(filter)?.is_empty(), "no packet has {filter}");
    }
    Ok(())
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.case("killed-under-load", |harness| {
        harness.shut_down();
        harness.build(&Kernel::Stock)?;
        killed_under_load(&Caller::new()?)
    });
    Ok(())
}
