// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The patch series applies to the guests' kernel. The long form builds that kernel, and boots it.

use super::{kunit, mask, sample};
use crate::harness::{Harness, Outcome};
use crate::support::root::{env_path, script, SOURCE};
use crate::support::{contains_in_order, output_of, static_subnet};
use anyhow::{ensure, Context, Result};
use ferro_cluster::{Cluster, Config, Kernel, Node};
use std::process::Command;

pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.case("applies", |_| {
        output_of(script("series/try").arg("configure")).map(drop)
    });
    harness.case("refusals", |_| refusals());
    Ok(())
}

fn refusals() -> Result<()> {
    output_of(script("setup/build").args(["bin", "ferro-series"]))?;
    let program = env_path("FERRO_RUNTIME")?.join("ferro-series");
    let directory = output_of(Command::new("mktemp").arg("--directory"))?;
    let used = std::path::Path::new(directory.trim_end());
    let new = used.join("new");
    std::fs::write(used.join("kept"), "")?;
    let (author, linux) = ("A <a@example.org>", "/usr/src/linux");
    for (author, kernel, output, cause) in [
        ("a@example.org", linux, &*new, "NAME <ADDRESS>"),
        ("A\nCc: B <b@example.org>", linux, &new, "on one line"),
        (author, "/usr", &new, "is not the source of Linux"),
        (author, linux, used, "is not empty"),
    ] {
        let mut series = Command::new(&program);
        series
            .env("FERRO_SOURCE", SOURCE)
            .args(["--author", author, "--kernel", kernel, "--output"]);
        let refusal = output_of(series.arg(output)).err().context(cause)?;
        let message = refusal.to_string();
        contains_in_order(&message, &["ferro: ", cause])?;
        ensure!(used.read_dir()?.count() == 1, "a refusal wrote something");
    }
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    harness.case("checkpatch", |_| {
        output_of(script("series/try").arg("checkpatch")).map(drop)
    });
    // Both forms are built in one tree, so each gets a harness that has built nothing for it.
    for form in ["module", "built-in"] {
        harness.case(form, |_| {
            let tree = output_of(script("series/try").arg(form))?;
            let config = Config {
                kernel: Kernel::new(tree.trim_end())?,
                // Some suites need the adapter, which appears only once the guest has booted.
                kernel_args: vec!["kunit.enable=1".into(), "kunit.autorun=0".into()],
                no_driver: true,
                ..static_subnet(1)
            };
            let mut own = Harness::default();
            own.on_cluster(&config, |cluster| works(cluster, form == "module"))
        });
    }
    Ok(())
}

fn works(cluster: &Cluster, is_modular: bool) -> Result<()> {
    let node = &cluster.nodes[0];
    if is_modular {
        node.shell("modprobe --ignore-install ferro")?;
    }
    node.run(["ferro-await", "--timeout=0", "port"])?;
    kunit_passes(node)?;
    for (name, case) in mask::CASES {
        case(node).context(name)?;
    }
    if is_modular {
        node.shell("modprobe rust_rdma; ls /sys/module/ib_rust/holders/ferro /sys/module/ib_rust/holders/rust_rdma")?;
    }
    sample::serves_programs(node)?;
    if is_modular {
        node.shell("rmmod rust_rdma ferro ib_rust")?;
    }
    Ok(())
}

fn kunit_passes(node: &Node) -> Result<()> {
    node.shell(&format!(
        "for suite in {}/*; do echo >$suite/run; done",
        kunit::RESULTS
    ))?;
    let results = kunit::results(node)?;
    for part in ["ferro_", "rdma_"] {
        ensure!(
            results.iter().any(|(name, _)| name.starts_with(part)),
            "no suite is named {part}*"
        );
    }
    let others = Vec::from_iter(
        results
            .iter()
            .filter(|(_, outcome)| *outcome != Outcome::Passed),
    );
    ensure!(others.is_empty(), "{others:#?}");
    Ok(())
}
