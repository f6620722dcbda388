// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Which patch has what. As is usual for RDMA, a part's files come first and its Kbuild last.

use crate::{edits::*, mail::Author, sources::Sources, tree::Change, uapi};
use anyhow::Result;

const RUST: &str = "drivers/infiniband/rust/";
const FERRO: &str = "drivers/infiniband/hw/ferro/";
const ABI: &str = "include/ferro/";

pub const COVER_SUBJECT: &str = "RDMA: Add a Rust abstraction and the Ferro driver";
pub const COVER_LETTER: &str = "\
This adds a Rust abstraction over ib_core, a sample driver that needs no
hardware, and the driver of Ferro, an InfiniBand and RoCEv2 HCA that is
emulated for QEMU. The first patch stands alone.

The abstraction covers channel adapters. The verbs of user space are safe
traits, and those of kernel consumers are one unsafe trait.

Ferro uses a PCI id from QEMU's range for experiments, and
RDMA_DRIVER_UNKNOWN. Both need to be assigned before it is merged.
";

pub struct Patch {
    pub subject: &'static str,
    pub description: &'static str,
    pub changes: Vec<Change>,
}

pub fn patches(mut sources: Sources, author: &Author) -> Result<Vec<Patch>> {
    let mut patches = vec![Patch {
        subject: "RDMA/uverbs: Tell drivers the mask that the user set",
        description: "\
modify_qp() changes the attribute mask before a driver sees it. It strips
from an XRC QP the attributes of the half of a connection that the QP
lacks, and adds IB_QP_PORT to a new address vector. The values of the
stripped attributes still reach the driver, which cannot tell whether they
were set, and so can neither check them nor say what a request got wrong.

Pass the original mask in ib_qp_attr. The mask argument stays as it is, so
no existing driver is affected.",
        changes: user_mask(),
    }];
    patches.extend(abstraction(&mut sources, author)?);
    patches.extend(driver(&mut sources, author)?);
    sources.finish().map(|()| patches)
}

fn abstraction(sources: &mut Sources, author: &Author) -> Result<Vec<Patch>> {
    Ok(vec![
        Patch {
            subject: "RDMA/rust: Add bindings and helpers",
            description: "\
Generate bindings for include/rdma on top of those of the kernel crate.
They are a crate of their own because ib_core can be a module.

Also wrap a few primitives that verbs drivers need and that the kernel
crate lacks: a semaphore, a completion with a timeout, periodic work that
can be cancelled, and debugfs files that may stay open past rmmod.",
            changes: joined(
                [maintainers(
                    "INFINIBAND RUST ABSTRACTION",
                    &["INFINIBAND SUBSYSTEM"],
                    author,
                    &[RUST],
                )],
                add(
                    sources,
                    RUST,
                    &[
                        "rdma_sys.rs",
                        "helpers.c",
                        "known-types.awk",
                        "macros.rs",
                        "support",
                    ],
                )?,
            ),
        },
        Patch {
            subject: "RDMA/rust: Add devices, ports and contexts",
            description: "\
A driver implements Driver and registers it. ib_core allocates most
objects with room for the driver's data, so that data is initialized in
place and dropped in place, and drivers only ever borrow it. Events go
through handles that stop working before their object is freed.

A verb that a driver omits leaves a null slot in ib_device_ops. A RoCE port
is bound to its netdev here, so that no driver holds a reference to one.",
            changes: add(
                sources,
                RUST,
                &[
                    "rdma.rs",
                    "object.rs",
                    "verbs.rs",
                    "device.rs",
                    "registration.rs",
                    "port.rs",
                    "roce",
                    "event.rs",
                    "context.rs",
                    "udata.rs",
                    "mmap.rs",
                    "stats.rs",
                    "sysfs.rs",
                ],
            )?,
        },
        Patch {
            subject: "RDMA/rust: Add domains, memory regions and address handles",
            description: "\
Add PDs, XRC domains, regions with their pinned memory, windows and
address handles. All but PDs are optional for a driver.",
            changes: add(
                sources,
                RUST,
                &["pd.rs", "xrcd.rs", "mr.rs", "umem.rs", "mw.rs", "ah.rs"],
            )?,
        },
        Patch {
            subject: "RDMA/rust: Add on-demand paging, dma-bufs and device memory",
            description: "\
For on-demand paging a driver only reports its device's faults, and maps
and unmaps pages when asked. Faulting, DMA mapping, MMU notifiers and
prefetching are common code. It uses HMM directly, with a sparse table, so
that explicit and implicit regions are the same and cost nothing until
they are touched.

A dma-buf is pinned, and its exporter may revoke it. Device memory has one
method of the driver's own, for a device that cannot map it.",
            changes: add(sources, RUST, &["odp", "dmabuf.rs", "dm.rs"])?,
        },
        Patch {
            subject: "RDMA/rust: Add CQs, SRQs and QPs",
            description: "\
Add the queues as user space sees them. Modifying a QP gives the driver
both the mask that the caller set and the one that the core made of it.",
            changes: add(
                sources,
                RUST,
                &["cq.rs", "srq.rs", "qp", "restrack.rs", "counter_set.rs"],
            )?,
        },
        Patch {
            subject: "RDMA/rust: Add the verbs of kernel consumers",
            description: "\
Consumers in the kernel keep pointers in the ids of their requests and
free memory as completions arrive. Types cannot make a device complete the
right request at the right time, so posting and polling are an optional
unsafe trait with a stated contract. Without it, a driver serves user
space alone and needs no unsafe code.",
            changes: add(sources, RUST, &["kernel_verbs"])?,
        },
        Patch {
            subject: "RDMA/rust: Build the abstraction as ib_rust",
            description: "\
Build the crates as one module, which exports their symbols to drivers.
Kbuild knows nothing of dependencies between crates, so the directory is
built before those of the drivers.",
            changes: joined(build_abstraction(), add(sources, RUST, &[""])?),
        },
        Patch {
            subject: "samples: rust: Add an RDMA verbs driver",
            description: "\
The driver needs no hardware and has no unsafe code. It registers a device
on which programs can create PDs, CQs and QPs.",
            changes: sample(sources)?,
        },
    ])
}

fn driver(sources: &mut Sources, author: &Author) -> Result<Vec<Patch>> {
    Ok(vec![
        Patch {
            subject: "RDMA/ferro: Add the device and user ABIs",
            description: "\
Ferro is an InfiniBand and RoCEv2 HCA on PCI Express, emulated for QEMU.
Define its registers, commands and queue entries in a crate that its
libibverbs provider and the emulator share, and add the C header that is
generated from the part between the driver and the provider.",
            changes: joined(
                [
                    maintainers(
                        "FERRO RDMA DRIVER",
                        &["FCOE SUBSYSTEM", "FILE LOCKING"],
                        author,
                        &[FERRO, ABI, uapi::PATH],
                    ),
                    Change::Add {
                        path: uapi::PATH.into(),
                        text: uapi::header(),
                    },
                ],
                add(sources, ABI, &[""])?,
            ),
        },
        Patch {
            subject: "RDMA/ferro: Add probing, commands and events",
            description: "\
Up to eight commands are in flight. A device that stops answering is reset
and loses bus mastering before any memory that it knows is reused.",
            changes: add(
                sources,
                FERRO,
                &[
                    "ferro_main.rs",
                    "registers.rs",
                    "commands",
                    "control.rs",
                    "dma.rs",
                    "hca.rs",
                    "events.rs",
                    "listeners.rs",
                    "health.rs",
                    "debugfs.rs",
                    "numbering.rs",
                ],
            )?,
        },
        Patch {
            subject: "RDMA/ferro: Add queue pairs",
            description: "\
RC, UC, UD and XRC are supported. A modification is validated against the
mask exactly as its caller set it, and a refusal comes with its reason.",
            changes: add(sources, FERRO, &["qp"])?,
        },
        Patch {
            subject: "RDMA/ferro: Add the verbs of kernel consumers",
            description: "\
Request ids stay in the driver, and what the device sends back is checked
against those that are outstanding. The queues of a dead device are
flushed by the driver, so that consumers can still drain them.",
            changes: add(sources, FERRO, &["kernel_verbs", "consumer_tests"])?,
        },
        Patch {
            subject: "RDMA/ferro: Add the other verbs and build the driver",
            description: "\
Add ports, contexts, memory regions and windows, device memory, address
handles, CQs, SRQs and counter sets. Programs allocate their rings, and
post and poll without the kernel.",
            changes: joined(build_driver(), add(sources, FERRO, &[""])?),
        },
    ])
}

/// Adds the files of a directory whose names start so, unless an earlier patch has.
fn add(sources: &mut Sources, directory: &str, starts: &[&str]) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for start in starts {
        let files = sources.take(&format!("{directory}{start}"))?.into_iter();
        changes.extend(files.map(|(path, text)| Change::Add { path, text }));
    }
    Ok(changes)
}

fn joined(first: impl IntoIterator<Item = Change>, rest: Vec<Change>) -> Vec<Change> {
    first.into_iter().chain(rest).collect()
}
