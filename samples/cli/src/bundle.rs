// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro bundle`: builds the runtime, and has `scripts/bundle/build` write it to an archive.

use crate::args::BundleArgs;
use anyhow::{ensure, Context, Result};
use ferro_cluster::{build, directory::output_path, runtime, Config};
use std::{fs::Permissions, os::unix::fs::PermissionsExt};

pub fn bundle(args: &BundleArgs) -> Result<()> {
    let output = output_path(&args.output, "output")?;
    let cannot_write = || format!("cannot write {:?}", args.output);
    ensure!(
        !output.exists() || output.is_file(),
        "--output {:?} is not a regular file",
        args.output
    );
    // An earlier archive stays until this one is whole.
    let mut temporary = tempfile::Builder::new();
    temporary
        .prefix(".ferro-bundle")
        .permissions(Permissions::from_mode(0o666));
    let partial = temporary
        .tempfile_in(output.parent().unwrap_or(&output))
        .with_context(cannot_write)?;
    crate::exit::remove_first(partial.path());

    let packages = args.packages.clone();
    build::for_config(&Config {
        packages,
        ..Config::default()
    })?;
    let mut recipe = runtime::script("bundle/build")?;
    recipe.args(
        build::layer(&args.packages)?
            .iter()
            .flat_map(|layer| layer.file_name()),
    );
    ensure!(
        recipe.stdout(partial.reopen()?).status()?.success(),
        "no bundle was made"
    );
    partial.persist(&output).with_context(cannot_write)?;
    println!("{}", output.display());
    Ok(())
}
