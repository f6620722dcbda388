// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A set-up that lasts: the dated archive, the checks of the host, and a cache that is shared and pruned.

use crate::harness::Harness;
use crate::support::root::script;
use crate::support::user::User;
use crate::support::{contains_in_order, ensure_eq, output_of};
use anyhow::{bail, Result};
use ferro_cluster::Kernel;

pub fn cases(harness: &mut Harness) {
    harness.case("archive/current", |_| {
        archive("7.3.9 11.2 1.85.1", "7.3.9+deb13-amd64 1:11.2 1.85.1\n")
    });
    for (name, today) in [
        ("kernel", "7.4.1 11.2 1.85.1"),
        ("qemu", "7.3.9 12.0 1.85.1"),
        ("rustc", "7.3.9 11.2 1.90.0"),
    ] {
        harness.case(&format!("archive/{name}-has-gone"), |_| {
            archive(today, "7.3.8+deb13-amd64 1:11.1 1.85.1\n")
        });
    }
    harness.case("archive/no-snapshot", |_| no_snapshot());
    harness.case("host-checks", |_| host_checks());
    harness.case("wrong-rustc", |_| wrong_rustc());
    harness.case("second-checkout", |harness| {
        harness
            .build(&Kernel::Stock)
            .and_then(|()| second_checkout())
    });
    harness.case("prune", |_| prune());
}

fn archive(today: &str, expected: &str) -> Result<()> {
    ensure_eq(
        output_of(script("setup/mock-archive").args([today, "7.3.8 11.1 1.85.1"]))?,
        expected.into(),
    )
}

fn no_snapshot() -> Result<()> {
    let Err(error) = output_of(script("setup/mock-archive").args(["7.4.1 11.2 1.85.1"; 2])) else {
        bail!("versions were found");
    };
    contains_in_order(
        &error.to_string(),
        &[
            "no complete Linux 7.3",
            "neither Debian's archive nor its snapshot",
        ],
    )
}

/// Each lack is made in a private mount namespace, and must be named before anything is downloaded.
fn host_checks() -> Result<()> {
    let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
    let denied =
        "printf '#!/bin/sh\necho denied >&2; exit 1' >../bin/unshare; chmod +x ../bin/unshare";
    let apparmor = r#"mount -t tmpfs settings /proc/sys/kernel; echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
        env EUID=1000 ferro build"#;
    for (script, cure) in [
        (
            format!("{denied}; {apparmor}"),
            "sysctl kernel.apparmor_restrict_unprivileged_userns=0",
        ),
        (
            format!("{denied}; env EUID=0 ferro build"),
            "(denied): start the container with --privileged",
        ),
        (
            format!("echo old >keys; mount --bind keys {keyring}; ferro build"),
            "has no key for Debian trixie",
        ),
        (
            "mkdir cache; mount -t tmpfs -o size=2G small cache; ferro build".into(),
            "needs 9 GiB",
        ),
    ] {
        User::with_own_cache()?.is_refused(&script, cure)?;
    }
    Ok(())
}

fn wrong_rustc() -> Result<()> {
    let text = r#"cd "$(mktemp -d)"; echo 'CONFIG_RUSTC_VERSION_TEXT="rustc 0.1"' >config
        mount --bind config /usr/share/ferro/.config
        mount -t tmpfs cache /ferro/cache/linux; mount -t tmpfs runtime "$FERRO_RUNTIME"
        source=/ferro/cache/linux/$(cat /usr/share/ferro/release)/source
        mkdir -p $source; touch $source/.done $source/Makefile
        ! /ferro/src/scripts/setup/kernel stock 2>&1"#;
    let mut unshare = std::process::Command::new("unshare");
    let said = output_of(unshare.args(["--mount", "--propagation=unchanged", "sh", "-ec", text]))?;
    contains_in_order(
        &said,
        &["was built by rustc 0.1, and the root has rustc 1.", "clean"],
    )
}

/// A copy of the checkout runs with no compiler, and with no namespaces.
fn second_checkout() -> Result<()> {
    let script = r#"mkdir 'second one'
        tar -C "$FERRO_SOURCE" --exclude=.git --exclude=target -c . | tar -C 'second one' -x
        printf '#!/bin/sh\nexit 1' >../bin/unshare; chmod +x ../bin/unshare
        'second one/scripts/ferro' status 2>&1 || [ $? = 1 ]
        'second one/scripts/ferro' run -- ibv_devices"#;
    contains_in_order(
        &User::new()?.works(script)?,
        &["\"default\" is not up", "ferro0"],
    )
}

fn prune() -> Result<()> {
    let script = r#"mkdir -p live gone replaced cache/{roots,builds,linux/7}; cd cache
        clone() {
            mkdir -p clones/$1/built; stat -c '%i %W %n' "${PWD%/*}/$2" >clones/$1/checkout
            for part in "${@:3}"; do mkdir -p $part; ln -s ../../../$part clones/$1/built/${part//\//-}; done
        }
        clone superseded live roots/old builds/old; touch -d yesterday clones/superseded/checkout
        clone live live roots/used builds/shared linux/7/used
        clone gone gone roots/recent builds/shared builds/alone builds/packages-recent builds/packages-old linux/7/old
        clone replaced replaced; mv ../replaced ../moved; mkdir ../replaced; rmdir ../gone
        mkdir builds/packages-forgotten; ln -s ../../../builds/packages-forgotten clones/live/built/packages-1
        mkdir roots/{old,used}.apt; touch builds/alone.lock
        touch -d '9 days ago' roots/{old,used}* linux/7/* builds/packages-{old,forgotten}
        "$FERRO_SOURCE/scripts/setup/prune"; echo clones/* roots/* builds/* linux/*/* trash*"#;
    let kept = "clones/live roots/recent roots/used roots/used.apt builds/packages-recent builds/shared linux/7/used trash*\n";
    ensure_eq(User::with_own_cache()?.works(script)?, kept.into())
}
