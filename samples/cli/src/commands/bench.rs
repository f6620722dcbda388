// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro bench`: measures Ferro beside rxe, siw and the host's floors.

use crate::bench::options::{Part, Plan};
use crate::bench::{self, json, plot, sizes, table};
use crate::options::Kernel;
use crate::{build, paths};
use anyhow::{Context, Result};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

pub fn bench(plan: &Plan) -> Result<()> {
    let json_file = plan.json.as_deref().map(Destination::new).transpose()?;
    let plot_files = plan.plots.as_deref().map(plot_files).transpose()?;
    if !plan.no_build && plan.parts != [Part::Floors] {
        build::everything(Kernel::Stock)?;
    }
    if plan.parts.contains(&Part::Peers) || plan.parts.contains(&Part::Sizes) {
        build::siw()?;
    }

    let sections = bench::run(plan, |section| println!("{}", table::section(section)))?;
    print!("{}", table::summary(&sections));
    if let Some(file) = json_file {
        file.write(&json::document(&sections))?;
    }
    let by_size = sections.iter().find(|section| section.part == Part::Sizes);
    if let Some((files, section)) = plot_files.zip(by_size) {
        for (file, sweep) in files.iter().zip(&sizes::SWEEPS) {
            file.write(&plot::svg(&sweep.chart(section)))?;
        }
    }
    Ok(())
}

fn plot_files(directory: &Path) -> Result<Vec<Destination>> {
    fs::create_dir_all(paths::of_caller(directory)?)
        .with_context(|| format!("cannot make the directory {directory:?}"))?;
    let file = |sweep: &sizes::Sweep| Destination::new(&directory.join(sweep.file));
    sizes::SWEEPS.iter().map(file).collect()
}

/// A file of the caller's that proved writable, and stays as it was until there are results.
struct Destination {
    name: PathBuf,
    path: PathBuf,
}

impl Destination {
    fn new(name: &Path) -> Result<Self> {
        let path = paths::of_caller(name)?;
        let tried = if path.exists() {
            File::options().append(true).open(&path).map(drop)
        } else {
            File::create_new(&path).and_then(|_| fs::remove_file(&path))
        };
        tried.with_context(|| format!("cannot write {name:?}"))?;
        Ok(Self {
            name: name.into(),
            path,
        })
    }

    fn write(&self, text: &str) -> Result<()> {
        fs::write(&self.path, text).with_context(|| format!("cannot write {:?}", self.name))
    }
}
