// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shows XRC `modify_qp` masks as a program sent them, as ib_core passed them on, and as the driver
//! validated them. Fails unless the driver got the program's mask.

use anyhow::{ensure, Context, Result};
use std::process::{Command, Stdio};

/// `xrc_mask` prints what it sent, and `rdma` prints what the driver recorded.
const COMMAND: [&str; 7] = ["xrc_mask", "--", "rdma", "res", "show", "qp", "-dd"];

fn main() -> Result<()> {
    println!("   $ {}", COMMAND.join(" "));
    let mut command = Command::new(COMMAND[0]);
    let output = command
        .args(&COMMAND[1..])
        .stderr(Stdio::inherit())
        .output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let calls = Vec::from_iter(
        text.lines()
            .filter_map(|line| line.split_once(": sent mask ")),
    );
    ensure!(
        output.status.success() && !calls.is_empty(),
        "xrc_mask failed:\n{text}"
    );
    for (call, mask) in calls {
        let (sent, names) = mask.split_once(' ').context("a mask lacks its names")?;
        let masks = hexadecimal(sent).zip(recorded(&text, call));
        let (sent, [core, validated]) = masks.with_context(|| format!("no masks in:\n{text}"))?;
        // The names are those of the bits that are set, lowest first.
        let bits = (0..u32::BITS).filter(|bit| (sent >> bit) & 1 == 1);
        let stripped = (bits.zip(names.split('|'))).filter(|(bit, _)| (core >> bit) & 1 == 0);
        let stripped = Vec::from_iter(stripped.map(|(_, name)| name)).join(", ");
        println!("\n   {call}");
        println!("     the program sent      {sent:#08x}");
        println!("     ib_core passed on     {core:#08x}  without {stripped}");
        println!("     the driver validated  {validated:#08x}");
        ensure!(
            validated == sent,
            "the driver did not get the program's mask"
        );
    }
    Ok(())
}

/// The core's mask and the user's, in the driver's record of the QP that `call` names.
fn recorded(text: &str, call: &str) -> Option<[u32; 2]> {
    let qp = word_after(call, "qp")?;
    let record = (text.split("link ")).find(|record| word_after(record, "lqpn") == Some(qp))?;
    let mask = |key| hexadecimal(word_after(record, key)?);
    Some([mask("drv_core_mask")?, mask("drv_user_mask")?])
}

fn word_after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    (text.split_whitespace().skip_while(|&word| word != key)).nth(1)
}

fn hexadecimal(word: &str) -> Option<u32> {
    u32::from_str_radix(word.strip_prefix("0x")?, 16).ok()
}
