// SPDX-License-Identifier: GPL-2.0 OR MIT

//! iproute2's `rdma`.

use crate::runner::Result;
use std::process::Command;

/// What the tool prints for a line of arguments, which must succeed.
pub fn rdma(arguments: &str) -> Result<String> {
    let output = Command::new("rdma").args(arguments.split(' ')).output()?;
    assert!(output.status.success(), "rdma {arguments}: {output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

/// The number that follows each of `names` in the tool's output.
pub fn numbers<const N: usize>(text: &str, names: [&str; N]) -> [u64; N] {
    names.map(|name| {
        let value = text
            .split_whitespace()
            .skip_while(|word| *word != name)
            .nth(1);
        let number = value.and_then(|value| value.parse().ok());
        number.unwrap_or_else(|| panic!("no {name} in:\n{text}"))
    })
}
