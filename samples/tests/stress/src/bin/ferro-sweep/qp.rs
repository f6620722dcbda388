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
        verbs.push(verb(&format!("qp/{name}"), move |rig, trial| {
            Connection::new(rig, kind, Some(trial))?.works(rig)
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
                ..verb(&name, move |rig, trial| modify(rig, trial, kind, from, to))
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

/// A QP that is its own peer, or the two ends of XRC.
pub struct Connection {
    sender: Qp,
    target: Option<(Qp, Srq)>,
}

impl Connection {
    pub fn xrc(sender: Qp, target: Qp, srq: Srq) -> Self {
        let target = Some((target, srq));
        Self { sender, target }
    }

    /// The trial, if any, gets the creation of the QP of this kind.
    fn new(rig: &Loopback, kind: QpType, trial: Option<&Trial>) -> Result<Self> {
        let create = |wanted, call: &dyn Fn() -> ferro_verbs::Result<Qp>| match trial {
            Some(trial) if wanted == kind => trial.create(call),
            _ => Ok(call()?),
        };
        let sender = |kind| create(kind, &|| rig.pd.create_qp(rig.init(kind)));
        if !matches!(kind, QpType::XRC_SEND | QpType::XRC_RECV) {
            let (sender, target) = (sender(kind)?, None);
            return Ok(Self { sender, target });
        }
        let xrcd = rig.context.private_xrcd()?;
        let srq = rig.pd.create_xrc_srq(&xrcd, &rig.cq, 4, 1)?;
        let target = create(QpType::XRC_RECV, &|| xrcd.create_target())?;
        Ok(Self::xrc(sender(QpType::XRC_SEND)?, target, srq))
    }

    /// Each QP, with the attributes that connect it.
    fn ends(&self, rig: &Loopback) -> Vec<(&Qp, QpAttr)> {
        let peer = self.target.as_ref().map(|(target, _)| target);
        let mut ends = vec![(&self.sender, rig.towards(peer.unwrap_or(&self.sender)))];
        ends.extend(peer.map(|target| (target, rig.towards(&self.sender))));
        ends
    }

    /// Brings the QPs from wherever they are to RTS, and sends a message.
    pub fn works(&self, rig: &Loopback) -> Result<()> {
        for (qp, attr) in self.ends(rig) {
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
            return rig.echo(&self.sender, None);
        };
        srq.post_recv(&rig.receive())?;
        rig.deliver(&self.sender, &Destination::Srq(srq.number()?))
    }
}

fn modify(rig: &Loopback, trial: &Trial, kind: QpType, from: State, to: State) -> Result<()> {
    let connection = Connection::new(rig, kind, None)?;
    let mut ends = connection.ends(rig);
    ends.retain(|(qp, _)| qp.kind() == kind);
    let (qp, mut attr) = ends[0];
    qp.bring_up(attr, from)?;
    let mut mask = Mask::required(kind, to);
    if from >= State::RTS {
        // A reset must rewind rings that have been used.
        connection.works(rig)?;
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
    connection.works(rig)
}

fn open(rig: &Loopback, trial: &Trial) -> Result<()> {
    let xrcd = rig.context.private_xrcd()?;
    let original = xrcd.create_target()?;
    let opened = trial.create(|| xrcd.open_target(original.number()))?;
    drop(original);
    let srq = rig.pd.create_xrc_srq(&xrcd, &rig.cq, 4, 1)?;
    let sender = rig.pd.create_qp(rig.init(QpType::XRC_SEND))?;
    Connection::xrc(sender, opened, srq).works(rig)
}

fn hears_group(rig: &Loopback, qp: &Qp) -> Result<()> {
    let to = Destination::Datagram {
        ah: (rig.pd).create_ah(rig.address.global_path_to(GROUP_LID, GROUP))?,
        qp_num: MULTICAST_QPN,
        qkey: QKEY,
    };
    qp.post_recv(&rig.receive())?;
    rig.deliver(qp, &to)
}

fn attach(rig: &Loopback, trial: &Trial) -> Result<()> {
    let qp = rig.looped_qp(QpType::UD)?;
    trial.create(|| qp.attach(GROUP, GROUP_LID))?;
    let heard = hears_group(rig, &qp);
    qp.detach(GROUP, GROUP_LID)?;
    heard
}

fn detach(rig: &Loopback, trial: &Trial) -> Result<()> {
    let qp = rig.looped_qp(QpType::UD)?;
    qp.attach(GROUP, GROUP_LID)?;
    trial.change(|| qp.detach(GROUP, GROUP_LID), || hears_group(rig, &qp))
}
