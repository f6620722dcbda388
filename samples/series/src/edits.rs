// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The changes to files that the kernel already has.

use crate::{mail::Author, sources::Sources, tree::Change};
use anyhow::Result;

fn insert(
    path: &'static str,
    landmarks: &'static [&'static str],
    text: impl Into<String>,
) -> Change {
    Change::Insert {
        path,
        landmarks,
        text: text.into(),
    }
}

pub fn user_mask() -> Vec<Change> {
    vec![
        insert(
            "drivers/infiniband/core/uverbs_cmd.c",
            &["static int modify_qp(", "uobj_get_obj_read"],
            "\tattr->user_attr_mask = cmd->base.attr_mask;\n\n",
        ),
        insert(
            "include/rdma/ib_verbs.h",
            &["struct ib_qp_attr {", "xmit_slave"],
            "\t/* The mask exactly as user space set it. Valid only with udata. */\n\
             \tu32\t\t\tuser_attr_mask;\n",
        ),
    ]
}

/// An entry that goes before the one with the last landmark.
pub fn maintainers(
    title: &str,
    landmarks: &'static [&'static str],
    author: &Author,
    files: &[&str],
) -> Change {
    let mut entry =
        format!("{title}\nM:\t{author}\nL:\tlinux-rdma@vger.kernel.org\nS:\tMaintained\n");
    for file in files {
        entry += &format!("F:\t{file}\n");
    }
    insert("MAINTAINERS", landmarks, entry + "\n")
}

pub fn build_abstraction() -> [Change; 2] {
    [
        insert(
            "drivers/infiniband/Kconfig",
            &["if INFINIBAND_USER_ACCESS ||"],
            "source \"drivers/infiniband/rust/Kconfig\"\n\n",
        ),
        insert(
            "drivers/infiniband/Makefile",
            &["hw/"],
            "obj-$(CONFIG_INFINIBAND_RUST)\t\t+= rust/\n\
             # Rust drivers compile against the metadata of the abstraction.\n\
             $(obj)/hw: $(if $(CONFIG_INFINIBAND_RUST),$(obj)/rust)\n",
        ),
    ]
}

pub fn build_driver() -> [Change; 2] {
    [
        insert(
            "drivers/infiniband/Kconfig",
            &["hw/hfi1/Kconfig"],
            "source \"drivers/infiniband/hw/ferro/Kconfig\"\n",
        ),
        insert(
            "drivers/infiniband/hw/Makefile",
            &["CONFIG_INFINIBAND_IRDMA"],
            "obj-$(CONFIG_INFINIBAND_FERRO)\t\t+= ferro/\n",
        ),
    ]
}

/// The kernel keeps its Rust samples in one directory, with one Kconfig and one Makefile.
pub fn sample(sources: &mut Sources) -> Result<Vec<Change>> {
    let (_, kconfig) = sources.take("samples/rdma/Kconfig")?.remove(0);
    let entry = kconfig.split_once("\n\n").unwrap_or_default().1;
    let (_, text) = sources.take("samples/rdma/rust_rdma_main.rs")?.remove(0);
    Ok(vec![
        insert(
            "Kbuild",
            &["CONFIG_SAMPLES"],
            "# The Rust RDMA sample compiles against metadata from drivers/infiniband.\n\
             $(obj)/samples: $(if $(CONFIG_SAMPLE_RUST_RDMA),$(obj)/drivers)\n",
        ),
        insert(
            "samples/rust/Kconfig",
            &["config SAMPLE_RUST_HOSTPROGS"],
            format!("{entry}\n"),
        ),
        insert(
            "samples/rust/Makefile",
            &["rust_print-y"],
            "obj-$(CONFIG_SAMPLE_RUST_RDMA)\t\t\t+= rust_rdma.o\n\
             rust_rdma-y := rust_rdma_main.o\n\
             RUSTFLAGS_rust_rdma_main.o += -L $(objtree)/drivers/infiniband/rust --extern rdma\n\n",
        ),
        Change::Add {
            path: "samples/rust/rust_rdma_main.rs".into(),
            text,
        },
    ])
}
