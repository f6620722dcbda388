// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Which masks and values `ibv_modify_qp` accepts, and that a rejected call changes nothing.

use super::prelude::*;

tests! {
    rc_style_masks: XRC,
    values_come_back: CONNECTED,
    stripped_values_come_back: XRC,
    stripped_values_out_of_range: XRC,
    values_out_of_range: RELIABLE,
    each_required_attribute: ALL_TYPES,
    unexpected_attributes: ALL_TYPES,
    skipped_states: ALL_TYPES,
    refusal_keeps_valid_values: RELIABLE,
    rate_limit: RELIABLE,
    current_state: RELIABLE,
}

const RESET_TO_RTS: [State; 3] = [State::INIT, State::RTR, State::RTS];

/// Puts `qp` in the state just before `state`, whatever state it is in.
pub fn prepare(qp: &Qp, attr: QpAttr, state: State) -> Result {
    qp.set_state(State::RESET)?;
    Ok(qp.bring_up(attr, State(state.0 - 1))?)
}

#[track_caller]
fn expect_refusal(qp: &Qp, attr: QpAttr, mask: Mask, errno: i32) {
    let _case = Case::new((qp.kind(), attr.state, mask));
    let before = qp.query().unwrap();
    expect_errno(qp.modify(attr, mask), errno);
    assert_eq!(
        qp.query().unwrap(),
        before,
        "a refused call changed the queue pair"
    );
}

fn ends(pair: &QpPair) -> [(&Qp, QpAttr); 2] {
    [
        (&pair.requester, pair.requester_attr()),
        (&pair.responder, pair.responder_attr()),
    ]
}

/// Sets the attributes to values that differ from each other and from zero.
fn set_distinct_values(attr: &mut QpAttr) {
    attr.max_rd_atomic = 2;
    attr.max_dest_rd_atomic = 8;
    attr.min_rnr_timer = 13;
    attr.retry_cnt = 5;
    attr.rnr_retry = 6;
    attr.timeout = 19;
    attr.path_mtu = 2;
    (attr.sq_psn, attr.rq_psn) = (0xab_cdef, 0xab_cdef);
}

fn connected_in_rc_style(dev: &Device) -> Result<QpPair> {
    let mut pair = dev.unconnected_pair(Setup::default())?;
    set_distinct_values(&mut pair.attr);
    for (qp, attr) in ends(&pair) {
        for state in RESET_TO_RTS {
            qp.modify(attr.to(state), Mask::required(QpType::RC, state))?;
        }
    }
    Ok(pair)
}

fn strippable_values(attr: QpAttr) -> [u8; 5] {
    [
        attr.max_dest_rd_atomic,
        attr.min_rnr_timer,
        attr.max_rd_atomic,
        attr.retry_cnt,
        attr.rnr_retry,
    ]
}

/// Every other XRC test connects with the minimal masks.
fn rc_style_masks(dev: &Device) -> Result {
    connected_in_rc_style(dev)?.check_traffic();
    Ok(())
}

fn values_come_back(dev: &Device) -> Result {
    let pair = dev.pair_with_attr(Setup::default(), set_distinct_values)?;
    for (qp, attr) in ends(&pair) {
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
            (&strippable_values(found)[own.clone()], found.timeout),
            (&strippable_values(attr)[own], attr.timeout)
        );
    }
    Ok(())
}

/// ib_core strips two of these from the mask of an XRC initiator, and three from a target's.
fn stripped_values_come_back(dev: &Device) -> Result {
    let pair = connected_in_rc_style(dev)?;
    for (qp, attr) in ends(&pair) {
        assert_eq!(
            strippable_values(qp.query()?),
            strippable_values(attr),
            "on {:?}",
            qp.kind()
        );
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

/// Expects the highest value of each attribute to be accepted, and the next to be rejected.
fn check_ranges(dev: &Device, (qp, good): (&Qp, QpAttr), attributes: &[Ranged]) -> Result {
    for &(attribute, state, set) in attributes {
        let _case = Case::new(attribute);
        let highest = match attribute {
            Mask::MAX_DEST_RD_ATOMIC => dev.limits.max_qp_rd_atom as u8,
            Mask::MAX_QP_RD_ATOMIC => dev.limits.max_qp_init_rd_atom as u8,
            Mask::PORT => dev.limits.phys_port_cnt,
            Mask::PATH_MTU => dev.context.port(1)?.max_mtu as u8,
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

fn stripped_values_out_of_range(dev: &Device) -> Result {
    let pair = dev.unconnected_pair(Setup::default())?;
    let [initiator, target] = ends(&pair);
    check_ranges(dev, initiator, &STRIPPED_FROM_INITIATOR)?;
    check_ranges(dev, target, &STRIPPED_FROM_TARGET)
}

fn values_out_of_range(dev: &Device) -> Result {
    let pair = dev.unconnected_pair(Setup::default())?;
    let [requester, responder] = ends(&pair);
    check_ranges(dev, requester, &STRIPPED_FROM_TARGET)?;
    check_ranges(dev, responder, &STRIPPED_FROM_INITIATOR)?;
    check_ranges(dev, requester, &NEVER_STRIPPED)
}

/// Calls `attempt` before each transition of each QP, then checks that the pair works.
fn before_each_step(dev: &Device, attempt: impl Fn(&Qp, QpAttr, Mask)) -> Result {
    let pair = dev.unconnected_pair(Setup::default())?;
    for (qp, attr) in ends(&pair) {
        for state in RESET_TO_RTS {
            let mask = Mask::required(qp.kind(), state);
            attempt(qp, attr.to(state), mask);
            qp.modify(attr.to(state), mask)?;
        }
    }
    pair.check_traffic();
    Ok(())
}

fn each_required_attribute(dev: &Device) -> Result {
    before_each_step(dev, |qp, attr, mask| {
        for attribute in mask - Mask::STATE {
            expect_refusal(qp, attr, mask - attribute, EINVAL);
        }
    })
}

fn unexpected_attributes(dev: &Device) -> Result {
    before_each_step(dev, |qp, attr, mask| {
        let foreign = if qp.kind() == QpType::UD {
            Mask::DEST_QPN
        } else {
            Mask::QKEY
        };
        let wrong_state = if attr.state == State::RTS {
            Mask::RQ_PSN
        } else {
            Mask::SQ_PSN
        };
        for attribute in [foreign, wrong_state, Mask::EN_SQD_ASYNC_NOTIFY] {
            expect_refusal(qp, attr, mask | attribute, EINVAL);
        }
    })
}

fn skipped_states(dev: &Device) -> Result {
    before_each_step(dev, |qp, attr, _| {
        for state in [State(attr.state.0 + 1), State::SQE] {
            expect_refusal(qp, attr.to(state), Mask::required(qp.kind(), state), EINVAL);
        }
    })
}

/// On a live connection, one bad value keeps the call's valid ones from taking effect.
fn refusal_keeps_valid_values(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let attr = QpAttr {
        access: Access::empty(),
        min_rnr_timer: 32,
        ..pair.attr
    };
    let mask = Mask::STATE | Mask::ACCESS_FLAGS | Mask::MIN_RNR_TIMER;
    expect_refusal(&pair.responder, attr.to(State::RTS), mask, EINVAL);
    pair.check_traffic();
    Ok(())
}

fn rate_limit(dev: &Device) -> Result {
    require(
        dev.context.query()?.packet_pacing_caps.supported_qpts == 0,
        "the device paces packets",
    )?;
    before_each_step(dev, |qp, attr, mask| {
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

fn current_state(dev: &Device) -> Result {
    dev.require_cap(DeviceCaps::CURR_QP_STATE_MOD)?;
    let pair = dev.unconnected_pair(Setup::default())?;
    pair.connect_up_to(State::RTR, State::RTS)?;
    let attr = pair.requester_attr().to(State::RTS);
    let mask = Mask::required(dev.kind, State::RTS) | Mask::CUR_STATE;
    expect_refusal(
        &pair.requester,
        QpAttr {
            cur_state: State::INIT,
            ..attr
        },
        mask,
        EINVAL,
    );
    pair.requester.modify(
        QpAttr {
            cur_state: State::RTR,
            ..attr
        },
        mask,
    )?;
    pair.check_traffic();
    Ok(())
}
