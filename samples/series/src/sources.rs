// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The files of the checkout that go into a kernel tree.

use anyhow::{bail, ensure, Context, Result};
use std::{collections::BTreeMap, fs, path::Path};
use walkdir::WalkDir;

const DIRECTORIES: [&str; 3] = ["drivers", "include", "samples/rdma"];
/// What only cargo or an out-of-tree build needs.
const LEFT_OUT: [&str; 5] = [
    "drivers/infiniband/rust/qp/mask",
    "include/ferro/Cargo.toml",
    "include/ferro/tests",
    "samples/rdma/Kbuild",
    "samples/rdma/provider",
];

/// The files that no patch has taken yet, by their paths.
pub struct Sources(BTreeMap<String, String>);

impl Sources {
    pub fn read(checkout: &Path) -> Result<Self> {
        let mut files = BTreeMap::new();
        for entry in DIRECTORIES
            .iter()
            .flat_map(|top| WalkDir::new(checkout.join(top)))
        {
            let file = entry?.into_path();
            let path = file.strip_prefix(checkout)?;
            if is_source(path) && !LEFT_OUT.iter().any(|other| path.starts_with(other)) {
                let text = fs::read_to_string(&file)
                    .map_err(Into::into)
                    .and_then(|text| in_tree_part(&text));
                files.insert(
                    path.display().to_string(),
                    text.with_context(|| format!("cannot use {file:?}"))?,
                );
            }
        }
        Ok(Self(files))
    }

    /// Takes the files whose paths start with `prefix`.
    pub fn take(&mut self, prefix: &str) -> Result<Vec<(String, String)>> {
        let taken;
        (taken, self.0) = std::mem::take(&mut self.0)
            .into_iter()
            .partition(|(path, _)| path.starts_with(prefix));
        ensure!(!taken.is_empty(), "the checkout has no {prefix}*");
        Ok(Vec::from_iter(taken))
    }

    /// Fails unless every file has been taken.
    pub fn finish(self) -> Result<()> {
        match self.0.into_keys().next() {
            Some(path) => bail!("no patch has {path}"),
            None => Ok(()),
        }
    }
}

/// Editors and builds leave other files about.
fn is_source(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let endings = [".rs", ".c", ".awk", "Kbuild", "Kconfig", "Makefile.crates"];
    !name.starts_with('.') && endings.iter().any(|ending| name.ends_with(ending))
}

/// Drops the lines that are marked as being for kernels without the series.
fn in_tree_part(text: &str) -> Result<String> {
    let (mut kept, mut is_marked) = (String::new(), false);
    for line in text.lines() {
        match line.trim() {
            "// BEGIN OUT OF TREE" => is_marked = true,
            "// END OUT OF TREE" => is_marked = false,
            _ if is_marked => {}
            _ => kept.extend([line, "\n"]),
        }
    }
    ensure!(!is_marked, "a BEGIN OUT OF TREE has no END");
    Ok(kept)
}
