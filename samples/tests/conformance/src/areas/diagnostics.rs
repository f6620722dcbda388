// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What Ferro shows of `ibv_modify_qp`: the masks in `rdma`, and the reasons for a refusal.

use super::{mask::prepare, prelude::*};
use crate::runner::{finish, spawn};
use std::{env, process::Command};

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
fn resource(rig: &Rig, qp: &Qp) -> Result<Vec<String>> {
    let output = Command::new("rdma")
        .args(["res", "show", "qp", "-dd"])
        .output()?;
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout)?;
    let (device, number) = (
        format!("{}/", rig.context.name()),
        format!(" lqpn {} ", qp.number()),
    );
    let entry = text
        .split("link ")
        .find(|entry| entry.starts_with(&device) && entry.contains(&number));
    let entry = entry.ok_or_else(|| format!("no{number}in:\n{text}"))?;
    Ok(entry.split_whitespace().map(str::to_owned).collect())
}

/// The user's and the core's mask, and whether a refusal is shown.
fn shown(rig: &Rig, qp: &Qp) -> Result<(Mask, Mask, bool)> {
    let words = resource(rig, qp)?;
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

fn rdma_shows_masks(rig: &Rig) -> Result {
    rig.require_ferro()?;
    let link = rig.unconnected(Setup::default())?;
    for (qp, state) in [(&link.requester, State::RTR), (&link.responder, State::RTS)] {
        let (full, minimal) = (
            Mask::required(QpType::RC, state),
            Mask::required(qp.kind(), state),
        );
        for mask in [full, minimal] {
            prepare(qp, link.attr, state)?;
            qp.modify(link.attr.to(state), mask)?;
            assert_eq!(shown(rig, qp)?, (mask, minimal, false));
        }
    }
    Ok(())
}

fn rdma_shows_refusal(rig: &Rig) -> Result {
    rig.require_ferro()?;
    let link = rig.unconnected(Setup::default())?;
    let (qp, attr) = (&link.requester, link.attr.to(State::RTR));
    let (full, minimal) = (
        Mask::required(QpType::RC, State::RTR),
        Mask::required(qp.kind(), State::RTR),
    );
    prepare(qp, attr, State::RTR)?;
    refused(
        qp.modify(
            QpAttr {
                min_rnr_timer: 32,
                ..attr
            },
            full,
        ),
        EINVAL,
    );
    assert_eq!(shown(rig, qp)?, (full, minimal, true));
    qp.modify(attr, full)?;
    assert_eq!(shown(rig, qp)?, (full, minimal, false));
    Ok(())
}

/// What a new process prints when it makes `calls` on an unconnected link.
fn printed(rig: &Rig, explain: bool, calls: impl FnOnce(&Link) -> Result) -> Result<String> {
    rig.require_ferro()?;
    let child = spawn(|| {
        match explain {
            true => env::set_var("FERRO_EXPLAIN", "1"),
            false => env::remove_var("FERRO_EXPLAIN"),
        }
        calls(&Rig::open(&rig.context.name(), rig.kind)?.unconnected(Setup::default())?)
    })?;
    finish(child, deadline())
}

/// Expects `text` to name both states, and exactly the attributes in `culprits`.
#[track_caller]
fn expect_explanation(text: &str, from: State, to: State, culprits: Mask) {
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
    assert_eq!(named - Mask::STATE, culprits, "in {text:?}");
}

/// Asks for RTR with two attributes missing, one unexpected and one out of range.
fn bad_move_to_rtr(link: &Link) -> Result {
    prepare(&link.responder, link.attr, State::RTR)?;
    let mask =
        (Mask::required(QpType::RC, State::RTR) - Mask::RQ_PSN - Mask::DEST_QPN) | Mask::QKEY;
    let attr = QpAttr {
        min_rnr_timer: 32,
        ..link.attr
    };
    refused(link.responder.modify(attr.to(State::RTR), mask), EINVAL);
    Ok(())
}

fn explains_each_attribute(rig: &Rig) -> Result {
    let text = printed(rig, true, bad_move_to_rtr)?;
    let culprits = Mask::RQ_PSN | Mask::DEST_QPN | Mask::QKEY | Mask::MIN_RNR_TIMER;
    expect_explanation(&text, State::INIT, State::RTR, culprits);
    assert!(
        text.contains("min_rnr_timer is 32, but must be 0 to 31"),
        "{text}"
    );
    Ok(())
}

fn explains_stripped_attributes(rig: &Rig) -> Result {
    let text = printed(rig, true, |link| {
        prepare(&link.responder, link.attr, State::RTS)?;
        let attr = QpAttr {
            retry_cnt: 8,
            rnr_retry: 8,
            ..link.attr
        };
        refused(
            link.responder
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

fn explains_missing_transition(rig: &Rig) -> Result {
    let text = printed(rig, true, |link| {
        refused(link.requester.set_state(State::RTS), EINVAL);
        Ok(())
    })?;
    expect_explanation(&text, State::RESET, State::RTS, Mask::empty());
    Ok(())
}

fn explains_the_cores_refusals(rig: &Rig) -> Result {
    let text = printed(rig, true, |link| {
        let attr = QpAttr {
            port_num: 9,
            ..link.attr
        };
        let mask = Mask::required(QpType::RC, State::INIT);
        refused(link.requester.modify(attr.to(State::INIT), mask), EINVAL);
        let pd = Context::open(Some(&rig.context.name()))?.alloc_pd()?;
        refused(
            pd.create_ah(Path {
                sl: 16,
                ..link.attr.ah_attr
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

fn explains_lost_completions(rig: &Rig) -> Result {
    let text = printed(rig, true, |link| {
        link.connect()?;
        link.receive(1)?;
        link.send(8);
        Ok(link.responder.set_state(State::RESET)?)
    })?;
    assert!(text.contains("unpolled, and 1 went with it"), "{text}");
    Ok(())
}

fn silent_unless_asked(rig: &Rig) -> Result {
    assert_eq!(printed(rig, false, bad_move_to_rtr)?, "");
    assert_eq!(printed(rig, true, Link::connect)?, "");
    Ok(())
}
