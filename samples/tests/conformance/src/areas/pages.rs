// SPDX-License-Identifier: GPL-2.0 OR MIT

//! MRs work on any layout of physical pages.

use super::prelude::*;
use std::fs;

tests! {
    scattered: RELIABLE,
    huge: RELIABLE,
    unaligned_regions: RELIABLE,
    overlapping_regions,
}

/// Registers `local` and `remote` as the pair's buffers, and transfers all and then a part of them.
fn check_over(dev: &Device, pair: &mut QpPair, local: &Memory, remote: &Memory) -> Result {
    pair.local = dev.pd.register(local, FULL_ACCESS)?;
    pair.remote = dev.pd.register(remote, FULL_ACCESS)?;
    let len = local.size().min(remote.size());
    for transfer in [Transfer::Send, Transfer::Write, Transfer::Read] {
        pair.check(transfer, len);
        pair.check_segments(transfer, &[(len / 3, len / 2)], &[(len / 2, len / 2)]);
    }
    Ok(())
}

fn scattered(dev: &Device) -> Result {
    const PAGES: usize = 131;
    let strided = |stride: usize| {
        let order: Vec<_> = (0..PAGES).map(|page| page * stride % PAGES).collect();
        Memory::from_pieces(PAGE, &order)
    };
    check_over(dev, &mut dev.pair()?, &strided(37)?, &strided(PAGES - 2)?)
}

/// Huge pages added to the system's pool until this drops.
pub struct HugePagePool {
    before: usize,
}

impl HugePagePool {
    const FILE: &str = "/proc/sys/vm/nr_hugepages";

    pub fn add(pages: usize) -> Result<Self> {
        let before = fs::read_to_string(Self::FILE)?.trim().parse()?;
        fs::write(Self::FILE, format!("{}", before + pages))
            .map_err(|error| format!("{}: {error}", Self::FILE))?;
        Ok(Self { before })
    }
}

impl Drop for HugePagePool {
    fn drop(&mut self) {
        let _ = fs::write(Self::FILE, self.before.to_string());
    }
}

fn huge(dev: &Device) -> Result {
    let _pool = HugePagePool::add(4)?;
    let (local, remote) = (Memory::huge(2)?, Memory::huge(2)?);
    let mut pair = dev.pair()?;
    check_over(
        dev,
        &mut pair,
        &local.slice(0, HUGE_PAGE),
        &remote.slice(HUGE_PAGE / 2 + 1, HUGE_PAGE),
    )?;
    check_over(
        dev,
        &mut pair,
        &local.slice(HUGE_PAGE - 4099, 9000),
        &remote,
    )
}

fn unaligned_regions(dev: &Device) -> Result {
    let (local, remote) = (Memory::new(4 * PAGE)?, Memory::new(4 * PAGE)?);
    let mut pair = dev.pair()?;
    for (offset, len) in [(1, 1), (PAGE - 1, 2), (1, PAGE), (PAGE - 1, 2 * PAGE + 2)] {
        remote.write(0, &[0; 4 * PAGE]);
        check_over(
            dev,
            &mut pair,
            &local.slice(offset / 2, len),
            &remote.slice(offset, len),
        )?;
        let mut outside = remote.to_vec();
        outside.drain(offset..offset + len);
        assert_same_bytes(&outside, &vec![0; outside.len()]);
    }
    Ok(())
}

fn overlapping_regions(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    let twin = dev.pd.register(&pair.remote, FULL_ACCESS)?;
    assert_ne!(twin.at(0).rkey, pair.remote.at(0).rkey);
    pair.check_traffic();
    pair.remote = twin;
    pair.check_traffic();
    Ok(())
}
