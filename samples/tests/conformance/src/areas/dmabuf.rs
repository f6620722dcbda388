// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Regions of dma-bufs, from udmabuf and from the system heap.

use super::{diagnostics::printed, prelude::*};
use std::fs::File;

tests! {
    traffic: ALL_TYPES,
    offsets_and_iovas: RELIABLE,
    rights,
    outlives_its_file,
    bad_registrations,
}

/// More than the heap's largest piece, so that its buffers have pieces of several sizes.
const PAGES: usize = 256 + 16 + 3;
const BYTES: usize = PAGES * PAGE;

fn buffers() -> Result<[DmaBuf; 2]> {
    let scattered = Vec::from_iter((0..PAGES).map(|page| page * 37 % PAGES));
    Ok([
        DmaBuf::udmabuf(&scattered)?,
        DmaBuf::from_system_heap(PAGES)?,
    ])
}

fn register(dev: &Device, buffer: &DmaBuf, range: (usize, usize), iova: u64) -> Result<Mr> {
    dev.skip_if_unsupported(dev.pd.register_dmabuf(buffer, range, iova, FULL_ACCESS))
}

/// Each exporter is once the source, and once the destination.
fn traffic(dev: &Device) -> Result {
    let ([first, second], mut pair) = (buffers()?, dev.pair()?);
    pair.local = register(dev, &first, (0, BYTES), 0)?;
    pair.remote = register(dev, &second, (0, BYTES), second.address())?;
    for _ in 0..2 {
        pair.check_traffic();
        if dev.kind == QpType::RC {
            pair.check(Transfer::Write, BYTES);
            let before = pair.remote.read_u64(8);
            let add = Op::FetchAdd(pair.remote.at(8), 1);
            pair.post_and_expect(add, pair.local.sge(0, 8), Status::SUCCESS);
            let found = (pair.local.read_u64(0), pair.remote.read_u64(8));
            assert_eq!(found, (before, before.wrapping_add(1)));
        }
        std::mem::swap(&mut pair.local, &mut pair.remote);
    }
    Ok(())
}

fn offsets_and_iovas(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    for buffer in buffers()? {
        for (offset, len, base) in [
            (1, 1, 0),
            (PAGE - 1, 2, 1 << 63),
            (255 * PAGE + 123, 3 * PAGE, 0x7000),
            (BYTES - 5000, 5000, 0),
        ] {
            let _case = Case::new((offset, len));
            pair.remote = register(dev, &buffer, (offset, len), base + (offset % PAGE) as u64)?;
            let start = offset.saturating_sub(PAGE);
            let around = buffer.slice(start, (offset + len + PAGE).min(BYTES) - start);
            around.write(0, &vec![0; around.size()]);
            pair.check(Transfer::Write, len);
            pair.check(Transfer::Read, len);
            let mut outside = around.to_vec();
            outside.drain(offset - start..offset - start + len);
            assert_same_bytes(&outside, &vec![0; outside.len()]);
        }
        let past = Op::Write(pair.remote.at(pair.remote.size()));
        pair.post_and_expect(past, pair.local.sge(0, 1), Status::REM_ACCESS_ERR);
        pair.reconnect()?;
    }
    Ok(())
}

fn rights(dev: &Device) -> Result {
    let (buffer, mut pair) = (DmaBuf::udmabuf(&[0])?, dev.pair()?);
    let access = Access::REMOTE_READ | Access::RELAXED_ORDERING;
    pair.remote = dev.skip_if_unsupported(dev.pd.register_dmabuf(&buffer, (0, PAGE), 0, access))?;
    pair.check(Transfer::Read, PAGE);
    let (at, sge) = (pair.remote.at(0), pair.local.sge(0, 8));
    pair.post_and_expect(Op::Write(at), sge, Status::REM_ACCESS_ERR);
    pair.reconnect()?;
    pair.remote = dev.region(PAGE, FULL_ACCESS)?;
    pair.post_and_expect(Op::Read(at), sge, Status::REM_ACCESS_ERR);
    Ok(())
}

fn outlives_its_file(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    for buffer in buffers()? {
        pair.remote = register(dev, &buffer, (0, BYTES), 0)?;
        drop(buffer);
        pair.check_traffic();
    }
    Ok(())
}

fn bad_registrations(dev: &Device) -> Result {
    let text = printed(dev, true, |_| {
        let pd = Context::open(Some(&dev.context.name()))?.alloc_pd()?;
        let mut buffer = DmaBuf::udmabuf(&[0, 1])?;
        for (range, iova, access) in [
            ((0, 2 * PAGE + 1), 0, FULL_ACCESS),
            ((PAGE, usize::MAX), 0, FULL_ACCESS),
            ((1, 0), 1, FULL_ACCESS),
            ((1, 8), 0, FULL_ACCESS),
            ((0, 2 * PAGE), (PAGE as u64).wrapping_neg(), FULL_ACCESS),
            ((0, 8), 0, Access::REMOTE_WRITE),
            ((0, 8), 0, Access::ON_DEMAND),
        ] {
            let _case = Case::new((range, iova, access));
            expect_errno(pd.register_dmabuf(&buffer, range, iova, access), EINVAL);
        }
        buffer.file = File::open("/dev/null")?;
        expect_errno(pd.register_dmabuf(&buffer, (0, 8), 0, FULL_ACCESS), EINVAL);
        Ok(())
    })?;
    for cause in [
        "passes its end",
        "length is zero",
        "within a page",
        "LOCAL_WRITE too",
        "takes only",
    ] {
        assert!(text.contains(cause), "no {cause:?} in {text}");
    }
    Ok(())
}
