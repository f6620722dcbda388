// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro-get-context REQUEST ROOM` acts as an older or newer provider, for the `abi` suite.
//!
//! It asks uverbs for a context with the private request given in hexadecimal, and with room for
//! that many bytes of private reply. It prints the errno, and the first 32 bytes of that room.

use anyhow::{bail, Result};
use std::{fs::File, io::Write};

const GET_CONTEXT: u32 = 0;
/// The command's header and the standard request, which is the address of the reply.
const STANDARD_REQUEST_BYTES: usize = 16;
const STANDARD_REPLY_BYTES: usize = 8;
/// Shows which bytes the kernel left alone.
const UNTOUCHED: u8 = 0xee;

fn main() -> Result<()> {
    let [_, request, room] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: ferro-get-context REQUEST ROOM");
    };
    let pairs = request.as_bytes().chunks(2).map(String::from_utf8_lossy);
    let request = pairs
        .map(|pair| u8::from_str_radix(&pair, 16))
        .collect::<Result<Vec<_>, _>>()?;
    let room = usize::from(room.parse::<u8>()?);
    let mut reply = [UNTOUCHED; STANDARD_REPLY_BYTES + 256];

    let words = |bytes: usize| (bytes as u16 / 4).to_le_bytes();
    let command = [
        &GET_CONTEXT.to_le_bytes()[..],
        &words(STANDARD_REQUEST_BYTES + request.len()),
        &words(STANDARD_REPLY_BYTES + room),
        &reply.as_mut_ptr().expose_provenance().to_le_bytes(),
        &request,
    ];
    let mut device = File::options()
        .read(true)
        .write(true)
        .open("/dev/infiniband/uverbs0")?;
    let outcome = device.write_all(&command.concat());

    print!(
        "{} ",
        outcome
            .err()
            .and_then(|error| error.raw_os_error())
            .unwrap_or(0)
    );
    reply[STANDARD_REPLY_BYTES..][..32]
        .iter()
        .for_each(|byte| print!("{byte:02x}"));
    println!();
    Ok(())
}
