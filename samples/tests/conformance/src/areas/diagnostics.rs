// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What Ferro shows of `ibv_modify_qp`: the masks in `rdma`, and the reasons for a refusal.

use super::{mask::prepare, prelude::*};
use crate::{
    rdma_tool::rdma,
    runner::{finish, spawn},
};
use std::env;

tests! {
    rdma_shows_masks: XRC,
    rdma_shows_refusal: XRC,
    explains_each_attribute: RELIABLE,
    explains_stripped_attributes: XRC,
    explains_missing_transition,
    explains_the_cores_refusals,
    explains_lost_completions,
    silent_unless_asked,
}

/// The words that `rdma res show qp -dd` prints about `qp`.
fn resource(dev: &Device, qp: &Qp) -> Result<Vec<String>> {
    let text = rdma("res show qp -dd")?;
    let (device, number) = (
        format!("{}/", dev.context.name()),
        format!(" lqpn {} ", qp.number()),
    );
    let entry = text
        .split("link ")
        .find(|entry| entry.starts_with(&device) && entry.contains(&number));
    let entry = entry.ok_or_else(|| format!("no{number}in:\n{text}"))?;
    Ok(entry.split_whitespace().map(str::to_owned).collect())
}

/// The user's mask, ib_core's mask, and whether a refusal is shown.
fn shown(dev: &Device, qp: &Qp) -> Result<(Mask, Mask, bool)> {
    let words = resource(dev, qp)?;
    let mask = |key: &str| -> Result<Mask> {
        let value = words
            .iter()
            .skip_while(|word| *word != key)
            .nth(1)
            .ok_or_else(|| format!("no {key} in {words:?}"))?;
        Ok(Mask::from_bits_retain(u32::from_str_radix(
            value.trim_start_matches("0x"),
            16,
        )?))
    };
    Ok((
        mask("drv_user_mask")?,
        mask("drv_core_mask")?,
        words.iter().any(|word| word == "drv_refused"),
    ))
}

fn rdma_shows_masks(dev: &Device) -> Result {
    dev.require_ferro()?;
    let pair = dev.unconnected_pair(Setup::default())?;
    for (qp, state) in [(&pair.requester, State::RTR), (&pair.responder, State::RTS)] {
        let (full, minimal) = (
            Mask::required(QpType::RC, state),
            Mask::required(qp.kind(), state),
        );
        for mask in [full, minimal] {
            prepare(qp, pair.attr, state)?;
            qp.modify(pair.attr.to(state), mask)?;
            assert_eq!(shown(dev, qp)?, (mask, minimal, false));
        }
    }
    Ok(())
}

fn rdma_shows_refusal(dev: &Device) -> Result {
    dev.require_ferro()?;
    let pair = dev.unconnected_pair(Setup::default())?;
    let (qp, attr) = (&pair.requester, pair.attr.to(State::RTR));
    let (full, minimal) = (
        Mask::required(QpType::RC, State::RTR),
        Mask::required(qp.kind(), State::RTR),
    );
    prepare(qp, attr, State::RTR)?;
    expect_errno(
        qp.modify(
            QpAttr {
                min_rnr_timer: 32,
                ..attr
            },
            full,
        ),
        EINVAL,
    );
    assert_eq!(shown(dev, qp)?, (full, minimal, true));
    qp.modify(attr, full)?;
    assert_eq!(shown(dev, qp)?, (full, minimal, false));
    Ok(())
}

/// What a new process prints when it makes `calls` on an unconnected QP pair.
pub fn printed(
    dev: &Device,
    explain: bool,
    calls: impl FnOnce(&QpPair) -> Result,
) -> Result<String> {
    dev.require_ferro()?;
    let child = spawn(|| {
        match explain {
            true => env::set_var("FERRO_EXPLAIN", "1"),
            false => env::remove_var("FERRO_EXPLAIN"),
        }
        calls(&Device::open(&dev.context.name(), dev.kind)?.unconnected_pair(Setup::default())?)
    })?;
    finish(child, deadline())
}

/// Expects `text` to name both states, and exactly the attributes in `expected`.
#[track_caller]
fn expect_explanation(text: &str, from: State, to: State, expected: Mask) {
    let words: Vec<_> = text
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .collect();
    for state in [from, to] {
        assert!(
            words.contains(&format!("{state:?}").as_str()),
            "no {state:?} in {text:?}"
        );
    }
    let named: Mask = words
        .iter()
        .filter_map(|word| Mask::from_name(word))
        .collect();
    assert_eq!(named - Mask::STATE, expected, "in {text:?}");
}

/// Asks for RTR with two attributes missing, one unexpected and one out of range.
fn bad_move_to_rtr(pair: &QpPair) -> Result {
    prepare(&pair.responder, pair.attr, State::RTR)?;
    let mask =
        (Mask::required(QpType::RC, State::RTR) - Mask::RQ_PSN - Mask::DEST_QPN) | Mask::QKEY;
    let attr = QpAttr {
        min_rnr_timer: 32,
        ..pair.attr
    };
    expect_errno(pair.responder.modify(attr.to(State::RTR), mask), EINVAL);
    Ok(())
}

fn explains_each_attribute(dev: &Device) -> Result {
    let text = printed(dev, true, bad_move_to_rtr)?;
    let expected = Mask::RQ_PSN | Mask::DEST_QPN | Mask::QKEY | Mask::MIN_RNR_TIMER;
    expect_explanation(&text, State::INIT, State::RTR, expected);
    assert!(
        text.contains("min_rnr_timer is 32, but must be 0 to 31"),
        "{text}"
    );
    Ok(())
}

fn explains_stripped_attributes(dev: &Device) -> Result {
    let text = printed(dev, true, |pair| {
        prepare(&pair.responder, pair.attr, State::RTS)?;
        let attr = QpAttr {
            retry_cnt: 8,
            rnr_retry: 8,
            ..pair.attr
        };
        expect_errno(
            pair.responder
                .modify(attr.to(State::RTS), Mask::required(QpType::RC, State::RTS)),
            EINVAL,
        );
        Ok(())
    })?;
    expect_explanation(
        &text,
        State::RTR,
        State::RTS,
        Mask::RETRY_CNT | Mask::RNR_RETRY,
    );
    Ok(())
}

fn explains_missing_transition(dev: &Device) -> Result {
    let text = printed(dev, true, |pair| {
        expect_errno(pair.requester.set_state(State::RTS), EINVAL);
        Ok(())
    })?;
    expect_explanation(&text, State::RESET, State::RTS, Mask::empty());
    Ok(())
}

fn explains_the_cores_refusals(dev: &Device) -> Result {
    let text = printed(dev, true, |pair| {
        let attr = QpAttr {
            port_num: 9,
            ..pair.attr
        };
        let mask = Mask::required(QpType::RC, State::INIT);
        expect_errno(pair.requester.modify(attr.to(State::INIT), mask), EINVAL);
        let pd = Context::open(Some(&dev.context.name()))?.alloc_pd()?;
        expect_errno(
            pd.create_ah(Path {
                sl: 16,
                ..pair.attr.ah_attr
            }),
            EINVAL,
        );
        Ok(())
    })?;
    for part in [
        "port_num is 9, but must be 1",
        "sl is 16, but must be 0 to 15",
    ] {
        assert!(text.contains(part), "{text}");
    }
    Ok(())
}

fn explains_lost_completions(dev: &Device) -> Result {
    let text = printed(dev, true, |pair| {
        pair.connect()?;
        pair.receive(1)?;
        pair.send(8);
        Ok(pair.responder.set_state(State::RESET)?)
    })?;
    assert!(text.contains("unpolled, and 1 went with it"), "{text}");
    Ok(())
}

fn silent_unless_asked(dev: &Device) -> Result {
    assert_eq!(printed(dev, false, bad_move_to_rtr)?, "");
    assert_eq!(printed(dev, true, QpPair::connect)?, "");
    Ok(())
}
