// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Follows XRC `modify_qp` masks from a program into the driver, on a running guest.

use crate::cluster::Node;
use anyhow::{ensure, Context, Result};

/// The program prints what it sent, and `rdma` what the driver recorded.
pub const COMMAND: [&str; 7] = ["xrc_mask", "--", "rdma", "res", "show", "qp", "-dd"];

/// One call's mask at three places.
#[derive(Debug, PartialEq)]
pub struct Trace {
    /// Such as "XRC initiator qp 3 to RTR".
    pub call: String,
    pub sent: u32,
    pub core: u32,
    pub validated: u32,
    /// The names of the bits of `sent`, lowest first.
    names: Vec<String>,
}

impl Trace {
    /// The attributes that the program set and the core did not pass on.
    pub fn stripped(&self) -> Vec<&str> {
        let bits = (0..u32::BITS)
            .map(|bit| 1 << bit)
            .filter(|bit| self.sent & bit != 0);
        bits.zip(&self.names)
            .filter(|(bit, _)| self.core & bit == 0)
            .map(|(_, name)| name.as_str())
            .collect()
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.validated == self.sent,
            "the driver did not get the program's mask: {self:#x?}"
        );
        Ok(())
    }
}

pub fn trace(node: &Node) -> Result<Vec<Trace>> {
    let output = node.run(COMMAND)?;
    parse(&output).with_context(|| format!("cannot find the masks in:\n{output}"))
}

fn parse(output: &str) -> Option<Vec<Trace>> {
    let trace = |(call, sent): (&str, &str)| {
        let (sent, names) = sent.split_once(' ')?;
        let number = word_after(call, "qp")?;
        let record = output
            .split("link ")
            .find(|record| word_after(record, "lqpn") == Some(number))?;
        Some(Trace {
            call: call.into(),
            sent: hexadecimal(sent)?,
            core: hexadecimal(word_after(record, "drv_core_mask")?)?,
            validated: hexadecimal(word_after(record, "drv_user_mask")?)?,
            names: names.split('|').map(String::from).collect(),
        })
    };
    let calls = output
        .lines()
        .filter_map(|line| line.split_once(": sent mask "));
    calls
        .map(trace)
        .collect::<Option<Vec<_>>>()
        .filter(|traces| !traces.is_empty())
}

fn word_after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.split_whitespace()
        .skip_while(|&word| word != key)
        .nth(1)
}

fn hexadecimal(word: &str) -> Option<u32> {
    u32::from_str_radix(word.strip_prefix("0x")?, 16).ok()
}
