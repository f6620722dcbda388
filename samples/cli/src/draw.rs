// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro draw`.

use crate::{args::DrawArgs, named};
use anyhow::{Context, Result};
use clap::ValueEnum;
use ferro_cluster::TopologyFile;
use ferro_control::{PictureFormat, Request};
use ferro_topology::picture::Picture;
use std::io::{self, ErrorKind::BrokenPipe, Write};

pub fn draw(args: &DrawArgs) -> Result<()> {
    let extension = args.output.as_ref().and_then(|file| file.extension());
    let format = match (args.format, extension) {
        (Some(format), _) => format,
        (None, None) => PictureFormat::Svg,
        (None, Some(extension)) => (PictureFormat::from_str(&extension.to_string_lossy(), true)
            .ok())
        .with_context(|| format!("--output ends in .svg, .dot or .gv, not in {extension:?}"))?,
    };
    let picture = match &args.topology {
        Some(path) => format.render(&Picture::new(&TopologyFile::at(path).parse()?, |_| None)),
        None => named::ask(&args.cluster, Request::Draw(format))?,
    };
    match &args.output {
        Some(file) => {
            std::fs::write(file, picture).with_context(|| format!("cannot write {file:?}"))
        }
        None => print(&picture),
    }
}

/// A reader may stop early, as `head` does.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
