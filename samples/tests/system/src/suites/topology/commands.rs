// SPDX-License-Identifier: GPL-2.0 OR MIT

//! From `ferro fat-tree` to `ferro draw`, as a user types them.

use crate::harness::Harness;
use crate::support::session::shared_cases;
use crate::support::{contains_in_order, output_of, user::User};
use anyhow::Result;
use std::process::Command;

/// The topology is a pipe, and one name would trip careless quoting.
const UP: &str = r#"ferro fat-tree --adapters 4 --leaves 2 --spines 1 | sed 's/"leaf1"/"a, <b>: \\c"/' >net
    ferro up --nodes 2 --sm static --topology <(cat net) --adapter host0 --adapter HOST3 \
        --rate 10Gb/s --delay 5us --explain --capture all.pcap"#;

pub fn cases(harness: &mut Harness) {
    shared_cases(
        harness,
        UP,
        &[("commands/refusals", refusals), ("commands/loss", loss)],
    );
}

fn refusals(user: &User) -> Result<()> {
    let run = |options| format!("ferro run --no-build {options} -- true");
    for (script, cause) in [
        (
            run("--topology <(sed '6s/\\[1\\]/[9]/' net)"),
            "line 6: \"S-02fe220100000000\" has no port 9",
        ),
        (
            run("--topology <(sed '5s/3/255/' net)"),
            "the 254 ports that OpenSM can manage",
        ),
        (
            run("--memory 512M --topology <(ferro fat-tree --adapters 9000 --leaves 30 --pods 20 --cores 2)"),
            "OpenSM needs --memory",
        ),
        (run("--topology /dev/zero"), "longer than 64 MiB"),
        (run("--topology net --nodes 5"), "the topology has 4"),
        (run("--topology net --link roce"), "needs InfiniBand"),
        (
            run("--topology net --fault 'drop switch=leaf7'"),
            "no switch is called",
        ),
        (run("--nodes 2 --delay 300ms"), "use less, or --sm static"),
        (run("--rate 10"), "such as 10Gb/s"),
        (
            "ferro draw --output x.png".into(),
            "ends in .svg, .dot or .gv",
        ),
    ] {
        user.is_refused(&script, cause)?;
    }
    Ok(())
}

/// The explanation, the picture and the capture all show the same cable.
fn loss(user: &User) -> Result<()> {
    let script = r#"ferro fault drop switch='a, <b>: \c' port=3 opcode=send after=20
        ferro exec --node all --server 0 -- sh -c '[ $FERRO_NODE = 0 ] && exec ibv_rc_pingpong
            ssh node0 ferro-await listener 18515; ibv_rc_pingpong node0' 2>&1 || :
        ferro draw --format dot | grep errors
        ferro draw --output now.svg && ferro draw --topology net --output cold.svg
        grep -c '^<g ' now.svg cold.svg
        ferro down"#;
    let place =
        r#"lost at switch "a, <b>: \\c" port 3: fault 1 hit its cable to switch "spine0" port 2"#;
    let edge =
        r#""0x2fe220100000002" -- "0x2fe220100000001" [taillabel=2, headlabel=3, class="errors""#;
    contains_in_order(
        &user.works(script)?,
        &[place, edge, "now.svg:7", "cold.svg:7"],
    )?;
    let mut tshark = Command::new("tshark");
    tshark.arg("-r").arg(user.file("all.pcap"));
    let field = "erf.meta.section_none.comment";
    let comments = output_of(tshark.args(["-Y", field, "-Tfields", "-e", field]))?;
    contains_in_order(
        &comments,
        &[
            "from LID 1 for LID 2",
            "its cable to switch \"spine0\" port 2",
        ],
    )
}
