// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro package`: chooses the module and the place. The recipes are in `scripts/package`.

use crate::build;
use crate::options::{unexpected, Kernel};
use crate::paths::{self, script, HOST};
use anyhow::{ensure, Context, Result};
use lexopt::prelude::*;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Both are private to this process.
const GIVEN_MODULE: &str = "/run/ferro.ko";
const FINISHED: &str = "/run/packages";

#[derive(Debug, Default, PartialEq)]
pub struct Wanted {
    kernel: Option<String>,
    module: Option<PathBuf>,
    output: Option<PathBuf>,
    no_build: bool,
}

impl Wanted {
    pub fn parse(mut parser: lexopt::Parser) -> Result<Self> {
        let mut wanted = Self::default();
        while let Some(argument) = parser.next()? {
            match argument {
                Long("kernel") => wanted.kernel = Some(parser.value()?.string()?),
                Long("module") => wanted.module = Some(parser.value()?.into()),
                Long("output") => wanted.output = Some(parser.value()?.into()),
                Long("no-build") => wanted.no_build = true,
                other => return Err(unexpected(other)),
            }
        }
        Ok(wanted)
    }
}

/// The release of the kernel that the guests boot.
pub fn stock_release() -> Result<String> {
    Ok(fs::read_to_string("/usr/share/ferro/release")?
        .trim()
        .into())
}

pub fn package(wanted: &Wanted) -> Result<()> {
    let stock = stock_release()?;
    let release = match (&wanted.module, &wanted.kernel) {
        (Some(file), named) => {
            let release = take_module(file)?;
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
    let output = output_directory(wanted.output.as_deref())?;

    let is_stock = wanted.module.is_none() && release == stock;
    match (wanted.no_build, is_stock) {
        (true, _) => {}
        (false, true) => build::everything(Kernel::Stock)?,
        (false, false) => build::programs()?,
    }
    let module = if is_stock {
        paths::from_bootstrap("FERRO_OUT")?.join("built/ferro-stock.ko")
    } else if wanted.module.is_some() {
        GIVEN_MODULE.into()
    } else {
        stdout_of(script("package/module").arg(&release))?.into()
    };
    fs::create_dir(FINISHED)?;
    let mut recipe = script("package/build");
    stdout_of(recipe.arg(module).args([&release, FINISHED]))?;
    deliver(&output)
}

fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "no package was made");
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}

/// Whether the text can be part of a package's name, a path and a maintainer script.
fn is_release(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ".+-_".contains(c))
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

/// Copies the caller's module, and returns the release that it was built for.
fn take_module(file: &Path) -> Result<String> {
    let path = paths::of_caller(file)?;
    ensure!(path.is_file(), "--module {file:?}: there is no such file");
    let image = fs::read(path).with_context(|| format!("cannot read --module {file:?}"))?;
    fs::write(GIVEN_MODULE, &image)?;
    let field = |name| -> Result<String> {
        let mut modinfo = Command::new("modinfo");
        let found = modinfo.args(["--field", name, GIVEN_MODULE]).output()?;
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
    let in_cache = paths::from_bootstrap("FERRO_CACHE")?
        .join(paths::from_bootstrap("FERRO_OUT")?.strip_prefix("/ferro/cache")?)
        .join("packages");
    let named = given.unwrap_or(&in_cache);
    let directory = paths::of_caller(named)?;
    fs::create_dir_all(&directory)
        .and_then(|()| {
            Ok(rustix::fs::access(
                &directory,
                rustix::fs::Access::WRITE_OK,
            )?)
        })
        .with_context(|| format!("cannot write packages to {named:?}"))?;
    Ok(directory)
}

/// Replaces each earlier package in one step, and prints where it is.
fn deliver(output: &Path) -> Result<()> {
    let mut names = fs::read_dir(FINISHED)?
        .map(|entry| Ok(entry?.file_name()))
        .collect::<Result<Vec<_>>>()?;
    names.sort();
    for name in names {
        let place = output.join(&name);
        let shown = Path::new("/").join(place.strip_prefix(HOST)?);
        let partial = place.with_extension("partial");
        fs::copy(Path::new(FINISHED).join(name), &partial)
            .and_then(|_| fs::rename(&partial, &place))
            .inspect_err(|_| drop(fs::remove_file(&partial)))
            .with_context(|| format!("cannot write {shown:?}"))?;
        println!("{}", shown.display());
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
