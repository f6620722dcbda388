// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How guests start: from a saved guest, with or without KVM, on the user's kernel, and under gdb.

use crate::harness::Harness;
use crate::support::root::script;
use crate::support::session::Session;
use crate::support::user::User;
use crate::support::{contains_in_order, ensure_eq, output_of};
use anyhow::{ensure, Result};
use ferro_cluster::runtime;
use ferro_cluster::Kernel;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub fn cases(harness: &mut Harness) -> Result<()> {
    for (name, kernel, case) in [
        ("saved-guest", Kernel::Stock, saved_guest as fn() -> _),
        ("accelerator", Kernel::Stock, accelerator),
        ("gdb", Kernel::Stock, gdb),
        ("own-kernel-refusals", Kernel::Stock, own_kernel_refusals),
        ("own-kernel", Kernel::Debug, own_kernel),
    ] {
        harness.case(name, |harness| harness.build(&kernel).and_then(|()| case()));
    }
    Ok(())
}

/// Runs the command with saved guests of its own, and says whether it had to boot one.
fn boots(saved: &Path, options: &[&str]) -> Result<bool> {
    let mut ferro = runtime::program("programs/ferro")?;
    ferro
        .env("FERRO_SAVED_GUESTS", saved)
        .current_dir(saved.parent().unwrap_or(saved));
    ferro.args([
        "run",
        "--no-build",
        "--accel=tcg",
        "--verbose",
        "--kernel-arg=loglevel=7",
    ]);
    let output = ferro.args(options).args(["ferro-await", "port"]).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{log}");
    Ok(log.contains("Linux version"))
}

fn saved_guest() -> Result<()> {
    let user = User::new()?;
    let saved = user.file("saved");
    let file = |kind: &str| -> Result<PathBuf> {
        let mut files = fs::read_dir(&saved)?.flatten().map(|entry| entry.path());
        let found = files.find(|path| path.extension().is_some_and(|found| found == kind));
        found.ok_or(anyhow::anyhow!("no {kind} file"))
    };
    ensure!(boots(&saved, &[])?, "the first run did not boot");
    ensure!(
        !boots(&saved, &["--sm=static", "--ports=2"])?,
        "the same machine booted again"
    );

    // QEMU itself would not notice this change to the guest's memory.
    (File::options().write(true).open(file("state")?)?).write_all_at(b"damage", 30 << 20)?;
    ensure!(boots(&saved, &[])?, "a damaged save was used");
    ensure!(!boots(&saved, &[])?, "it was not made again");

    let record = fs::read_to_string(file("record")?)?;
    fs::write(file("record")?, record.replace("vmlinuz ", "vmlinuz 1"))?;
    ensure!(boots(&saved, &[])?, "the save of another kernel was used");
    Ok(())
}

/// Nothing can be known of this host's KVM, but `/dev/null` in its place opens and runs no guest.
fn accelerator() -> Result<()> {
    let user = User::new()?;
    let broken = r#"mkdir -p dev saved; touch dev/{kvm,null}; mount --bind /dev/null dev/kvm; mount --bind /dev/null dev/null
        mount --rbind dev /dev; cp -al "$FERRO_CACHE"/saved-guests/*.{state,record} saved || :
        mount --bind saved "$FERRO_CACHE/saved-guests""#;
    let auto = user.tries(&format!(
        "{broken}; ferro up --no-build >/dev/null; ferro status; ferro down; cat saved/accelerator"
    ))?;
    ensure_eq(auto.stderr.as_str(), "")?;
    contains_in_order(&auto.with_status(0)?.stdout(), &["accelerator: tcg", "Tcg"])?;
    user.is_refused(
        &format!("{broken}; ferro run --no-build --accel kvm -- true"),
        "KVM does not run a guest",
    )
}

fn gdb() -> Result<()> {
    let Session(user) = &Session::start("ferro up --nodes 2 --gdb 'stub, 0'")?;
    // The guest's own loop reaches the breakpoint, whenever gdb sets it.
    let script = "ferro exec -- sh -c 'while ibv_devinfo >/dev/null; do :; done &'
        ferro native -- gdb -q -batch -x 'stub, 0.gdb' -ex 'tbreak schedule' -ex continue \
            -ex 'tbreak ib_query_port' -ex continue -ex 'rbreak ^ferro::.*::query_port$' -ex continue \
            -ex backtrace -ex 'list ferro/device.rs:1' -ex detach
        ferro run --gdb 'stub, 0' -- true 2>&1 | grep 'is in use'; ferro exec --timeout 60 -- echo still running
        mkfifo stopped resume
        ferro native -- gdb -q -batch -x 'stub, 0.gdb' -ex 'shell echo >stopped; cat resume' -ex detach &
        cat stopped; ferro exec --node 1 -- hostname; echo >resume; wait $!";
    contains_in_order(
        &user.works(script)?,
        &[
            "in schedule ()",
            "in ib_query_port ()",
            "Breakpoint 3, ",
            "query_port (",
            "ferro/device.rs:",
            "SPDX-License-Identifier",
            "still running",
            "node1",
        ],
    )
}

/// The debug kernel's tree stands in for the user's.
fn own_kernel() -> Result<()> {
    let tree = output_of(script("setup/kernel").arg("debug"))?;
    let tree = tree.trim_end().trim_start_matches("/ferro/cache/");
    let script = format!(
        r#"ferro run --kernel "$FERRO_CACHE/{tree}" --sm static -- sh -ec '
            ls /proc/lockdep_stats; cd /sys/class/infiniband/ferro0/ports/1/hw_counters
            ibv_rc_pingpong -n 10 >/dev/null & ferro-await listener 18515; ibv_rc_pingpong -n 10 localhost >/dev/null
            wait $!; echo 0 >lifespan; cat tx_bytes'"#
    );
    ensure_eq(
        User::new()?.works(&script)?,
        "/proc/lockdep_stats\n81920\n".into(),
    )
}

fn own_kernel_refusals() -> Result<()> {
    let user = User::new()?;
    let tree = "mkdir -p ../linux/arch/x86/boot; cd ../linux; touch arch/x86/boot/bzImage Module.symvers modules.order";
    let run = "ferro run --kernel . -- true";
    let options = r#"sed '/^#/d' "$FERRO_SOURCE/scripts/setup/debug.config" >.config"#;
    for (script, cause) in [
        ("ferro run --kernel absent -- true".into(), "a kernel's build directory"),
        (run.into(), "has no .config"),
        (format!("{tree}; {options}; sed -i /VIRTIO_FS/d .config; {run}"), "lacks CONFIG_VIRTIO_FS;"),
        (
            format!("{tree}; {options}; echo 'CONFIG_RUSTC_VERSION_TEXT=\"rustc 0.1\"' >>.config; {run}"),
            "was built by rustc 0.1: put that rustc first in PATH",
        ),
    ] {
        user.is_refused(&script, cause)?;
    }
    Ok(())
}
