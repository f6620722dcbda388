// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Parent and thread domains, imported objects, and separate contexts.

use super::prelude::*;

tests! {
    parent_domain: EVERY,
    thread_domain: EVERY,
    allocator_supplies_the_queues: RELIABLE,
    imported_objects: RELIABLE,
    import_leaves_the_original,
    between_contexts,
}

/// A parent domain and the domain under it protect the same memory.
fn check_parent(rig: &Rig, thread_domain: bool) -> Result {
    let pd = rig.optional(rig.pd.parent(thread_domain, None))?;
    let mut link = Rig { pd, ..rig.clone() }.link_with(Setup {
        srq: true,
        ..Setup::default()
    })?;
    link.check_alive();
    link.local = rig.region(PAGE, FULL)?;
    link.remote = rig.region(PAGE, FULL)?;
    link.check_alive();
    Ok(())
}

fn parent_domain(rig: &Rig) -> Result {
    check_parent(rig, false)
}

fn thread_domain(rig: &Rig) -> Result {
    check_parent(rig, true)
}

/// The rig, with queues that take their memory from a new allocator.
pub fn allocating(rig: &Rig) -> Result<(Rig, Allocator)> {
    let allocator = Allocator::default();
    let pd = rig.optional(rig.pd.parent(false, Some(&allocator)))?;
    Ok((Rig { pd, ..rig.clone() }, allocator))
}

fn allocator_supplies_the_queues(rig: &Rig) -> Result {
    let (rig, allocator) = allocating(rig)?;
    let cq = rig.context.create_cq_with(CqInit {
        entries: 16,
        extended: true,
        parent: Some(&rig.pd),
        ..CqInit::default()
    })?;
    let for_cq = allocator.buffers().len();
    let link = rig.link_with(Setup {
        send_cq: Some(cq),
        srq: true,
        ..Setup::default()
    })?;
    assert!(for_cq > 0 && allocator.buffers().len() > for_cq);
    link.check_alive();
    drop(link);
    assert_eq!(allocator.buffers().len(), 0, "buffers were not given back");
    Ok(())
}

fn imported(rig: &Rig) -> Result<Rig> {
    let context = rig.optional(rig.context.import())?;
    Ok(Rig {
        pd: rig.optional(context.import_pd(&rig.pd))?,
        context,
        ..rig.clone()
    })
}

fn imported_objects(rig: &Rig) -> Result {
    let (region, twin) = (rig.region(PAGE, FULL)?, imported(rig)?);
    let mut link = twin.link()?;
    link.remote = twin.pd.import_mr(&region)?;
    assert_eq!(
        (link.remote.lkey(), link.remote.at(0).rkey),
        (region.lkey(), region.at(0).rkey)
    );
    link.check_alive();
    Ok(())
}

fn import_leaves_the_original(rig: &Rig) -> Result {
    let link = rig.link()?;
    drop(imported(rig)?.pd.import_mr(&link.remote)?);
    link.check_alive();
    Ok(())
}

/// A connection works across contexts, and a local key does not.
fn between_contexts(rig: &Rig) -> Result {
    let other = Rig::open(&rig.context.name(), rig.kind)?.unconnected(Setup::default())?;
    let mut link = rig.unconnected(Setup::default())?;
    (link.responder, link.recv_cq, link.remote) = (other.responder, other.recv_cq, other.remote);
    link.connect()?;
    link.check_alive();
    link.perform(Op::Send, other.local.sge(0, 8), Status::LOC_PROT_ERR);
    Ok(())
}
