// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Device memory.

use super::{diagnostics::printed, prelude::*};
use ferro_verbs::process::Child;

tests! {
    all_of_it,
    traffic: RELIABLE,
    datagrams: UD,
    another_process,
    refusals,
}

const ACCESS: Access = FULL_ACCESS.union(Access::ZERO_BASED);

fn size(dev: &Device) -> Result<usize> {
    let size = dev.context.query()?.max_dm_size as usize;
    require(size > 0 || dev.is_ferro(), "the device has no memory").map(|()| size)
}

fn allocate(dev: &Device, len: usize) -> Result<Dm> {
    size(dev)?;
    Ok(dev.context.alloc_dm(len, 3)?)
}

/// What one program leaves is not there for the next.
fn all_of_it(dev: &Device) -> Result {
    let size = size(dev)?;
    let (dm, bytes) = (allocate(dev, size)?, pattern::bytes(size, 1));
    expect_errno(dev.context.alloc_dm(1, 0), ENOMEM);
    dm.write(0, &bytes)?;
    assert_same_bytes(&dm.read(4, size - 4)?, &bytes[4..]);
    drop(dm);
    assert_same_bytes(&allocate(dev, size)?.read(size - PAGE, PAGE)?, &[0; PAGE]);
    Ok(())
}

fn traffic(dev: &Device) -> Result {
    const LEN: usize = 5000;
    let (pair, _before, dm) = (dev.pair()?, allocate(dev, 100)?, allocate(dev, 3 * LEN)?);
    let mr = dev.pd.register_dm(&dm, LEN, LEN, ACCESS)?;
    let succeed = |op, sge| pair.post_and_expect(op, sge, Status::SUCCESS);
    let [first, second] = [1, 2].map(|seed| pattern::bytes(LEN, seed));

    pair.local.write(0, &first);
    succeed(Op::Write(mr.at(0)), pair.local.sge(0, LEN));
    assert_same_bytes(
        &dm.read(0, 3 * LEN)?,
        &[&[0; LEN], &first[..], &[0; LEN]].concat(),
    );
    dm.write(LEN, &second)?;
    succeed(Op::Read(mr.at(0)), pair.local.sge(0, LEN));
    assert_same_bytes(&pair.local.read(0, LEN), &second);

    pair.receive_into(1, &[mr.sge(2000, 2000)])?;
    succeed(Op::Send, mr.sge(0, 2000));
    expect_success(&pair.recv_cq, 1);
    assert_same_bytes(&dm.read(LEN + 2000, 2000)?, &second[..2000]);

    dm.write(LEN, &40u64.to_ne_bytes())?;
    succeed(Op::FetchAdd(mr.at(0), 2), mr.sge(8, 8));
    succeed(
        Op::CompareSwap {
            at: mr.at(0),
            compare: 42,
            swap: 7,
        },
        mr.sge(16, 8),
    );
    assert_eq!(
        dm.read(LEN, 24)?,
        [7u64, 40, 42].map(u64::to_ne_bytes).concat()
    );
    pair.post_and_expect(
        Op::Write(mr.at(LEN - 4)),
        pair.local.sge(0, 8),
        Status::REM_ACCESS_ERR,
    );
    Ok(())
}

fn datagrams(dev: &Device) -> Result {
    let (pair, dm, bytes) = (dev.pair()?, allocate(dev, 2000)?, pattern::bytes(1000, 1));
    let mr = dev.pd.register_dm(&dm, 0, 2000, ACCESS)?;
    dm.write(0, &bytes)?;
    pair.receive_into(1, &[mr.sge(1000, 1000)])?;
    pair.post_and_expect(Op::Send, mr.sge(0, 1000), Status::SUCCESS);
    expect_success(&pair.recv_cq, 1);
    assert_same_bytes(&dm.read(1000, 1000)?, &bytes);
    Ok(())
}

fn another_process(dev: &Device) -> Result {
    let dm = allocate(dev, 8)?;
    dm.write(0, b"ours")?;
    let mut child = Child::fork(|| {
        let imported = dev.context.import().unwrap();
        assert!(imported.import_dm(dm.kernel_handle() + 100).is_err());
        let stranger = Context::open(Some(&dev.context.name())).unwrap();
        assert!(stranger.import_dm(dm.kernel_handle()).is_err());
        let shared = imported.import_dm(dm.kernel_handle()).unwrap();
        shared.write(4, &shared.read(0, 4).unwrap()).unwrap();
        0
    })?;
    let status = child.wait(deadline())?;
    assert!(
        status.is_some_and(|status| status.success()),
        "{}",
        child.output()?
    );
    assert_eq!(dm.read(0, 8)?, b"oursours");
    Ok(())
}

fn refusals(dev: &Device) -> Result {
    let size = size(dev)?;
    let text = printed(dev, true, |_| {
        let context = Context::open(Some(&dev.context.name()))?;
        for (len, alignment) in [(0, 0), (size + 1, 0), (usize::MAX, 0), (8, 40), (8, 256)] {
            expect_errno(context.alloc_dm(len, alignment), EINVAL);
        }
        let (pd, dm) = (context.alloc_pd()?, context.alloc_dm(100, 0)?);
        expect_errno(dm.write(2, &[1; 4]), EINVAL);
        expect_errno(dm.write(96, &[1; 8]), EFAULT);
        expect_errno(dm.read(0, 104), EFAULT);
        assert_eq!(dm.read(0, 100)?, [0; 100]);
        for (offset, access) in [
            (0, FULL_ACCESS),
            (1, ACCESS),
            (0, ACCESS | Access::ON_DEMAND),
        ] {
            expect_errno(pd.register_dm(&dm, offset, 100, access), EINVAL);
        }
        Ok(())
    })?;
    for cause in [
        "exceeds max_dm_size",
        "multiples of 4",
        "pass the end",
        "needs IBV_ACCESS_ZERO_BASED",
    ] {
        assert!(text.contains(cause), "no {cause:?} in {text}");
    }
    Ok(())
}
