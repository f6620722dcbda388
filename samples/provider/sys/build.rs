// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Generates bindings for libibverbs' provider interface. That interface is private and its headers
//! are not installed, so they come from the source of the installed rdma-core.

use std::{
    env, fs,
    ops::RangeInclusive,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

/// The releases of rdma-core whose interface `lib.rs` knows.
const RELEASES: RangeInclusive<u32> = 50..=65;
/// Those in which a function that providers call gained an argument. Each is a `cfg`.
const CHANGES: [u32; 4] = [54, 57, 59, 64];

fn main() -> ExitCode {
    println!("cargo::rerun-if-env-changed=RDMA_CORE_SOURCE");
    println!("cargo::rustc-link-lib=ibverbs");
    match generate() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            println!("cargo::error={message}");
            ExitCode::FAILURE
        }
    }
}

fn generate() -> Result<(), String> {
    let source = env::var_os("RDMA_CORE_SOURCE")
        .ok_or("set RDMA_CORE_SOURCE to the unpacked source of the installed rdma-core")?;
    let source = fs::canonicalize(&source)
        .map_err(|error| format!("RDMA_CORE_SOURCE={source:?}: {error}"))?;
    let private_abi = check_version(&source)?;

    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let include = out.join("include");
    lay_out_headers(&source, &include, &private_abi)
        .map_err(|error| format!("cannot fill {}: {error}", include.display()))?;
    run(Command::new("python3")
        .arg(source.join("buildlib/make_abi_structs.py"))
        .arg(source.join("kernel-headers/rdma/ib_user_verbs.h"))
        .arg(include.join("kernel-abi/ib_user_verbs.h")))?;
    run(Command::new("bindgen")
        .arg(include.join("infiniband/driver.h"))
        .arg("--output")
        .arg(out.join("driver.rs"))
        .args([
            "--allowlist-item=(ibv|IBV|_?verbs|VERBS|rdma_driver)_.*",
            "--allowlist-item=ib_uverbs_(attr|ioctl_hdr)|UVERBS_(OBJECT_DM|ATTR_UHW_IN|ATTR_F_MANDATORY)|uverbs_default_objects",
            "--no-prepend-enum-name",
            "--no-doc-comments",
            "--with-derive-default",
            "--wrap-unsafe-ops",
            "--",
            "-include",
            "rdma/ib_user_ioctl_cmds.h",
            "-I",
        ])
        .arg(&include)
        .arg("-I")
        .arg(include.join("published")))
}

/// Tells the compiler which release this is, and returns the number of its private ABI.
fn check_version(source: &Path) -> Result<String, String> {
    let path = source.join("CMakeLists.txt");
    println!("cargo::rerun-if-changed={}", path.display());
    let text = fs::read_to_string(&path).unwrap_or_default();
    let setting = |name: &str| {
        let start = format!("set({name} \"");
        text.lines()
            .find_map(|line| line.strip_prefix(&start)?.split('"').next())
            .ok_or_else(|| format!("{} is not an rdma-core source tree", source.display()))
    };
    let (version, abi) = (
        setting("PACKAGE_VERSION")?,
        setting("IBVERBS_PABI_VERSION")?,
    );
    let release = version
        .split('.')
        .next()
        .and_then(|major| major.parse().ok());
    let Some(release) = release.filter(|release| RELEASES.contains(release)) else {
        return Err(format!(
            "{} is rdma-core {version}, but the provider supports only rdma-core {} to {}",
            source.display(),
            RELEASES.start(),
            RELEASES.end()
        ));
    };
    for change in CHANGES {
        println!("cargo::rustc-check-cfg=cfg(since_{change})");
        if release >= change {
            println!("cargo::rustc-cfg=since_{change}");
        }
    }
    println!("cargo::rustc-env=PRIVATE_ABI={abi}");
    check_installed(version).map(|()| abi.to_owned())
}

/// Bindings from one release would corrupt the structures of another.
fn check_installed(source_version: &str) -> Result<(), String> {
    let query = Command::new("pkg-config")
        .args(["--modversion", "libibverbs"])
        .output()
        .map_err(|error| format!("cannot run pkg-config: {error}"))?;
    if !query.status.success() {
        return Err("pkg-config finds no libibverbs: install its development files".into());
    }
    // The library's own two numbers come before those of rdma-core.
    let installed = String::from_utf8_lossy(&query.stdout);
    match installed.trim().splitn(3, '.').last().unwrap_or_default() {
        version if version == source_version => Ok(()),
        version => Err(format!(
            "RDMA_CORE_SOURCE is rdma-core {source_version}, but the installed libibverbs is from \
             {version}; the provider needs the source of exactly that"
        )),
    }
}

/// Makes the part of rdma-core's build-time include tree that `driver.h` needs.
fn lay_out_headers(source: &Path, include: &Path, private_abi: &str) -> std::io::Result<()> {
    if include.exists() {
        fs::remove_dir_all(include)?;
    }
    fs::create_dir_all(include.join("kernel-abi"))?;
    fs::create_dir_all(include.join("published"))?;
    for (name, directory) in [
        ("infiniband", "libibverbs"),
        // One kernel header is included by this name too, and the system's copy may be older.
        ("published/infiniband", "kernel-headers/rdma"),
        ("rdma", "kernel-headers/rdma"),
        ("ccan", "ccan"),
        ("util", "util"),
    ] {
        symlink(source.join(directory), include.join(name))?;
    }
    let config = format!(
        "#define HAVE_STATEMENT_EXPR 1\n#define HAVE_TYPEOF 1\n\
         #define HAVE_BUILTIN_TYPES_COMPATIBLE_P 1\n#define IBVERBS_PABI_VERSION {private_abi}\n"
    );
    fs::write(include.join("config.h"), config)
}

fn run(command: &mut Command) -> Result<(), String> {
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("{:?} failed: {status}", command.get_program())),
        Err(error) => Err(format!("cannot run {:?}: {error}", command.get_program())),
    }
}
