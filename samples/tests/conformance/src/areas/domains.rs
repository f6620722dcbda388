// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Parent and thread domains, imported objects, and separate contexts.

use super::prelude::*;

tests! {
    parent_domain: ALL_TYPES,
    thread_domain: ALL_TYPES,
    allocator_supplies_the_queues: RELIABLE,
    imported_objects: RELIABLE,
    import_leaves_the_original,
    between_contexts,
}

/// MRs of the underlying PD work with QPs of its parent domain.
fn check_parent(dev: &Device, thread_domain: bool) -> Result {
    let pd = dev.skip_if_unsupported(dev.pd.parent(thread_domain, None))?;
    let mut pair = Device { pd, ..dev.clone() }.pair_with(Setup {
        srq: true,
        ..Setup::default()
    })?;
    pair.check_traffic();
    pair.local = dev.region(PAGE, FULL_ACCESS)?;
    pair.remote = dev.region(PAGE, FULL_ACCESS)?;
    pair.check_traffic();
    Ok(())
}

fn parent_domain(dev: &Device) -> Result {
    check_parent(dev, false)
}

fn thread_domain(dev: &Device) -> Result {
    check_parent(dev, true)
}

/// The device with a parent domain as its PD, so that queues use a new allocator.
pub fn with_allocator(dev: &Device) -> Result<(Device, Allocator)> {
    let allocator = Allocator::default();
    let pd = dev.skip_if_unsupported(dev.pd.parent(false, Some(&allocator)))?;
    Ok((Device { pd, ..dev.clone() }, allocator))
}

fn allocator_supplies_the_queues(dev: &Device) -> Result {
    let (dev, allocator) = with_allocator(dev)?;
    let cq = dev.context.create_cq_with(CqInit {
        entries: 16,
        extended: true,
        parent: Some(&dev.pd),
        ..CqInit::default()
    })?;
    let for_cq = allocator.buffers().len();
    let pair = dev.pair_with(Setup {
        send_cq: Some(cq),
        srq: true,
        ..Setup::default()
    })?;
    assert!(for_cq > 0 && allocator.buffers().len() > for_cq);
    pair.check_traffic();
    drop(pair);
    assert_eq!(allocator.buffers().len(), 0, "buffers were not given back");
    Ok(())
}

fn imported(dev: &Device) -> Result<Device> {
    let context = dev.skip_if_unsupported(dev.context.import())?;
    Ok(Device {
        pd: dev.skip_if_unsupported(context.import_pd(&dev.pd))?,
        context,
        ..dev.clone()
    })
}

fn imported_objects(dev: &Device) -> Result {
    let (region, twin) = (dev.region(PAGE, FULL_ACCESS)?, imported(dev)?);
    let mut pair = twin.pair()?;
    pair.remote = twin.pd.import_mr(&region)?;
    assert_eq!(
        (pair.remote.lkey(), pair.remote.at(0).rkey),
        (region.lkey(), region.at(0).rkey)
    );
    pair.check_traffic();
    Ok(())
}

fn import_leaves_the_original(dev: &Device) -> Result {
    let pair = dev.pair()?;
    drop(imported(dev)?.pd.import_mr(&pair.remote)?);
    pair.check_traffic();
    Ok(())
}

/// A connection works across contexts, and a local key does not.
fn between_contexts(dev: &Device) -> Result {
    let other = Device::open(&dev.context.name(), dev.kind)?.unconnected_pair(Setup::default())?;
    let mut pair = dev.unconnected_pair(Setup::default())?;
    (pair.responder, pair.recv_cq, pair.remote) = (other.responder, other.recv_cq, other.remote);
    pair.connect()?;
    pair.check_traffic();
    pair.post_and_expect(Op::Send, other.local.sge(0, 8), Status::LOC_PROT_ERR);
    Ok(())
}
