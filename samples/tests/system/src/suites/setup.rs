// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Getting started and cleaning up: unusual paths, plain users, a wrong rdma-core, and the cache.

mod lasting;

use crate::harness::{Harness, Outcome};
use crate::support::caller::Finished;
use crate::support::root::{self, SOURCE};
use crate::support::user::{shows_demo, User};
use crate::support::{ensure_eq, output_of};
use anyhow::{bail, ensure, Result};
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Command;

/// Fills `cache` as runs do. `precious` beside it must survive, despite links to it.
const FILL: &str = "mkdir -p precious cache/roots/a/usr cache/linux/7 cache/clones/b cache/cargo
    echo mine >precious/file; : >cache/.ferro-cache
    head -c 3000000 /dev/urandom >cache/roots/a/usr/big
    ln -s \"$PWD/precious\" cache/clones/b/link";

/// Gives the plain user a copy of the clone.
const COPY: &str = r#"mkdir -p 'tester/my ferro'
    tar -C "$FERRO_SOURCE" --exclude=.git --exclude=target -c . |
        tar -C 'tester/my ferro' --no-same-owner -x"#;

pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.case("clean", |_| clean());
    harness.case("clean-refusals", |_| clean_refusals());
    harness.case("clean-in-use", |_| clean_in_use());
    harness.case("deleted-kernel-source", |_| deleted_kernel_source());
    harness.case("unsupported-rdma-core", |_| unsupported_rdma_core());
    lasting::cases(harness);
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    let has_git = |user: &User| user.shell(r#"git -C "$FERRO_SOURCE" rev-parse HEAD"#);
    let has_namespaces = |user: &User| user.unprivileged("unshare --map-root-user --map-auto true");
    case_if(harness, "clone-with-space", has_git, clone_with_space)?;
    case_if(
        harness,
        "plain-user-clean",
        has_namespaces,
        plain_user_clean,
    )?;
    case_if(harness, "plain-user-demo", has_namespaces, plain_user_demo)
}

/// Declares a case that is skipped on a host where `probe` fails.
fn case_if(
    harness: &mut Harness,
    name: &str,
    probe: impl Fn(&User) -> Result<Finished>,
    test: fn() -> Result<()>,
) -> Result<()> {
    if !harness.wants(name) || harness.lists(name) {
        return Ok(());
    }
    match probe(&User::with_own_cache()?)? {
        probed if probed.status == 0 => harness.case(name, |_| test()),
        probed => harness.record(name, Outcome::Skipped(probed.stderr.trim().into())),
    }
    Ok(())
}

fn listing(user: &User) -> Result<String> {
    let listed = user.shell("find . -mindepth 1 -printf '%P\\n' | LC_ALL=C sort")?;
    Ok(listed.with_status(0)?.stdout())
}

fn clean() -> Result<()> {
    let user = User::with_own_cache()?;
    let prints = |texts: &[&str]| {
        let output = user.ferro(&["clean"])?.with_status(0)?.stdout();
        ensure!(texts.iter().all(|text| output.contains(text)), "{output}");
        Ok(())
    };
    prints(&["nothing to free"])?;
    ensure_eq(listing(&user)?, "".into())?;

    // `trash` is what an interrupted clean leaves.
    let more = "mkdir -p cache/trash/x/roots; : >cache/notes; ln -s ../precious cache/scratch";
    user.shell(&format!("{FILL}; {more}"))?.with_status(0)?;
    prints(&["M\troots", "M\ttotal", "left notes", "left scratch"])?;
    let left = "cache cache/.ferro-cache cache/notes cache/scratch precious precious/file ";
    ensure_eq(listing(&user)?, left.replace(' ', "\n"))?;
    prints(&["nothing to free"])
}

fn clean_refusals() -> Result<()> {
    let user = User::with_own_cache()?;
    let home = "mkdir -p home/linux home/cargo; : >home/linux/Makefile";
    user.shell(&format!("{FILL}; {home}"))?.with_status(0)?;
    let before = listing(&user)?;
    for (preparation, arguments, cause) in [
        ("FERRO_CACHE=$PWD/home", "clean", "is not Ferro's cache"),
        // Nor may a run turn it into Ferro's cache.
        ("FERRO_CACHE=$PWD/home", "build", "is not Ferro's cache"),
        ("mount --bind precious cache/linux/7", "clean", "unmount"),
        ("mount --bind precious cache/cargo", "clean", "unmount"),
        (":", "clean --dry-run", "no arguments"),
    ] {
        let script = format!(r#"{preparation}; "$FERRO_SOURCE/scripts/ferro" {arguments}"#);
        user.shell(&script)?
            .with_status(125)?
            .stderr_contains(cause)?;
        ensure_eq(&listing(&user)?, &before)?;
    }
    Ok(())
}

/// The run is held in its first step, by an mmdebstrap that waits for a pipe.
fn clean_in_use() -> Result<()> {
    let user = User::with_own_cache()?;
    let start = r#"mkdir bin; mkfifo started release
        printf '#!/bin/sh\necho >started; cat release; exit 1\n' >bin/mmdebstrap; chmod +x bin/*
        { cat started & } 2>&-
        PATH=$PWD/bin:$PATH "$FERRO_SOURCE/scripts/ferro" build || { kill $! || :; exit 1; }"#;
    let mut run = user.start(start, &[])?;
    let mut line = String::new();
    BufReader::new(run.stdout.as_mut().expect("stdout is piped")).read_line(&mut line)?;
    if line.is_empty() {
        bail!("the run did not start: {:?}", run.wait_with_output()?);
    }
    let refused = user.ferro(&["clean"]);
    let kept = user.file("cache/roots").exists();
    fs::write(user.file("release"), "")?;
    run.wait_with_output()?;
    refused?.with_status(125)?.stderr_contains("in use")?;
    ensure!(kept, "the run lost its directory");

    user.ferro(&["clean"])?.with_status(0)?;
    ensure!(!user.file("cache/roots").exists(), "roots/ is still there");
    Ok(())
}

/// A cache with a finished tree and no source. One file stands in for Linux.
fn deleted_kernel_source() -> Result<()> {
    let script = r#"tree=$(/ferro/src/scripts/setup/kernel stock)
        mount -t tmpfs cache /ferro/cache; install -D /dev/null "$FERRO_ROOT/usr/src/linux/Makefile"
        mkdir -p "$tree" "$FERRO_RUNTIME"; touch "$tree/.done" "$tree/Makefile"
        for deletion in source 'source/*'; do
            rm -rf "${tree%/*}"/$deletion
            /ferro/src/scripts/setup/kernel stock; ls "${tree%/*}/source/Makefile"
        done"#;
    output_of(Command::new("unshare").args([
        "--mount",
        "--propagation=unchanged",
        "sh",
        "-ec",
        script,
    ]))
    .map(drop)
}

fn unsupported_rdma_core() -> Result<()> {
    let user = User::with_own_cache()?;
    let real = root::env_path("RDMA_CORE_SOURCE")?;
    let newer = "set(PACKAGE_VERSION \"66.0\")\nset(IBVERBS_PABI_VERSION \"66\")\n";
    fs::write(user.file("CMakeLists.txt"), newer)?;
    let installed = "Name: libibverbs\nDescription:\nVersion: 1.15.66.0\n";
    fs::write(user.file("libibverbs.pc"), installed)?;
    for (source, cause) in [
        (
            user.file(""),
            "66.0, but the provider supports only rdma-core 50 to 65",
        ),
        (user.file(".."), "is not an rdma-core source tree"),
        (real, "but the installed libibverbs is from 66.0"),
    ] {
        let mut cargo = Command::new("cargo");
        cargo
            .current_dir(format!("{SOURCE}/samples"))
            .args(["check", "--locked", "--package", "ferro-provider"])
            .arg("--target-dir")
            .arg(root::env_path("FERRO_OUT")?.join("unsupported"))
            .env("RDMA_CORE_SOURCE", source)
            .env("PKG_CONFIG_PATH", user.file(""));
        match output_of(&mut cargo) {
            Err(refusal) if refusal.to_string().contains(cause) => {}
            other => bail!("cargo should have said {cause:?}: {other:?}"),
        }
    }
    Ok(())
}

fn clone_with_space() -> Result<()> {
    User::new()?.with_borrowed_cache()?.demo(
        r#"git clone --quiet "file://$FERRO_SOURCE" 'my clone'; cd 'my clone'
           scripts/ferro demo
           ! git status --porcelain --ignored | grep . >&2"#,
    )
}

/// An interrupted mmdebstrap leaves files that the user's own id cannot remove.
fn plain_user_clean() -> Result<()> {
    let user = User::with_own_cache()?;
    user.shell(COPY)?.with_status(0)?;
    let script = format!(
        "{FILL}; chmod 500 cache/clones/b
         unshare --map-root-user --map-auto chown -R 42:42 cache/roots/a
         FERRO_CACHE=$PWD/cache 'my ferro/scripts/ferro' clean >&2
         ls -A cache precious"
    );
    let left = user.unprivileged(&script)?.with_status(0)?.stdout();
    ensure_eq(left, "cache:\n.ferro-cache\n\nprecious:\nfile\n".into())
}

/// From nothing, since making the root is where a plain user differs most.
fn plain_user_demo() -> Result<()> {
    let user = User::with_own_cache()?;
    user.shell(COPY)?.with_status(0)?;
    shows_demo(user.unprivileged(
        r#"cd 'my ferro'; scripts/ferro demo
           mkdir ../work; cd ../work; ferro='../my ferro/scripts/ferro'
           "$ferro" native --package tgt -- sh -c 'command -v tgtd >made'
           "$ferro" up --package tgt --gdb stub; "$ferro" exec -- cp made copy; "$ferro" down
           [ -O made ]; [ -O copy ]; [ -s stub.gdb ]
           "$ferro" bundle --output bundle.tar.zst; "$ferro" clean
           [ "$(ls -A ~/.cache/ferro)" = .ferro-cache ]"#,
    )?)
}
