// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Which changes of state a QP has, and which attributes each of them takes.
//!
//! The rules are put together from two tables: the attributes that each type of QP has, and the
//! attributes that each change of state takes from a QP that has them.

use crate::qp::{QpMask, QpState, QpType};

macro_rules! mask {
    ($($bit:ident)|*) => {
        QpMask(0 $(| QpMask::$bit.0)*)
    };
}

/// The attributes of one change of state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    /// Must be given.
    pub required: QpMask,
    /// May be given; includes the required ones.
    pub allowed: QpMask,
}

/// The RC attributes of the half of a connection that an XRC QP lacks.
///
/// Programs share one piece of code between RC and XRC, so any modification may carry these. The
/// device checks their range, stores them and returns them from a query.
pub const fn inert(qp_type: QpType) -> QpMask {
    match qp_type {
        QpType::XrcInitiator => mask!(MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER),
        QpType::XrcTarget => mask!(MAX_QP_RD_ATOMIC | RETRY_CNT | RNR_RETRY),
        _ => QpMask::NONE,
    }
}

/// The attributes that affect a QP of this type.
fn attributes(qp_type: QpType) -> QpMask {
    let common = mask!(STATE | CUR_STATE | EN_SQD_ASYNC_NOTIFY | PKEY_INDEX | SQ_PSN);
    let connected =
        mask!(PORT | ACCESS_FLAGS | AV | PATH_MTU | DEST_QPN | RQ_PSN | ALT_PATH | PATH_MIG_STATE);
    let reliable = mask!(
        TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER
    );
    common
        | match qp_type {
            QpType::Smi | QpType::Gsi => mask!(QKEY),
            QpType::Ud => mask!(QKEY | PORT),
            QpType::Uc => connected,
            QpType::Rc | QpType::XrcInitiator | QpType::XrcTarget => {
                connected | reliable.without(inert(qp_type))
            }
        }
}

/// The rule for moving a QP between two states, or `None` if there is no such move.
pub fn rule(qp_type: QpType, from: QpState, to: QpState) -> Option<Rule> {
    use QpState::*;

    let has = attributes(qp_type);
    let reliable = has.contains(QpMask::TIMEOUT);
    let first = mask!(PKEY_INDEX | PORT | QKEY | ACCESS_FLAGS);
    let running =
        mask!(CUR_STATE | QKEY | ACCESS_FLAGS | ALT_PATH | PATH_MIG_STATE | MIN_RNR_TIMER);
    let (required, optional) = match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (mask!(), mask!()),
        (Reset, Init) => (first, mask!()),
        (Init, Init) => (mask!(), first),
        (Init, Rtr) => (
            mask!(AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER),
            mask!(PKEY_INDEX | QKEY | ACCESS_FLAGS | ALT_PATH),
        ),
        (Rtr, Rts) => (
            mask!(SQ_PSN | TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC),
            running,
        ),
        (Rts | Sqd, Rts) => (mask!(), running),
        (Rts, Sqd) => (mask!(), mask!(EN_SQD_ASYNC_NOTIFY)),
        (Sqd, Sqd) => (
            mask!(),
            running.without(QpMask::CUR_STATE)
                | mask!(PKEY_INDEX | AV | TIMEOUT | RETRY_CNT | RNR_RETRY)
                | mask!(MAX_QP_RD_ATOMIC | MAX_DEST_RD_ATOMIC)
                | QpMask::PORT.when(reliable),
        ),
        // A failed send puts a reliable QP in the error state, never in SQE.
        (Sqe, Rts) => (
            mask!(),
            mask!(CUR_STATE | QKEY | ACCESS_FLAGS).when(!reliable),
        ),
        _ => return None,
    };
    Some(Rule {
        required: required & has,
        allowed: (required | optional | QpMask::STATE) & has,
    })
}
