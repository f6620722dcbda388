// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The reasons that `FERRO_EXPLAIN=1` asks for.

#![forbid(unsafe_code)]

use crate::error::Errno;
use ferro_abi::{qp::QpMask, user::Refusal};
use std::env;

pub fn is_wanted() -> bool {
    env::var_os("FERRO_EXPLAIN").is_some_and(|value| !value.is_empty() && value != "0")
}

/// One line on why a QP was not modified.
pub fn refused_modify(qp: u32, mask: QpMask, error: Errno, refusal: &Refusal) -> String {
    let text = refusal.text.split(|&byte| byte == 0).next();
    let reason = match text.unwrap_or_default() {
        [] => format!(
            "{error}: ib_core or libibverbs refused mask {mask} before the driver saw it; {}",
            causes_in_core(error)
        ),
        text => String::from_utf8_lossy(text).replace(char::is_control, " "),
    };
    format!("ibv_modify_qp on QP {qp:#x}: {}", reason.trim_end())
}

fn causes_in_core(error: Errno) -> &'static str {
    match error.0 {
        libc::EOPNOTSUPP => "they accept only mask bits 0 to 20 and RATE_LIMIT",
        libc::EPERM => "a Q_Key with its top bit set needs CAP_NET_RAW",
        libc::EIO => "the device has been removed",
        libc::ENOMEM => "the kernel is out of memory",
        _ => {
            "they check that qp_state and cur_qp_state are states, that port_num, \
             ah_attr.port_num and the alternate ports exist and agree with each other and with \
             the QP's port, and that a GRH's sgid_index names a GID"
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
            refused_modify(0x12, QpMask::STATE, EINVAL, &refusal),
            "ibv_modify_qp on QP 0x12: missing PORT"
        );
    }

    #[test]
    fn no_text_points_at_the_core() {
        let line = refused_modify(2, QpMask(0x40_0001), EOPNOTSUPP, &Refusal::default());
        assert!(line.contains("mask STATE|0x400000 before the driver saw it"));
        assert!(line.contains("os error 95") && line.contains("bits 0 to 20"));
    }
}
