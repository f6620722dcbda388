// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reads what the tools print.

use anyhow::{ensure, Context, Result};
use ferro_cluster::{Cluster, Node};

pub fn nodes(cluster: &Cluster) -> [&Node; 2] {
    [&cluster.nodes[0], &cluster.nodes[1]]
}

/// A tool's output, with one space in place of the blanks and dots that pad its columns.
pub struct Printout {
    command: String,
    text: String,
}

impl Printout {
    pub fn of(node: &Node, script: &str) -> Result<Self> {
        let mut text = String::from("\n");
        for line in node.shell(script)?.lines() {
            let line = line.replace(":.", ": ");
            let words = line.split("..").flat_map(str::split_whitespace);
            let words = words.map(|word| word.trim_start_matches('.'));
            let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
            text.extend([&words.join(" "), "\n"]);
        }
        let command = format!("`{script}` on {}", node.name);
        Ok(Self { command, text })
    }

    /// Fails unless each fragment is there. A newline in one anchors it to a line's start or end.
    pub fn shows(&self, fragments: &[&str]) -> Result<&Self> {
        let Self { command, text } = self;
        for fragment in fragments {
            ensure!(
                text.contains(fragment),
                "{command} lacks {fragment:?}:{text}"
            );
        }
        Ok(self)
    }

    /// The rest of each line that starts with the word or words of `label`.
    pub fn values(&self, label: &str) -> Vec<&str> {
        let lines = self.text.lines();
        let values = lines.filter_map(|line| line.strip_prefix(label)?.strip_prefix(' '));
        values.collect()
    }

    /// Fails unless the records, each read as its values of `labels`, are these in any order.
    pub fn lists(&self, labels: &[&str], expected: &[impl AsRef<str>]) -> Result<&Self> {
        let mut records: Vec<Vec<&str>> = Vec::new();
        for label in labels {
            let values = self.values(label);
            records.resize(records.len().max(values.len()), Vec::new());
            let pairs = records.iter_mut().zip(values);
            pairs.for_each(|(record, value)| record.push(value));
        }
        let mut records: Vec<_> = records.iter().map(|record| record.join(" ")).collect();
        let mut expected: Vec<_> = expected.iter().map(AsRef::as_ref).collect();
        records.sort_unstable();
        expected.sort_unstable();
        ensure!(
            records == expected,
            "{} lists {labels:?} as\n{records:#?}\ninstead of\n{expected:#?}",
            self.command
        );
        Ok(self)
    }

    pub fn number(&self, label: &str) -> Result<u64> {
        let value = self.values(label).first().and_then(|text| number(text));
        value.with_context(|| format!("{} has no number {label:?}:{}", self.command, self.text))
    }
}

fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// Port 1's files in sysfs, each as a line "name value".
pub fn port(node: &Node) -> Result<Printout> {
    Printout::of(
        node,
        "cd /sys/class/infiniband/ferro0/ports/1
         for file in state phys_state lid lid_mask_count sm_lid; do read v <$file; echo $file $v; done",
    )
}

pub fn lid(node: &Node) -> Result<u64> {
    port(node)?.number("lid")
}

/// Fails unless the script fails, with `message` in its output.
pub fn refused(node: &Node, script: &str, message: &str) -> Result<()> {
    let script = format!("exec 2>&1; if {script}; then echo succeeded; exit 1; fi");
    Printout::of(node, &script)?.shows(&[message]).map(drop)
}
