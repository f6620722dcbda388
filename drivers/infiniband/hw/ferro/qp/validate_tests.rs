// SPDX-License-Identifier: GPL-2.0

//! Holds the driver's validation against Linux's own table.

use super::{Caller, Proposal, Reason};
use ferro_abi::{
    qp::{Path, QpAttributes, QpMask, QpState, QpType, Tables},
    transition::{inert, rule},
};
use kernel::{prelude::*, str::CString};

const TABLES: Tables = Tables {
    is_roce: false,
    ports: 1,
    pkeys: 1,
    gids: 1,
};

/// A modification in which every value is in range.
fn proposal(caller: Caller, qp_type: QpType, from: QpState, to: QpState, mask: QpMask) -> Proposal {
    let path = Path {
        port: 1,
        ..Default::default()
    };
    let attributes = QpAttributes {
        state: to as u8,
        port: 1,
        path_mtu: 1,
        path,
        alternate_path: path,
        ..Default::default()
    };
    Proposal {
        caller,
        qp_type,
        from,
        assumed_state: from as u8,
        mask,
        attributes,
    }
}

/// What a driver that relies on `ib_modify_qp_is_ok` would do.
fn linux_accepts(proposal: &Proposal) -> Result<bool> {
    let qp_type = (proposal.qp_type as u32).try_into()?;
    let from = (proposal.from as u32).try_into()?;
    let requested = u32::from(proposal.attributes.state).try_into()?;
    let requested = proposal.mask.contains(QpMask::STATE).then_some(requested);
    let mask = rdma::qp::QpMask(proposal.mask.0);
    let mask = match proposal.caller {
        Caller::User => rdma::qp::mask_after_uverbs(mask, qp_type, requested),
        Caller::Kernel => mask,
    };
    Ok(rdma::qp::core_accepts(
        qp_type,
        from,
        requested.unwrap_or(from),
        mask,
    ))
}

/// Compares the verdicts on every type and pair of states, for the required set and for the
/// largest legal one, each as it is and with every bit flipped. Returns how many differ, and how
/// many are acceptances.
fn compare(caller: Caller) -> Result<(u32, u32)> {
    let (mut differences, mut accepted) = (0, 0);
    let states = || QpState::ALL.iter().copied();
    for &qp_type in QpType::ALL {
        for (from, to) in states().flat_map(|from| states().map(move |to| (from, to))) {
            let bases = rule(qp_type, from, to)
                .map_or([QpMask::NONE; 2], |rule| [rule.required, rule.allowed]);
            let flips = || (0..=u32::BITS).map(|place| 1u32.checked_shl(place).unwrap_or(0));
            for mask in bases
                .iter()
                .flat_map(|base| flips().map(|flip| QpMask((*base | QpMask::STATE).0 ^ flip)))
            {
                let proposal = proposal(caller, qp_type, from, to, mask);
                let expected = match linux_accepts(&proposal)? {
                    _ if mask.contains(QpMask::RATE_LIMIT) => Err(EOPNOTSUPP),
                    true => Ok(()),
                    false => Err(EINVAL),
                };
                let verdict = proposal
                    .validate(TABLES)
                    .map(drop)
                    .map_err(|refusal| refusal.errno());
                if verdict != expected {
                    pr_err!(
                        "{:?} {:?} {:?} to {:?} with {:#x}: {:?}\n",
                        caller,
                        qp_type,
                        from,
                        to,
                        mask.0,
                        verdict
                    );
                    differences += 1;
                }
                accepted += u32::from(verdict.is_ok());
            }
        }
    }
    Ok((differences, accepted))
}

fn reason(proposal: &Proposal) -> Result<CString> {
    let refusal = proposal.validate(TABLES).err().ok_or(EINVAL)?;
    let reason = Reason {
        refusal,
        proposal: *proposal,
        tables: TABLES,
    };
    CString::try_from_fmt(format_args!("{reason}"))
}

#[kunit_tests(ferro_modify_qp)]
mod suite {
    use super::*;

    #[test]
    fn verdicts_are_those_of_linux() -> Result {
        let (user, kernel) = (compare(Caller::User)?, compare(Caller::Kernel)?);
        assert_eq!((user.0, kernel.0), (0, 0));
        assert!(user.1 > kernel.1 && kernel.1 > 0);
        Ok(())
    }

    #[test]
    fn the_values_that_uverbs_strips_are_checked() {
        for qp_type in [QpType::XrcInitiator, QpType::XrcTarget] {
            let mut proposal = proposal(
                Caller::User,
                qp_type,
                QpState::Rts,
                QpState::Rts,
                inert(qp_type),
            );
            let set = |attributes: &mut QpAttributes, past: u8| {
                (attributes.max_reads_in, attributes.max_reads_out) = (16 + past, 16 + past);
                (attributes.retry_count, attributes.rnr_retry) = (7 + past, 7 + past);
                attributes.min_rnr_timer = 31 + past;
            };
            set(&mut proposal.attributes, 0);
            assert_eq!(proposal.validate(TABLES), Ok(QpState::Rts));
            set(&mut proposal.attributes, 1);
            assert_eq!(
                proposal
                    .validate(TABLES)
                    .map_err(|refusal| refusal.out_of_range),
                Err(inert(qp_type))
            );
        }
    }

    #[test]
    fn a_path_on_roce_needs_a_grh() {
        let mask =
            QpMask::STATE | QpMask::AV | QpMask::PATH_MTU | QpMask::RQ_PSN | QpMask::DEST_QPN;
        let mut proposal = proposal(
            Caller::Kernel,
            QpType::Uc,
            QpState::Init,
            QpState::Rtr,
            mask,
        );
        let tables = Tables {
            is_roce: true,
            ..TABLES
        };
        let verdict = proposal.validate(tables);
        assert_eq!(
            verdict.map_err(|refusal| refusal.out_of_range),
            Err(QpMask::AV)
        );
        proposal.attributes.path.global = 1;
        assert_eq!(proposal.validate(tables), Ok(QpState::Rtr));
    }

    #[test]
    fn a_refusal_names_every_fault() -> Result {
        let mask = QpMask::STATE
            | QpMask::AV
            | QpMask::PATH_MTU
            | QpMask::RQ_PSN
            | QpMask::QKEY
            | QpMask::MIN_RNR_TIMER;
        let mut faulty = proposal(Caller::User, QpType::Rc, QpState::Init, QpState::Rtr, mask);
        faulty.attributes.min_rnr_timer = 32;
        let expected = c"RC INIT -> RTR: missing MAX_DEST_RD_ATOMIC|DEST_QPN; unexpected QKEY; \
            out of range MIN_RNR_TIMER: min_rnr_timer is 32, but must be 0 to 31";
        assert!(*reason(&faulty)? == *expected);

        let skipping = proposal(
            Caller::User,
            QpType::Ud,
            QpState::Reset,
            QpState::Rts,
            QpMask::STATE,
        );
        assert!(*reason(&skipping)? == *c"UD RESET -> RTS: no such transition");
        Ok(())
    }
}
