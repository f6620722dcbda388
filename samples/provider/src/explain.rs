// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The explanations of failed verbs that `FERRO_EXPLAIN=1` prints.

#![forbid(unsafe_code)]

mod memory;
mod path;

pub use memory::*;
pub use path::PortTables;

use crate::error::{print_diagnostic, Errno};
use ferro_abi::{
    qp::{Path, QpMask, QpState},
    user::Refusal,
};
use libc::{EBUSY, EFAULT, EINVAL, EIO, ENOMEM, EOPNOTSUPP};
use std::{cell::Cell, env, fmt};

thread_local! {
    /// The error with which the current verb is about to fail, and why.
    static REASON: Cell<Option<(Errno, String)>> = const { Cell::new(None) };
    static LAST_LINE: Cell<String> = const { Cell::new(String::new()) };
}

pub fn is_enabled() -> bool {
    env::var_os("FERRO_EXPLAIN").is_some_and(|value| !value.is_empty() && value != "0")
}

pub fn record(error: Errno, reason: fmt::Arguments<'_>) {
    if is_enabled() {
        // An exiting thread has lost its thread-locals, and gets the generic reason.
        let _ = REASON.try_with(|slot| slot.set(Some((error, reason.to_string()))));
    }
}

/// Prints why a verb has failed.
pub fn report(verb: &str, error: Errno) {
    if is_enabled() {
        let recorded = REASON.try_with(Cell::take).ok().flatten();
        let recorded = recorded
            .filter(|recorded| recorded.0 == error)
            .map(|recorded| recorded.1);
        let reason = recorded.as_deref().unwrap_or(likely_cause(verb, error));
        let line = format!("{verb}: {error}: {reason}");
        let repeats = LAST_LINE.try_with(|last| last.replace(line.clone()) == line);
        // A program may spin on a full queue, or on the CQ of a dead device.
        if repeats != Ok(true) || !matches!(error.0, ENOMEM | EIO) {
            print_diagnostic(format_args!("{line}"));
        }
    }
}

pub fn state(raw: u32) -> QpState {
    QpState::from_raw(raw as u8).unwrap_or(QpState::Error)
}

/// Records why the kernel has refused to create an AH.
pub fn create_ah_failed(
    error: Errno,
    path: &Path,
    tables: impl FnOnce() -> Option<PortTables>,
) -> Errno {
    let is_explained = !matches!(error.0, ENOMEM | EIO) && is_enabled();
    let Some(tables) = is_explained.then(tables).flatten() else {
        return error;
    };
    match tables.diagnose(path, "", error) {
        Some(reason) => error.because(format_args!("{reason}")),
        None if path.destination_lid == 0 && !tables.sizes.is_roce => {
            error.because(format_args!("dlid is 0, but must be 1 to 65535"))
        }
        None => error,
    }
}

/// The usual reasons for which ib_core or the driver fails `verb` with `error`.
fn likely_cause(verb: &str, error: Errno) -> &'static str {
    match (verb.trim_start_matches("ibv_"), error.0) {
        ("poll_cq" | "next_poll", _) => "the CQ's memory has been overwritten",
        (_, EIO) => "the device has failed or has been removed",
        ("dealloc_pd", EBUSY) => {
            "a QP, SRQ, region, window, address handle or parent domain still uses the PD; \
             `rdma resource` lists them"
        }
        ("dealloc_td", EBUSY) => "a parent domain still uses it",
        ("destroy_cq", EBUSY) => "a QP or an XRC SRQ still uses the CQ; destroy that first",
        ("destroy_srq", EBUSY) => "a QP still uses the SRQ; destroy that first",
        ("destroy_qp", EBUSY) => "the QP is still attached to a multicast group",
        ("close_xrcd", EBUSY) => "a QP or an SRQ still uses the domain",
        ("dereg_mr" | "rereg_mr", EBUSY) => "a window is still bound to the region",
        ("rereg_mr", libc::EACCES) => {
            "the pages were pinned for reading; to gain a right to write, name them again with \
             IBV_REREG_MR_CHANGE_TRANSLATION"
        }
        ("rereg_mr", EINVAL) => "a flag is unknown, or a remote right to write lacks LOCAL_WRITE",
        ("create_cq", EINVAL) => "comp_vector must be below num_comp_vectors, and channel open",
        ("resize_cq", EINVAL) => "the CQ holds more completions than the new size",
        ("resize_cq" | "modify_srq", libc::EAGAIN) => "the queue has failed",
        ("create_qp", EINVAL) => "its CQs and SRQ must be of this context, and the SRQ basic",
        ("create_qp", EOPNOTSUPP) => "create_flags may have only BLOCK_SELF_MCAST_LB",
        ("open_qp", EINVAL) => "the domain has no XRC_RECV QP of that number",
        ("create_srq" | "modify_srq", EINVAL) => {
            "srq_limit exceeds max_wr, or max_wr is less than what is posted"
        }
        ("attach_mcast", EINVAL) => {
            "it takes a UD QP past RESET, a multicast GID, and on InfiniBand a LID from 0xc000"
        }
        ("detach_mcast", EINVAL) => "the QP is not attached to that GID and LID",
        ("query_port", EINVAL) => "there is no such port; they count from 1",
        ("alloc_mw", EINVAL) => "the type must be IBV_MW_TYPE_1 or IBV_MW_TYPE_2",
        ("open_xrcd", EINVAL | libc::EAGAIN) => {
            "the file has no domain and O_CREAT is missing, or it has one and O_EXCL is given"
        }
        ("alloc_parent_domain", EINVAL) => {
            "pd must be a plain PD of this context, and allocators need both callbacks"
        }
        (_, ENOMEM) => "the device has no such object left, or memory or `ulimit -l` is used up",
        (_, EOPNOTSUPP) => "the device lacks an option that was asked for",
        _ => "a handle is null, stale or of another context, or comp_mask has an unknown bit",
    }
}

/// One line on why a QP was not modified. `find_cause` finds a value that ib_core refuses.
pub fn modify_qp_failed(
    qp: u32,
    mask: QpMask,
    error: Errno,
    refusal: &Refusal,
    find_cause: impl FnOnce() -> Option<String>,
) -> String {
    let text = refusal.text.split(|&byte| byte == 0).next();
    let reason = match text.unwrap_or_default() {
        [] if matches!(error.0, EIO | ENOMEM | EBUSY | EFAULT) => {
            format!("{error}: the kernel or the device could not carry it out")
        }
        [] => format!(
            "{error}: ib_core or libibverbs refused mask {mask} before the driver saw it; {}",
            (find_cause().filter(|_| error.0 != EOPNOTSUPP))
                .unwrap_or(likely_core_cause(error).into())
        ),
        text => String::from_utf8_lossy(text).replace(char::is_control, " "),
    };
    format!("ibv_modify_qp on QP {qp:#x}: {}", reason.trim_end())
}

fn likely_core_cause(error: Errno) -> &'static str {
    match error.0 {
        EOPNOTSUPP => "they accept only mask bits 0 to 20 and RATE_LIMIT",
        libc::ENODATA => "grh.sgid_index is an empty entry of the GID table, where 0 never is",
        libc::EPERM => "a Q_Key with its top bit set needs CAP_NET_RAW",
        _ => {
            "ah_attr.port_num must be the QP's port or port_num, and alt_ah_attr.port_num must be \
             alt_port_num"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::{EINVAL, EOPNOTSUPP};

    #[test]
    fn the_drivers_text_becomes_one_line() {
        let mut refusal = Refusal::default();
        refusal.text[..14].copy_from_slice(b"missing\nPORT\n\0");
        assert_eq!(
            modify_qp_failed(0x12, QpMask::STATE, EINVAL, &refusal, || None),
            "ibv_modify_qp on QP 0x12: missing PORT"
        );
    }

    #[test]
    fn no_text_points_at_the_core() {
        let (mask, refusal) = (QpMask(0x40_0001), Refusal::default());
        let line = modify_qp_failed(2, mask, EOPNOTSUPP, &refusal, || None);
        assert!(line.contains("mask STATE|0x400000 before the driver saw it"));
        assert!(line.contains("os error 95") && line.contains("bits 0 to 20"));
    }
}
