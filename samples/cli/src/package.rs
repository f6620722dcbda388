// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro package`: chooses the module and the output directory. The recipes are in `scripts/package`.

use crate::args::PackageArgs;
use anyhow::{ensure, Context, Result};
use ferro_cluster::build::{self, Part};
use ferro_cluster::runtime::{self, script};
use ferro_cluster::Kernel;
use rustix::fs::{access, Access};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub fn package(args: &PackageArgs) -> Result<()> {
    let stock = runtime::stock_release()?;
    let release = match (&args.module, &args.kernel) {
        (Some(file), named) => {
            let release = release_of(file)?;
            ensure!(
                named.as_ref().is_none_or(|named| *named == release),
                "--module {file:?} is for Linux {release}, not the one that --kernel names"
            );
            release
        }
        (None, Some(release)) if release != "stock" => {
            check_flavour(release, &stock)?;
            release.clone()
        }
        (None, _) => stock.clone(),
    };
    let output = output_directory(args.output.as_deref())?;

    let is_stock = args.module.is_none() && release == stock;
    if is_stock && !args.no_build {
        build::parts(&[Part::Kernel(&Kernel::Stock)])?;
    }
    let module = match &args.module {
        Some(file) => in_root(file)?,
        None if is_stock => in_root(&runtime::file("module-stock/ferro.ko")?)?,
        None => stdout_of(script("package/module")?.arg(&release))?.into(),
    };
    let staging = tempfile::tempdir_in(runtime::env_path("FERRO_OUT")?)?;
    let mut recipe = script("package/build")?;
    stdout_of(
        recipe
            .arg(module)
            .arg(&release)
            .arg(in_root(staging.path())?),
    )?;
    install(staging.path(), &output)
}

/// Where the recipes, which run in the Debian root, find a file of the host.
fn in_root(file: &Path) -> Result<PathBuf> {
    Ok(Path::new("/host").join(file.canonicalize()?.strip_prefix("/")?))
}

fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "no package was made");
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}

/// Whether the text can be part of a package's name, a path and a maintainer script.
fn is_release(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || ".+-_".contains(c);
    text.starts_with(|c: char| c.is_ascii_digit()) && text.chars().all(is_allowed)
}

/// The root has the source of one version, which Debian builds in several flavours.
fn check_flavour(release: &str, stock: &str) -> Result<()> {
    let version = stock.trim_end_matches("amd64");
    ensure!(
        is_release(release) && release.starts_with(version) && release.ends_with("-amd64"),
        "cannot build for kernel {release:?}: the cache has the source of Debian's {stock} and its \
         flavours, such as {version}cloud-amd64. For any other, build the module in that kernel's \
         tree and give it to --module; see Documentation/installing.rst"
    );
    Ok(())
}

/// The release that the user's module was built for.
fn release_of(file: &Path) -> Result<String> {
    ensure!(file.is_file(), "--module {file:?}: there is no such file");
    let image = fs::read(file).with_context(|| format!("cannot read --module {file:?}"))?;
    let field = |name| -> Result<String> {
        let mut modinfo = script("setup/inside")?;
        let found = modinfo
            .args(["modinfo", "--field", name])
            .arg(in_root(file)?)
            .output()?;
        Ok(String::from_utf8_lossy(&found.stdout).into())
    };
    ensure!(
        image.starts_with(b"\x7fELF") && field("name")? == "ferro\n",
        "--module {file:?} is not an uncompressed ferro.ko"
    );
    let magic = field("vermagic")?;
    let release = magic.split(' ').next().unwrap_or_default();
    ensure!(
        is_release(release),
        "--module {file:?} is for Linux {release:?}, which cannot be part of a package's name"
    );
    Ok(release.into())
}

fn output_directory(given: Option<&Path>) -> Result<PathBuf> {
    let in_cache = runtime::env_path("FERRO_OUT")?.join("packages");
    let named = given.unwrap_or(&in_cache);
    let directory = std::path::absolute(named)?;
    fs::create_dir_all(&directory)
        .and_then(|()| Ok(access(&directory, Access::WRITE_OK)?))
        .with_context(|| format!("cannot write packages to {named:?}"))?;
    Ok(directory.canonicalize()?)
}

/// Replaces each earlier package atomically, and prints where it is.
fn install(staging: &Path, output: &Path) -> Result<()> {
    let mut names = fs::read_dir(staging)?
        .map(|entry| Ok(entry?.file_name()))
        .collect::<Result<Vec<_>>>()?;
    names.sort();
    for name in names {
        let target = output.join(&name);
        let partial = target.with_extension("partial");
        fs::copy(staging.join(name), &partial)
            .and_then(|_| fs::rename(&partial, &target))
            .inspect_err(|_| drop(fs::remove_file(&partial)))
            .with_context(|| format!("cannot write {target:?}"))?;
        println!("{}", target.display());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_flavours_of_the_roots_kernel_are_built_for() {
        let accepts = |release| check_flavour(release, "7.3.8+deb13-amd64").is_ok();
        assert!(accepts("7.3.8+deb13-amd64") && accepts("7.3.8+deb13-rt-amd64"));
        for other in [
            "",
            "7.3.9+deb13-amd64",
            "7.3.8+deb13-arm64",
            "7.3.8+deb13-/../-amd64",
            "7.3.8+deb13-';x-amd64",
        ] {
            assert!(!accepts(other), "{other}");
        }
    }
}
