// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A region that is far larger than the guest's memory.

use crate::{pause, ON_DEMAND};
use anyhow::Result;
use ferro_stress::loopback::{ensure_same_bytes, Loopback};
use ferro_verbs::{pattern, Memory, QpType, PAGE};

const BYTES: usize = 64 << 30;

pub fn run(pages: usize) -> Result<()> {
    let loopback = Loopback::open()?;
    let qp = loopback.self_connected_qp(QpType::RC)?;
    let region = loopback.pd.register(&Memory::sparse(BYTES)?, ON_DEMAND)?;
    pause("registered")?;

    let offsets = (1..=pages).map(|index| BYTES / PAGE * index / pages * PAGE - PAGE);
    let contents = |offset| pattern::bytes(PAGE, offset as u64);
    for offset in offsets.clone() {
        loopback.write_page(&qp, region.at(offset), &contents(offset))?;
    }
    for offset in offsets {
        ensure_same_bytes(&region.read(offset, PAGE), &contents(offset))?;
    }
    pause("written")?;

    region.discard()?;
    pause("discarded")
}
