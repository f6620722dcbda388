// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Regions work whatever pages lie under them.

use super::prelude::*;
use std::fs;

tests! {
    scattered: RELIABLE,
    huge: RELIABLE,
    unaligned_regions: RELIABLE,
    overlapping_regions,
}

/// Puts `local` and `remote` under the link, and moves all of them and then an odd part.
fn check_over(rig: &Rig, link: &mut Link, local: &Memory, remote: &Memory) -> Result {
    link.local = rig.pd.register(local, FULL)?;
    link.remote = rig.pd.register(remote, FULL)?;
    let len = local.size().min(remote.size());
    for verb in [Verb::Send, Verb::Write, Verb::Read] {
        link.check(verb, len);
        link.check_pieces(verb, &[(len / 3, len / 2)], &[(len / 2, len / 2)]);
    }
    Ok(())
}

fn scattered(rig: &Rig) -> Result {
    const PAGES: usize = 131;
    let strided = |stride: usize| {
        let order: Vec<_> = (0..PAGES).map(|page| page * stride % PAGES).collect();
        Memory::from_pieces(PAGE, &order)
    };
    check_over(rig, &mut rig.link()?, &strided(37)?, &strided(PAGES - 2)?)
}

/// Huge pages added to the system's reserve for as long as this lives.
pub struct Reserve {
    before: usize,
}

impl Reserve {
    const FILE: &str = "/proc/sys/vm/nr_hugepages";

    pub fn add(pages: usize) -> Result<Self> {
        let before = fs::read_to_string(Self::FILE)?.trim().parse()?;
        fs::write(Self::FILE, format!("{}", before + pages))
            .map_err(|error| format!("{}: {error}", Self::FILE))?;
        Ok(Self { before })
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        let _ = fs::write(Self::FILE, self.before.to_string());
    }
}

fn huge(rig: &Rig) -> Result {
    let _reserve = Reserve::add(4)?;
    let (local, remote) = (Memory::huge(2)?, Memory::huge(2)?);
    let mut link = rig.link()?;
    check_over(
        rig,
        &mut link,
        &local.slice(0, HUGE_PAGE),
        &remote.slice(HUGE_PAGE / 2 + 1, HUGE_PAGE),
    )?;
    check_over(
        rig,
        &mut link,
        &local.slice(HUGE_PAGE - 4099, 9000),
        &remote,
    )
}

fn unaligned_regions(rig: &Rig) -> Result {
    let (local, remote) = (Memory::new(4 * PAGE)?, Memory::new(4 * PAGE)?);
    let mut link = rig.link()?;
    for (offset, len) in [(1, 1), (PAGE - 1, 2), (1, PAGE), (PAGE - 1, 2 * PAGE + 2)] {
        remote.write(0, &[0; 4 * PAGE]);
        check_over(
            rig,
            &mut link,
            &local.slice(offset / 2, len),
            &remote.slice(offset, len),
        )?;
        let mut outside = remote.to_vec();
        outside.drain(offset..offset + len);
        same_bytes(&outside, &vec![0; outside.len()]);
    }
    Ok(())
}

fn overlapping_regions(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    let twin = rig.pd.register(&link.remote, FULL)?;
    assert_ne!(twin.at(0).rkey, link.remote.at(0).rkey);
    link.check_alive();
    link.remote = twin;
    link.check_alive();
    Ok(())
}
