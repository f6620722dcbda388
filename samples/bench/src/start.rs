// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The parts `start` and `setup`: how long a user waits, from typing a command to its end.

use crate::args::Part;
use crate::each_round;
use crate::results::{Section, Target::AtMost, FERRO};
use anyhow::{ensure, Context, Result};
use ferro_cluster::{default_kernel_args, runtime};
use std::process::{Command, Stdio};
use std::{path::Path, time::Instant};
use tempfile::TempDir;

const PLAIN_BOOT: &str = "boot to a shell";
const FIRST_RUN: &str = "run, no saved guest";
/// Cases, their numbers of nodes, and their targets in seconds.
const RUNS: [(&str, &str, f64); 3] = [
    ("run, 1 node", "1", 5.0),
    ("run, 4 nodes", "4", 15.0),
    ("run, 16 nodes", "16", 90.0),
];
const EXEC: &str = "exec";
const EDIT: &str = "edit, native make, exec";
const BUNDLE: &str = "unpack a bundle, demo";
const CLONE: &str = "fresh clone, demo";
const NEXT_RUN: &str = "the next run";
const QEMU: &str = "plain QEMU";

/// A user's directory, whose clusters are apart from any other's.
struct Place(TempDir);

impl Place {
    /// In the cache, where there is room for a whole set-up.
    fn new() -> Result<Self> {
        let scratch = runtime::env_path("FERRO_CACHE")?.join("scratch");
        std::fs::create_dir_all(&scratch)?;
        Ok(Self(TempDir::new_in(scratch)?))
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    /// Runs a command that must succeed, and returns its seconds.
    fn time(&self, command: &mut Command) -> Result<f64> {
        command.current_dir(self.path()).stdin(Stdio::null());
        let started = Instant::now();
        let output = command
            .output()
            .with_context(|| format!("cannot run {command:?}"))?;
        let error = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{command:?}: {}\n{error}",
            output.status
        );
        Ok(started.elapsed().as_secs_f64())
    }

    /// The same for a script, in which `$0` is `scripts/ferro`.
    fn shell(&self, script: &str) -> Result<f64> {
        let ferro = runtime::env_path("FERRO_SCRIPTS")?.join("ferro");
        self.time(Command::new("sh").args(["-ec", script]).arg(ferro))
    }
}

pub fn start(rounds: usize) -> Result<Section> {
    let (place, mut section) = (Place::new()?, Section::new(Part::Start));
    // These save the two machines, if need be.
    place.shell(r#""$0" run -- true; "$0" run --nodes 2 -- true"#)?;
    for round in each_round(Part::Start, rounds) {
        section.record(PLAIN_BOOT, "s", QEMU, place.time(&mut plain_boot()?)?);
        let mut first = runtime::program("programs/ferro")?;
        first.env("FERRO_SAVED_GUESTS", place.path().join(round.to_string()));
        section.record(
            FIRST_RUN,
            "s",
            FERRO,
            place.time(first.args(["run", "true"]))?,
        );
        for (case, nodes, _) in RUNS {
            section.record(
                case,
                "s",
                FERRO,
                place.shell(&format!(r#""$0" run --nodes {nodes} -- true"#))?,
            );
        }
        let name = format!("--name bench-{}", std::process::id());
        place.shell(&format!(r#""$0" up {name}"#))?;
        let edit = format!(
            r#"echo '#include <infiniband/verbs.h>
               int main(void) {{ return !ibv_get_device_list(0)[0] || {round} == 0; }}' >edited.c
               "$0" native -- make LDLIBS=-libverbs edited; "$0" exec {name} -- ./edited"#
        );
        let times =
            [&format!(r#""$0" exec {name} -- true"#), &edit].map(|script| place.shell(script));
        place.shell(&format!(r#""$0" down {name}"#))?;
        for (case, seconds) in [EXEC, EDIT].into_iter().zip(times) {
            section.record(case, "s", FERRO, seconds?);
        }
    }
    let boot = (QEMU, section.median(PLAIN_BOOT, QEMU));
    section.compare(RUNS[0].0, Some(boot), None);
    for (case, target) in RUNS
        .map(|(case, _, target)| (case, target))
        .into_iter()
        .chain([(EXEC, 0.3), (EDIT, 2.0)])
    {
        section.compare(case, None, Some(AtMost(target)));
    }
    Ok(section)
}

/// The same kernel with no disk, network or HCA, until BusyBox's shell has run a command.
fn plain_boot() -> Result<Command> {
    let mut qemu = runtime::program("debian/usr/bin/qemu-system-x86_64")?;
    for (option, file) in [
        ("-L", "debian/usr/share/qemu"),
        ("-L", "debian/usr/share/seabios"),
        ("-kernel", "boot-stock/vmlinuz"),
        ("-initrd", "boot-stock/initramfs"),
    ] {
        qemu.arg(option).arg(runtime::file(file)?);
    }
    qemu.args("-nodefaults -display none -serial stdio -no-reboot -machine q35 -accel tcg -cpu max,la57=off -smp 2 -m 1G".split(' '));
    let shell = r#" rdinit=/bin/busybox -- sh -c "/bin/busybox reboot -f""#;
    qemu.arg("-append")
        .arg(default_kernel_args().join(" ") + shell);
    Ok(qemu)
}

/// Each round starts with an empty cache, and downloads everything.
pub fn setup(rounds: usize) -> Result<Section> {
    let mut section = Section::new(Part::Setup);
    for _ in each_round(Part::Setup, rounds) {
        let place = Place::new()?;
        place.shell(r#""$0" bundle --output bundle.tar.zst"#)?;
        let demo =
            r#"tar --zstd -xf bundle.tar.zst; FERRO_CACHE=$PWD/saved ferro-bundle/ferro demo"#;
        section.record(BUNDLE, "s", FERRO, place.shell(demo)?);
        place.shell("rm -r bundle.tar.zst ferro-bundle saved; sync")?;
        let times = ["demo", "run -- true"]
            .map(|command| place.shell(&format!(r#"FERRO_CACHE=$PWD/cache "$0" {command}"#)));
        place.shell(r#"FERRO_CACHE=$PWD/cache "$0" clean"#)?;
        for (case, seconds) in [CLONE, NEXT_RUN].into_iter().zip(times) {
            section.record(case, "s", FERRO, seconds?);
        }
    }
    section.compare(BUNDLE, None, Some(AtMost(30.0)));
    section.compare(CLONE, None, Some(AtMost(270.0)));
    Ok(section)
}
