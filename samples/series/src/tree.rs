// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A kernel's source, as the patches so far have left it. The files themselves are never written.

use anyhow::{ensure, Context, Result};
use similar::TextDiff;
use std::{collections::HashMap, fs, path::PathBuf};

/// What a patch does to one file.
pub enum Change {
    Add {
        path: String,
        text: String,
    },
    /// Inserts lines before the one with the last landmark. Each is looked for after the one
    /// before.
    Insert {
        path: &'static str,
        landmarks: &'static [&'static str],
        text: String,
    },
}

pub struct Tree {
    root: PathBuf,
    changed: HashMap<String, String>,
}

impl Tree {
    pub fn open(root: PathBuf) -> Result<Self> {
        ensure!(
            root.join("rust/kernel").is_dir(),
            "{root:?} is not the source of Linux"
        );
        Ok(Self {
            root,
            changed: HashMap::new(),
        })
    }

    /// Makes a change, and returns it as a unified diff.
    pub fn apply(&mut self, change: &Change) -> Result<String> {
        let (path, old, new) = match change {
            Change::Add { path, text } => {
                ensure!(
                    !self.root.join(path).exists(),
                    "the kernel already has {path}"
                );
                (&path[..], None, text.clone())
            }
            Change::Insert {
                path,
                landmarks,
                text,
            } => {
                let old = self.read(path)?;
                let new = insert(&old, landmarks, text)
                    .with_context(|| format!("cannot patch the kernel's {path}"))?;
                (*path, Some(old), new)
            }
        };
        let before = old
            .as_ref()
            .map_or("/dev/null".into(), |_| format!("a/{path}"));
        let diff = TextDiff::from_lines(old.as_deref().unwrap_or(""), &new);
        let diff = diff
            .unified_diff()
            .header(&before, &format!("b/{path}"))
            .to_string();
        self.changed.insert(path.into(), new);
        Ok(diff)
    }

    fn read(&self, path: &str) -> Result<String> {
        match self.changed.get(path) {
            Some(text) => Ok(text.clone()),
            None => fs::read_to_string(self.root.join(path))
                .with_context(|| format!("cannot read the kernel's {path}")),
        }
    }
}

fn insert(old: &str, landmarks: &[&str], text: &str) -> Result<String> {
    let mut found = 0;
    for landmark in landmarks {
        found += old[found..]
            .find(landmark)
            .with_context(|| format!("it has no {landmark:?} where that is expected"))?;
    }
    let line = old[..found].rfind('\n').map_or(0, |end| end + 1);
    Ok([&old[..line], text, &old[line..]].concat())
}

#[cfg(test)]
mod tests {
    use super::insert;

    #[test]
    fn landmarks_are_found_in_order() {
        let old = "an end\nstart\nthe end\n";
        assert_eq!(
            insert(old, &["start", "end"], "x\n").unwrap(),
            "an end\nstart\nx\nthe end\n"
        );
        assert!(insert(old, &["the", "start"], "x\n")
            .unwrap_err()
            .to_string()
            .contains("\"start\""));
    }
}
