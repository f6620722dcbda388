// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Registration at an IOVA, re-registration and relaxed ordering.

use super::prelude::*;

tests! {
    at_an_iova: RELIABLE,
    iova_hides_the_address,
    iova_that_wraps,
    relaxed_ordering: RELIABLE,
    reregister_memory,
    reregister_access,
    reregister_pd,
    refused_reregistration,
}

fn at_an_iova(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    let (local, remote) = (
        link.local.slice(5, 3 * PAGE),
        link.remote.slice(5, 3 * PAGE),
    );
    for page in [0, 1 << 32, 1 << 63, 0u64.wrapping_sub(4 * PAGE as u64)] {
        let _case = Case::new(page);
        link.local = rig.pd.register_at(&local, page + 5, FULL)?;
        link.remote = rig.pd.register_at(&remote, page + 5, FULL)?;
        link.verbs()
            .iter()
            .for_each(|&verb| link.check(verb, 3 * PAGE));
    }
    Ok(())
}

#[track_caller]
fn expect_write(link: &Link, at: Remote, status: Status) {
    link.perform(Op::Write(at), link.local.sge(0, 8), status);
    link.reconnect().unwrap();
}

fn iova_hides_the_address(rig: &Rig) -> Result {
    let link = rig.link()?;
    let moved = rig.pd.register_at(&link.remote, 0, FULL)?;
    expect_write(
        &link,
        Remote {
            addr: moved.address(),
            ..moved.at(0)
        },
        Status::REM_ACCESS_ERR,
    );
    Ok(())
}

fn iova_that_wraps(rig: &Rig) -> Result {
    let last_page = 0u64.wrapping_sub(PAGE as u64);
    refused(
        rig.pd.register_at(&Memory::new(2 * PAGE)?, last_page, FULL),
        EINVAL,
    );
    Ok(())
}

fn relaxed_ordering(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    link.local = rig
        .pd
        .register(&link.local, FULL | Access::RELAXED_ORDERING)?;
    link.remote = rig
        .pd
        .register(&link.remote, FULL | Access::RELAXED_ORDERING)?;
    for &verb in link.verbs() {
        link.check_pieces(verb, &[(3, 20_001)], &[(6, 20_001)]);
    }
    Ok(())
}

fn reregister_memory(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    link.check_alive();
    let (old, old_at) = (Memory::clone(&link.remote), link.remote.at(0));
    let before = old.to_vec();
    let larger = Memory::new(4 * old.size())?.slice(9, 3 * old.size());
    rig.optional(link.remote.reregister(None, Some(&larger), None))?;
    link.check_pieces(Verb::Write, &[(0, 9000)], &[(larger.size() - 9000, 9000)]);
    link.check_alive();
    expect_write(&link, old_at, Status::REM_ACCESS_ERR);
    same_bytes(&old.to_vec(), &before);
    Ok(())
}

/// Pages that were pinned for reading may be shared, so a right to write needs them named anew.
fn reregister_access(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    link.remote = rig.pd.register(&Memory::new(PAGE)?, Access::REMOTE_READ)?;
    expect_write(&link, link.remote.at(0), Status::REM_ACCESS_ERR);
    let memory = Memory::clone(&link.remote);
    if rig.is_ferro() {
        refused(link.remote.reregister(None, None, Some(FULL)), EACCES);
        link.check(Verb::Read, 100);
    }
    rig.optional(link.remote.reregister(None, Some(&memory), Some(FULL)))?;
    link.check_alive();
    link.remote
        .reregister(None, None, Some(Access::REMOTE_READ))?;
    link.check(Verb::Read, 100);
    expect_write(&link, link.remote.at(0), Status::REM_ACCESS_ERR);
    link.remote.reregister(None, None, Some(FULL))?;
    link.check_alive();
    Ok(())
}

fn reregister_pd(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    rig.optional(
        link.remote
            .reregister(Some(&rig.context.alloc_pd()?), None, None),
    )?;
    expect_write(&link, link.remote.at(0), Status::REM_ACCESS_ERR);
    link.remote.reregister(Some(&rig.pd), None, None)?;
    link.check_alive();
    Ok(())
}

fn refused_reregistration(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    rig.optional(link.remote.reregister(None, None, Some(FULL)))?;
    refused(
        link.remote
            .reregister(None, None, Some(Access::REMOTE_WRITE)),
        EINVAL,
    );
    link.check_alive();
    Ok(())
}
