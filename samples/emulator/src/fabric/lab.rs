// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The fabric's part in faults and capture. While there are none, no packet comes this way.

use super::{
    capture::CaptureEnd, explain_cm::ConnectionRequests, impaired::Impaired, Capture, Damage,
    Fabric, Frame, Link, Source,
};
use crate::{
    faults::{Occasion, Plan, Shape, SharedInjector, Site, StateChange},
    hca::Payload,
    Nanos,
};
use anyhow::{bail, Result};
use ferro_abi::counters::Counter;
use std::{
    collections::{BTreeMap, HashSet},
    io,
};

#[derive(Default)]
pub(super) struct Lab {
    pub injector: SharedInjector,
    /// Whether there may be anything to tend.
    pub is_active: bool,
    /// Whether the fabric's medium is ours.
    has_medium: bool,
    capture: Option<Capture>,
    /// False once the capture has ended, though a pipe may still be taking its backlog.
    is_capturing: bool,
    capture_error: Option<io::Error>,
    /// The switch's ports whose cables are out, a bit each.
    pub cut: u64,
    /// By the switch's port.
    flapping: BTreeMap<u8, Flapping>,
    pub is_explaining: bool,
    /// The lines about lost messages that have been said, since such losses come in floods.
    pub said: HashSet<String>,
    pub connections: ConnectionRequests,
    pub notes: Vec<String>,
}

struct Flapping {
    next: Nanos,
    time: Nanos,
    changes_left: u64,
}

impl Fabric {
    pub fn shape(&self) -> Shape {
        let nodes = self.hcas.len();
        Shape {
            nodes,
            ports: ((self.switch.ports.len() - 1) / nodes) as u8,
        }
    }

    /// Puts a plan's rules in force, with `replace` in place of all others, or changes nothing.
    pub fn inject(&mut self, plan: Plan, replace: bool) -> Result<()> {
        plan.check_room(if replace {
            0
        } else {
            self.lab.injector.borrow().active()
        })?;
        let mut injector = self.lab.injector.borrow_mut();
        injector.set_time(self.now);
        if replace {
            injector.clear();
            self.lab.flapping.clear();
            self.lab.cut = 0;
        }
        if let Some(seed) = plan.seed {
            injector.set_seed(seed);
        }
        plan.faults.into_iter().for_each(|rule| injector.add(rule));
        drop(injector);
        self.lab.is_active = true;
        self.tend();
        self.manage();
        Ok(())
    }

    /// Records every packet from now on.
    pub fn capture(&mut self, capture: Capture) {
        self.lab.capture = Some(capture);
        (self.lab.is_capturing, self.lab.is_active) = (true, true);
        self.tend();
    }

    /// Ends the capture, after a short wait for a pipe's reader.
    pub fn end_capture(&mut self) {
        self.with_capture(Capture::flush);
        self.lab.is_capturing = false;
        if let Some(Err(end)) = self.lab.capture.take().map(Capture::close) {
            self.lab.notes.push(format!("warning: {end}"));
        }
    }

    /// The seed, and what each rule has done.
    pub fn report(&self) -> Vec<String> {
        self.lab.injector.borrow().report()
    }

    /// Fails if a fault that had to fire has not.
    pub fn check_fired(&self) -> Result<()> {
        self.lab.injector.borrow().check_fired()
    }

    pub fn check_capture(&self) -> Result<()> {
        match &self.lab.capture_error {
            Some(error) => bail!("the capture ends early: {error}"),
            None => Ok(()),
        }
    }

    /// The lines for the user that have gathered: faults that fired, and explanations.
    pub fn take_notes(&mut self) -> Vec<String> {
        self.gather_notes();
        std::mem::take(&mut self.lab.notes)
    }

    pub(super) fn gather_notes(&mut self) {
        self.lab
            .notes
            .extend(self.lab.injector.borrow_mut().take_notes());
    }

    /// Does what is due, and puts the hooks in or takes them out. Says when to come back.
    pub(super) fn tend(&mut self) -> Option<Nanos> {
        if !self.lab.is_active {
            return None;
        }
        let injector = self.lab.injector.clone();
        injector.borrow_mut().set_time(self.now);
        if injector
            .borrow()
            .next_time()
            .is_some_and(|at| at <= self.now)
        {
            injector.borrow_mut().strike(&self.targets());
        }
        self.flap();
        self.apply_upsets();
        self.with_capture(Capture::flush);

        let rules = injector.borrow();
        for (node, hca) in self.hcas.iter_mut().enumerate() {
            hca.set_injector(node, (!rules.is_idle()).then(|| injector.clone()));
        }
        let wants_medium = rules.watches_packets() || self.lab.is_capturing;
        if wants_medium && self.medium.is_none() {
            self.medium = Some(Box::new(Impaired::new(injector.clone())));
            self.lab.has_medium = true;
        } else if !wants_medium && self.lab.has_medium && self.next_release().is_none() {
            (self.medium, self.lab.has_medium) = (None, false);
        }
        self.lab.is_active =
            !rules.is_idle() || self.lab.has_medium || !self.lab.flapping.is_empty();
        let flaps = self.lab.flapping.values().map(|link| link.next);
        flaps.chain(rules.next_time()).min()
    }

    /// Every adapter, port and QP in service.
    fn targets(&self) -> Vec<Occasion> {
        let mut targets = Vec::new();
        for (node, hca) in self.hcas.iter().enumerate() {
            let whole = Occasion::on_node(node, Site::Clock);
            targets.push(whole);
            targets.extend((1..=self.shape().ports).map(|port| Occasion {
                port: Some(port),
                ..whole
            }));
            let qps = hca.qps_in_service();
            targets.extend(qps.map(|(port, qp)| Occasion {
                port: Some(port),
                qp: Some(qp),
                ..whole
            }));
        }
        targets
    }

    fn flap(&mut self) {
        let before = self.lab.cut;
        self.lab.flapping.retain(|port, link| {
            if link.next <= self.now {
                self.lab.cut ^= 1 << port;
                (link.next, link.changes_left) = (self.now + link.time, link.changes_left - 1);
            }
            link.changes_left > 0
        });
        if self.lab.cut != before {
            self.manage();
        }
    }

    pub(super) fn apply_upsets(&mut self) {
        let upsets = self.lab.injector.borrow_mut().take_upsets();
        for &(upset, target) in &upsets {
            let Some(node) = target.node else { continue };
            match (upset, target.port, target.qp) {
                (StateChange::Fatal, ..) => self.hcas[node].fail(),
                (_, _, Some(qp)) if upset.targets_qp() => self.hcas[node].upset(qp.qpn, upset),
                (_, Some(port), _) => self.upset_link(Link { node, port }, upset),
                _ => {}
            }
            self.enqueue_woken(node);
        }
        if !upsets.is_empty() {
            self.manage();
        }
    }

    fn upset_link(&mut self, link: Link, upset: StateChange) {
        let port = self.switch.port_of(link);
        self.lab.flapping.remove(&port);
        self.lab.cut |= 1 << port;
        match upset {
            StateChange::LinkUp => self.lab.cut ^= 1 << port,
            StateChange::Flap { time, cycles } => {
                let flapping = Flapping {
                    next: self.now + time,
                    time,
                    changes_left: 2 * cycles - 1,
                };
                self.lab.flapping.insert(port, flapping);
            }
            _ => {}
        }
    }

    /// Takes a frame from the medium to the switch, past the capture's tap.
    pub(super) fn land(&mut self, frame: &Frame) {
        if frame.damage == Damage::Lost {
            if let Source::Adapter(link) = frame.from {
                self.hcas[link.node].count(link.port, Counter::DroppedByFault, &frame.packet);
            }
            return;
        }
        let now = self.now;
        self.with_capture(|capture| capture.record(frame, now));
        let payload = match frame.damage {
            Damage::None => Payload::Bytes(&frame.payload),
            _ => Payload::Corrupt,
        };
        self.carry(frame.from, &frame.packet, payload);
    }

    fn with_capture(&mut self, write: impl FnOnce(&mut Capture) -> Result<(), CaptureEnd>) {
        let capture = self.lab.capture.as_mut().filter(|_| self.lab.is_capturing);
        if let Some(Err(end)) = capture.map(write) {
            self.lab.is_capturing = false;
            match end {
                CaptureEnd::Failed(error) => self.lab.capture_error = Some(error),
                full => self.lab.notes.push(format!("warning: {full}")),
            }
        }
    }

    pub(super) fn links(&self) -> impl Iterator<Item = Link> + '_ {
        (1..self.switch.ports.len() as u8).map(|port| self.switch.link_at(port))
    }

    pub(super) fn owner_of(&self, lid: u16) -> Option<Link> {
        self.links()
            .find(|link| self.hcas[link.node].port_view(link.port).has_lid(lid))
    }
}
