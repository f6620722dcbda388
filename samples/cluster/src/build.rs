// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Builds what a cluster runs, unless it is up to date. The recipes are in `scripts/setup`.

use crate::{runtime, spawn, Config, Kernel};
use anyhow::{bail, ensure, Context, Result};
use std::{collections::BTreeSet, fs, path::PathBuf, process::Stdio, str::FromStr};

/// Something that can be built.
#[derive(Clone, Copy, Debug)]
pub enum Part<'a> {
    /// The emulator, the provider and the guests' programs.
    Programs,
    /// The guest programs of Ferro's own tests and benchmark.
    TestPrograms,
    /// The Debian root as the guests' disk.
    Image,
    /// A kernel's boot files, and the driver for it.
    Kernel(&'a Kernel),
    /// A layer over the Debian root with these packages.
    Packages(&'a [Package]),
    /// The siw module, which Debian's kernel lacks.
    Siw,
}

/// The name of a Debian package.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Package(String);

impl FromStr for Package {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
        ensure!(
            text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(is_allowed),
            "expected the name of one Debian package, such as libz-dev; repeat the option for more"
        );
        Ok(Self(text.to_ascii_lowercase()))
    }
}

fn names(packages: &[Package]) -> Vec<&str> {
    let sorted = BTreeSet::from_iter(packages.iter().map(|package| package.0.as_str()));
    sorted.into_iter().collect()
}

fn layer_name(packages: &[Package]) -> String {
    format!(
        "packages-{:08x}",
        crc32fast::hash(names(packages).join(" ").as_bytes())
    )
}

/// The directory of the layer with these packages, if any is needed. A bundle has just one, which
/// its guests always get.
pub fn layer(packages: &[Package]) -> Result<Option<PathBuf>> {
    if !runtime::is_bundle() {
        let layer = (!packages.is_empty()).then(|| runtime::file(layer_name(packages)));
        return layer.transpose();
    }
    let list = fs::read_to_string(runtime::file("packages.txt")?)?;
    for name in names(packages) {
        if !list
            .lines()
            .any(|line| line.split(' ').next() == Some(name))
        {
            bail!("a bundle cannot add the package {name}; make one with `ferro bundle --package {name}`");
        }
    }
    Ok(runtime::file("packages").ok())
}

/// Builds what a cluster with this configuration needs.
pub fn for_config(config: &Config) -> Result<()> {
    // First and alone, so that a wrong name is refused before anything slow starts.
    parts(&[Part::Packages(&config.packages)])?;
    let mut needed = vec![Part::Programs, Part::Image, Part::Kernel(&config.kernel)];
    needed.extend(config.test_programs.then_some(Part::TestPrograms));
    parts(&needed)
}

/// Builds these parts in parallel. Progress and errors go to stderr.
pub fn parts(parts: &[Part]) -> Result<()> {
    if runtime::is_bundle() {
        return Ok(());
    }
    let mut children = Vec::new();
    for part in parts {
        let mut build = runtime::script("setup/build")?;
        match part {
            Part::Programs => build.arg("programs"),
            Part::TestPrograms => build.arg("test-programs"),
            Part::Image => build.arg("image"),
            Part::Kernel(kernel @ Kernel::Own(tree)) => {
                build.arg("kernel").arg(kernel.name()).arg(tree)
            }
            Part::Kernel(kernel) => build.arg("kernel").arg(kernel.name()),
            Part::Packages([]) => continue,
            Part::Packages(list) => build
                .arg("packages")
                .arg(layer_name(list))
                .args(names(list)),
            Part::Siw => build.arg("siw"),
        };
        build.stdin(Stdio::null());
        children.push(spawn::tied(build, spawn::Priority::Low).context("cannot start the build")?);
    }
    let mut succeeded = true;
    for mut child in children {
        succeeded &= child.wait()?.success();
    }
    ensure!(succeeded, "the build failed");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_goes_by_the_set_of_names() {
        let layer = |list: &str| {
            layer_name(&Vec::from_iter(
                list.split(' ').map(|name| name.parse().unwrap()),
            ))
        };
        assert_eq!(layer("g++ libz-dev"), layer("LibZ-dev g++ g++"));
        assert_ne!(layer("g++ libz-dev"), layer("g++"));
    }

    #[test]
    fn apt_gets_no_options_patterns_or_paths() {
        for text in [
            "", "-y", "a b", "a,b", "lib*", "?name(a)", "./a.deb", "a=1", "a/sid",
        ] {
            assert!(text.parse::<Package>().is_err(), "{text}");
        }
    }
}
