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

fn at_an_iova(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    let (local, remote) = (
        pair.local.slice(5, 3 * PAGE),
        pair.remote.slice(5, 3 * PAGE),
    );
    for page in [0, 1 << 32, 1 << 63, 0u64.wrapping_sub(4 * PAGE as u64)] {
        let _case = Case::new(page);
        pair.local = dev.pd.register_at(&local, page + 5, FULL_ACCESS)?;
        pair.remote = dev.pd.register_at(&remote, page + 5, FULL_ACCESS)?;
        pair.transfers()
            .iter()
            .for_each(|&transfer| pair.check(transfer, 3 * PAGE));
    }
    Ok(())
}

#[track_caller]
fn expect_write(pair: &QpPair, at: Remote, status: Status) {
    pair.post_and_expect(Op::Write(at), pair.local.sge(0, 8), status);
    pair.reconnect().unwrap();
}

fn iova_hides_the_address(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let moved = dev.pd.register_at(&pair.remote, 0, FULL_ACCESS)?;
    expect_write(
        &pair,
        Remote {
            addr: moved.address(),
            ..moved.at(0)
        },
        Status::REM_ACCESS_ERR,
    );
    Ok(())
}

fn iova_that_wraps(dev: &Device) -> Result {
    let last_page = 0u64.wrapping_sub(PAGE as u64);
    expect_errno(
        dev.pd
            .register_at(&Memory::new(2 * PAGE)?, last_page, FULL_ACCESS),
        EINVAL,
    );
    Ok(())
}

fn relaxed_ordering(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    pair.local = dev
        .pd
        .register(&pair.local, FULL_ACCESS | Access::RELAXED_ORDERING)?;
    pair.remote = dev
        .pd
        .register(&pair.remote, FULL_ACCESS | Access::RELAXED_ORDERING)?;
    for &transfer in pair.transfers() {
        pair.check_segments(transfer, &[(3, 20_001)], &[(6, 20_001)]);
    }
    Ok(())
}

fn reregister_memory(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    pair.check_traffic();
    let (old, old_at) = (Memory::clone(&pair.remote), pair.remote.at(0));
    let before = old.to_vec();
    let larger = Memory::new(4 * old.size())?.slice(9, 3 * old.size());
    dev.skip_if_unsupported(pair.remote.reregister(None, Some(&larger), None))?;
    pair.check_segments(
        Transfer::Write,
        &[(0, 9000)],
        &[(larger.size() - 9000, 9000)],
    );
    pair.check_traffic();
    expect_write(&pair, old_at, Status::REM_ACCESS_ERR);
    assert_same_bytes(&old.to_vec(), &before);
    Ok(())
}

/// Pages pinned for reading may be shared, so gaining write access needs CHANGE_TRANSLATION.
fn reregister_access(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    pair.remote = dev.pd.register(&Memory::new(PAGE)?, Access::REMOTE_READ)?;
    expect_write(&pair, pair.remote.at(0), Status::REM_ACCESS_ERR);
    let memory = Memory::clone(&pair.remote);
    if dev.is_ferro() {
        expect_errno(
            pair.remote.reregister(None, None, Some(FULL_ACCESS)),
            EACCES,
        );
        pair.check(Transfer::Read, 100);
    }
    dev.skip_if_unsupported(
        pair.remote
            .reregister(None, Some(&memory), Some(FULL_ACCESS)),
    )?;
    pair.check_traffic();
    pair.remote
        .reregister(None, None, Some(Access::REMOTE_READ))?;
    pair.check(Transfer::Read, 100);
    expect_write(&pair, pair.remote.at(0), Status::REM_ACCESS_ERR);
    pair.remote.reregister(None, None, Some(FULL_ACCESS))?;
    pair.check_traffic();
    Ok(())
}

fn reregister_pd(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    dev.skip_if_unsupported(
        pair.remote
            .reregister(Some(&dev.context.alloc_pd()?), None, None),
    )?;
    expect_write(&pair, pair.remote.at(0), Status::REM_ACCESS_ERR);
    pair.remote.reregister(Some(&dev.pd), None, None)?;
    pair.check_traffic();
    Ok(())
}

fn refused_reregistration(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    dev.skip_if_unsupported(pair.remote.reregister(None, None, Some(FULL_ACCESS)))?;
    expect_errno(
        pair.remote
            .reregister(None, None, Some(Access::REMOTE_WRITE)),
        EINVAL,
    );
    pair.check_traffic();
    Ok(())
}
