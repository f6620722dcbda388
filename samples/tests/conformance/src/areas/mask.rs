// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Which masks and values `ibv_modify_qp` takes, and that a refusal changes nothing.

use super::prelude::*;

tests! {
    rc_style_masks: XRC,
    values_come_back: CONNECTED,
    stripped_values_come_back: XRC,
    stripped_values_out_of_range: XRC,
    values_out_of_range: RELIABLE,
    each_required_attribute: EVERY,
    unexpected_attributes: EVERY,
    skipped_states: EVERY,
    refusal_keeps_valid_values: RELIABLE,
    rate_limit: RELIABLE,
    current_state: RELIABLE,
}

const WAY_UP: [State; 3] = [State::INIT, State::RTR, State::RTS];

/// Makes `state` the next step for `qp`, whatever state it is in.
pub fn prepare(qp: &Qp, attr: QpAttr, state: State) -> Result {
    qp.set_state(State::RESET)?;
    Ok(qp.bring_up(attr, State(state.0 - 1))?)
}

#[track_caller]
fn expect_refusal(qp: &Qp, attr: QpAttr, mask: Mask, errno: i32) {
    let _case = Case::new((qp.kind(), attr.state, mask));
    let before = qp.query().unwrap();
    refused(qp.modify(attr, mask), errno);
    assert_eq!(
        qp.query().unwrap(),
        before,
        "a refused call changed the queue pair"
    );
}

fn ends(link: &Link) -> [(&Qp, QpAttr); 2] {
    [
        (&link.requester, link.requester_attr()),
        (&link.responder, link.responder_attr()),
    ]
}

/// Tells every value from its neighbours and from zero.
fn distinct(attr: &mut QpAttr) {
    attr.max_rd_atomic = 2;
    attr.max_dest_rd_atomic = 8;
    attr.min_rnr_timer = 13;
    attr.retry_cnt = 5;
    attr.rnr_retry = 6;
    attr.timeout = 19;
    attr.path_mtu = 2;
    (attr.sq_psn, attr.rq_psn) = (0xab_cdef, 0xab_cdef);
}

fn connected_in_rc_style(rig: &Rig) -> Result<Link> {
    let mut link = rig.unconnected(Setup::default())?;
    distinct(&mut link.attr);
    for (qp, attr) in ends(&link) {
        for state in WAY_UP {
            qp.modify(attr.to(state), Mask::required(QpType::RC, state))?;
        }
    }
    Ok(link)
}

fn five(attr: QpAttr) -> [u8; 5] {
    [
        attr.max_dest_rd_atomic,
        attr.min_rnr_timer,
        attr.max_rd_atomic,
        attr.retry_cnt,
        attr.rnr_retry,
    ]
}

/// Every other XRC test connects with the minimal masks.
fn rc_style_masks(rig: &Rig) -> Result {
    connected_in_rc_style(rig)?.check_alive();
    Ok(())
}

fn values_come_back(rig: &Rig) -> Result {
    let link = rig.tuned(Setup::default(), distinct)?;
    for (qp, attr) in ends(&link) {
        let common = |attr: QpAttr| {
            (
                attr.state,
                attr.access,
                attr.port_num,
                attr.path_mtu,
                attr.dest_qp_num,
                attr.sq_psn,
                attr.rq_psn,
                attr.ah_attr,
            )
        };
        let found = qp.query()?;
        assert_eq!(common(found), common(attr.to(State::RTS)));
        let own = match qp.kind() {
            QpType::RC => 0..5,
            QpType::XRC_RECV => 0..2,
            QpType::XRC_SEND => 2..5,
            _ => continue,
        };
        assert_eq!(
            (&five(found)[own.clone()], found.timeout),
            (&five(attr)[own], attr.timeout)
        );
    }
    Ok(())
}

/// Linux hides two of these from an initiator's driver, and three from a target's.
fn stripped_values_come_back(rig: &Rig) -> Result {
    let link = connected_in_rc_style(rig)?;
    for (qp, attr) in ends(&link) {
        assert_eq!(five(qp.query()?), five(attr), "on {:?}", qp.kind());
    }
    Ok(())
}

/// Each attribute with a range, the step that sets it, and how to give it a value.
type Ranged = (Mask, State, fn(&mut QpAttr, u8));

const STRIPPED_FROM_INITIATOR: [Ranged; 2] = [
    (Mask::MAX_DEST_RD_ATOMIC, State::RTR, |attr, value| {
        attr.max_dest_rd_atomic = value
    }),
    (Mask::MIN_RNR_TIMER, State::RTR, |attr, value| {
        attr.min_rnr_timer = value
    }),
];
const STRIPPED_FROM_TARGET: [Ranged; 3] = [
    (Mask::MAX_QP_RD_ATOMIC, State::RTS, |attr, value| {
        attr.max_rd_atomic = value
    }),
    (Mask::RETRY_CNT, State::RTS, |attr, value| {
        attr.retry_cnt = value
    }),
    (Mask::RNR_RETRY, State::RTS, |attr, value| {
        attr.rnr_retry = value
    }),
];
const NEVER_STRIPPED: [Ranged; 4] = [
    (Mask::PORT, State::INIT, |attr, value| attr.port_num = value),
    (Mask::PATH_MTU, State::RTR, |attr, value| {
        attr.path_mtu = value.into()
    }),
    (Mask::AV, State::RTR, |attr, value| attr.ah_attr.sl = value),
    (Mask::TIMEOUT, State::RTS, |attr, value| {
        attr.timeout = value
    }),
];

/// Expects the highest value of each attribute to be taken, and the next one to be refused.
fn check_ranges(rig: &Rig, (qp, good): (&Qp, QpAttr), attributes: &[Ranged]) -> Result {
    for &(attribute, state, set) in attributes {
        let _case = Case::new(attribute);
        let highest = match attribute {
            Mask::MAX_DEST_RD_ATOMIC => rig.limits.max_qp_rd_atom as u8,
            Mask::MAX_QP_RD_ATOMIC => rig.limits.max_qp_init_rd_atom as u8,
            Mask::PORT => rig.limits.phys_port_cnt,
            Mask::PATH_MTU => rig.context.port(1)?.max_mtu as u8,
            Mask::RETRY_CNT | Mask::RNR_RETRY => 7,
            Mask::AV => 15,
            _ => 31,
        };
        prepare(qp, good, state)?;
        let (mut attr, mask) = (good.to(state), Mask::required(QpType::RC, state));
        set(&mut attr, highest + 1);
        expect_refusal(qp, attr, mask, EINVAL);
        set(&mut attr, highest);
        qp.modify(attr, mask)?;
    }
    Ok(())
}

fn stripped_values_out_of_range(rig: &Rig) -> Result {
    let link = rig.unconnected(Setup::default())?;
    let [initiator, target] = ends(&link);
    check_ranges(rig, initiator, &STRIPPED_FROM_INITIATOR)?;
    check_ranges(rig, target, &STRIPPED_FROM_TARGET)
}

fn values_out_of_range(rig: &Rig) -> Result {
    let link = rig.unconnected(Setup::default())?;
    let [requester, responder] = ends(&link);
    check_ranges(rig, requester, &STRIPPED_FROM_TARGET)?;
    check_ranges(rig, responder, &STRIPPED_FROM_INITIATOR)?;
    check_ranges(rig, requester, &NEVER_STRIPPED)
}

/// Calls `attempt` before each step that each end takes, then expects the link to work.
fn before_each_step(rig: &Rig, attempt: impl Fn(&Qp, QpAttr, Mask)) -> Result {
    let link = rig.unconnected(Setup::default())?;
    for (qp, attr) in ends(&link) {
        for state in WAY_UP {
            let mask = Mask::required(qp.kind(), state);
            attempt(qp, attr.to(state), mask);
            qp.modify(attr.to(state), mask)?;
        }
    }
    link.check_alive();
    Ok(())
}

fn each_required_attribute(rig: &Rig) -> Result {
    before_each_step(rig, |qp, attr, mask| {
        for attribute in mask - Mask::STATE {
            expect_refusal(qp, attr, mask - attribute, EINVAL);
        }
    })
}

fn unexpected_attributes(rig: &Rig) -> Result {
    before_each_step(rig, |qp, attr, mask| {
        let foreign = if qp.kind() == QpType::UD {
            Mask::DEST_QPN
        } else {
            Mask::QKEY
        };
        let untimely = if attr.state == State::RTS {
            Mask::RQ_PSN
        } else {
            Mask::SQ_PSN
        };
        for attribute in [foreign, untimely, Mask::EN_SQD_ASYNC_NOTIFY] {
            expect_refusal(qp, attr, mask | attribute, EINVAL);
        }
    })
}

fn skipped_states(rig: &Rig) -> Result {
    before_each_step(rig, |qp, attr, _| {
        for state in [State(attr.state.0 + 1), State::SQE] {
            expect_refusal(qp, attr.to(state), Mask::required(qp.kind(), state), EINVAL);
        }
    })
}

/// One bad value keeps the good ones beside it from taking effect, on a live connection.
fn refusal_keeps_valid_values(rig: &Rig) -> Result {
    let link = rig.link()?;
    let attr = QpAttr {
        access: Access::empty(),
        min_rnr_timer: 32,
        ..link.attr
    };
    let mask = Mask::STATE | Mask::ACCESS_FLAGS | Mask::MIN_RNR_TIMER;
    expect_refusal(&link.responder, attr.to(State::RTS), mask, EINVAL);
    link.check_alive();
    Ok(())
}

fn rate_limit(rig: &Rig) -> Result {
    require(
        rig.context.query()?.packet_pacing_caps.supported_qpts == 0,
        "the device paces packets",
    )?;
    before_each_step(rig, |qp, attr, mask| {
        expect_refusal(
            qp,
            QpAttr {
                rate_limit: 1000,
                ..attr
            },
            mask | Mask::RATE_LIMIT,
            EOPNOTSUPP,
        );
    })
}

fn current_state(rig: &Rig) -> Result {
    rig.require_cap(DeviceCaps::CURR_QP_STATE_MOD)?;
    let link = rig.unconnected(Setup::default())?;
    link.connect_up_to(State::RTR, State::RTS)?;
    let attr = link.requester_attr().to(State::RTS);
    let mask = Mask::required(rig.kind, State::RTS) | Mask::CUR_STATE;
    expect_refusal(
        &link.requester,
        QpAttr {
            cur_state: State::INIT,
            ..attr
        },
        mask,
        EINVAL,
    );
    link.requester.modify(
        QpAttr {
            cur_state: State::RTR,
            ..attr
        },
        mask,
    )?;
    link.check_alive();
    Ok(())
}
