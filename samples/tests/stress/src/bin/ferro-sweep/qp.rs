// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Queue pairs: their creation, each step between their states, and multicast.

use crate::{trial::Trial, verb, Verb};
use anyhow::{ensure, Result};
use ferro_stress::loopback::{Loopback, GROUP, GROUP_LID, QKEY};
use ferro_verbs::{Destination, Mask, Qp, QpAttr, QpType, Srq, State};

const MULTICAST_QPN: u32 = 0xff_ffff;

const KINDS: [(&str, QpType); 5] = [
    ("rc", QpType::RC),
    ("uc", QpType::UC),
    ("ud", QpType::UD),
    ("xrc-send", QpType::XRC_SEND),
    ("xrc-recv", QpType::XRC_RECV),
];

pub fn verbs() -> Vec<Verb> {
    let mut verbs = Vec::new();
    for (name, kind) in KINDS {
        verbs.push(verb(&format!("qp/{name}"), move |loopback, trial| {
            Connection::new(loopback, kind, Some(trial))?.check_traffic(loopback)
        }));
        let mut steps = vec![
            (State::RESET, State::INIT),
            (State::INIT, State::RTR),
            (State::RTR, State::RTS),
        ];
        // The driver takes the other steps in the same way for every type.
        if kind == QpType::RC {
            steps.extend([
                (State::RTS, State::RTS),
                (State::RTS, State::SQD),
                (State::SQD, State::RTS),
                (State::RTS, State::ERR),
                (State::RTS, State::RESET),
            ]);
        }
        for (from, to) in steps {
            let name = format!("modify/{name}/{from:?}-{to:?}").to_lowercase();
            verbs.push(Verb {
                reports_commands: !matches!(to, State::ERR | State::RESET),
                ..verb(&name, move |loopback, trial| {
                    modify(loopback, trial, kind, from, to)
                })
            });
        }
    }
    verbs.extend([
        verb("qp/open", open).without_commands(),
        verb("multicast/attach", attach),
        verb("multicast/detach", detach).without_commands(),
    ]);
    verbs
}

/// A QP connected to itself, or the two ends of an XRC connection.
pub struct Connection {
    sender: Qp,
    target: Option<(Qp, Srq)>,
}

impl Connection {
    pub fn xrc(sender: Qp, target: Qp, srq: Srq) -> Self {
        let target = Some((target, srq));
        Self { sender, target }
    }

    /// The QP of type `kind` is created through the trial, if there is one.
    fn new(loopback: &Loopback, kind: QpType, trial: Option<&Trial>) -> Result<Self> {
        let create = |wanted, call: &dyn Fn() -> ferro_verbs::Result<Qp>| match trial {
            Some(trial) if wanted == kind => trial.create(call),
            _ => Ok(call()?),
        };
        let sender = |kind| create(kind, &|| loopback.pd.create_qp(loopback.init(kind)));
        if !matches!(kind, QpType::XRC_SEND | QpType::XRC_RECV) {
            let (sender, target) = (sender(kind)?, None);
            return Ok(Self { sender, target });
        }
        let xrcd = loopback.context.private_xrcd()?;
        let srq = loopback.pd.create_xrc_srq(&xrcd, &loopback.cq, 4, 1)?;
        let target = create(QpType::XRC_RECV, &|| xrcd.create_target())?;
        Ok(Self::xrc(sender(QpType::XRC_SEND)?, target, srq))
    }

    /// Each QP, with the attributes that connect it.
    fn ends(&self, loopback: &Loopback) -> Vec<(&Qp, QpAttr)> {
        let peer = self.target.as_ref().map(|(target, _)| target);
        let mut ends = vec![(&self.sender, loopback.towards(peer.unwrap_or(&self.sender)))];
        ends.extend(peer.map(|target| (target, loopback.towards(&self.sender))));
        ends
    }

    /// Brings the QPs from wherever they are to RTS, and sends a message.
    pub fn check_traffic(&self, loopback: &Loopback) -> Result<()> {
        for (qp, attr) in self.ends(loopback) {
            let mut now = qp.state()?;
            if now == State::ERR {
                qp.set_state(State::RESET)?;
                now = State::RESET;
            } else if now == State::SQD {
                qp.set_state(State::RTS)?;
            }
            for state in [State::INIT, State::RTR, State::RTS] {
                if state > now {
                    qp.modify(attr.to(state), Mask::required(qp.kind(), state))?;
                }
            }
        }
        let Some((_, srq)) = &self.target else {
            return loopback.echo(&self.sender, None);
        };
        srq.post_recv(&loopback.receive())?;
        loopback.deliver(&self.sender, &Destination::Srq(srq.number()?))
    }
}

fn modify(loopback: &Loopback, trial: &Trial, kind: QpType, from: State, to: State) -> Result<()> {
    let connection = Connection::new(loopback, kind, None)?;
    let mut ends = connection.ends(loopback);
    ends.retain(|(qp, _)| qp.kind() == kind);
    let (qp, mut attr) = ends[0];
    qp.bring_up(attr, from)?;
    let mut mask = Mask::required(kind, to);
    if from >= State::RTS {
        // A reset must rewind rings that have been used.
        connection.check_traffic(loopback)?;
        qp.set_state(from)?;
        mask = Mask::STATE;
    }
    if from == to {
        attr.min_rnr_timer += 1;
        mask |= Mask::MIN_RNR_TIMER;
    }
    let before = qp.query()?;
    let unchanged = || {
        let now = qp.query()?;
        ensure!(now == before, "the QP went from {before:?} to {now:?}");
        Ok(())
    };
    trial.change(|| qp.modify(attr.to(to), mask), unchanged)?;
    let now = qp.query()?;
    ensure!(now.state == to && now != before, "the QP is {now:?}");
    connection.check_traffic(loopback)
}

fn open(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let xrcd = loopback.context.private_xrcd()?;
    let original = xrcd.create_target()?;
    let opened = trial.create(|| xrcd.open_target(original.number()))?;
    drop(original);
    let srq = loopback.pd.create_xrc_srq(&xrcd, &loopback.cq, 4, 1)?;
    let sender = loopback.pd.create_qp(loopback.init(QpType::XRC_SEND))?;
    Connection::xrc(sender, opened, srq).check_traffic(loopback)
}

fn check_receives_multicast(loopback: &Loopback, qp: &Qp) -> Result<()> {
    let to = Destination::Datagram {
        ah: (loopback.pd).create_ah(loopback.address.global_path_to(GROUP_LID, GROUP))?,
        qp_num: MULTICAST_QPN,
        qkey: QKEY,
    };
    qp.post_recv(&loopback.receive())?;
    loopback.deliver(qp, &to)
}

fn attach(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let qp = loopback.self_connected_qp(QpType::UD)?;
    trial.create(|| qp.attach(GROUP, GROUP_LID))?;
    let heard = check_receives_multicast(loopback, &qp);
    qp.detach(GROUP, GROUP_LID)?;
    heard
}

fn detach(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let qp = loopback.self_connected_qp(QpType::UD)?;
    qp.attach(GROUP, GROUP_LID)?;
    trial.change(
        || qp.detach(GROUP, GROUP_LID),
        || check_receives_multicast(loopback, &qp),
    )
}
