// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The state that an input starts from, and what must hold whatever it does.
//!
//! Two pairs of connected QPs, the subjects, span the two nodes. A third pair, the bystanders,
//! is within node 1 and has PDs of its own.

use super::{
    input::{Input, SECRET},
    side::{area_of, blank_ram, small_end, Side, BUFFER_BYTES},
};
use crate::pair::*;
use ferro_abi::registers::DeviceState;
use ferro_emulator::fabric::{Fabric, Lids};
use ferro_ib::{wire::mad::GSI_QKEY, Nanos};

fn plain_pair(nodes: [&Rc<Node>; 2]) -> (End, End) {
    let ends = nodes.map(|node| small_end(node, QpType::Rc, Options::default(), None));
    connect(ends.into(), |_| {})
}

fn check_transfer((a, b): &(End, End)) {
    a.write(0, b"still here");
    b.receive(0, &[b.sge(0, 10)]);
    a.post(request(Op::Send, b.at(0)), &[a.sge(0, 10)]);
    a.node.subnet.run_for(0);
    for end in [a, b] {
        let statuses = Vec::from_iter(end.cq.poll().iter().map(|entry| entry.status));
        assert_eq!(
            statuses,
            [WcStatus::Success as u8],
            "a sound pair has failed"
        );
    }
    assert_eq!(b.read(0, 10), b"still here");
}

pub struct Fixture {
    pub subnet: Rc<Subnet>,
    pub sides: [Side; 2],
    /// Subject `n` is on node `n % 2`, and its peer is `n ^ 1`.
    pub subjects: Vec<End>,
    pub attributes: Vec<QpAttributes>,
    pub bystanders: (End, End),
    /// How many quanta the fabric may need before it waits for the clock.
    pub max_quanta: u32,
    pub successes: usize,
    /// By node, the cookies of the CQs that have failed.
    pub failed_cqs: Vec<(usize, u64)>,
}

impl Fixture {
    /// The input chooses the subjects' types.
    pub fn new(input: &mut Input<'_>) -> Self {
        use QpType::*;
        let types = [(); 2].map(|()| input.pick(&[Rc, XrcInitiator, Uc, Ud, Rc]));
        Self::of(input, Fabric::new(2, 2, Lids::Static), types)
    }

    pub fn of(input: &mut Input<'_>, fabric: Fabric, types: [QpType; 2]) -> Self {
        let explains = input.flag();
        let nodes = Subnet::boot_in(fabric, [0, 1].map(blank_ram));
        if explains {
            nodes[0].subnet.inspector.borrow_mut().explain();
        }
        let subnet = nodes[0].subnet.clone();
        let bystanders = plain_pair([&nodes[1]; 2]);
        let mut sides = nodes.map(Side::new);
        let (mut subjects, mut attributes) = (Vec::new(), Vec::new());
        for qp_type in types {
            let is_ordinary = !qp_type.is_management();
            let options = with!(Options {
                srq: is_ordinary && input.flag(),
                user_context: is_ordinary && input.flag(),
                cq_entries: input.rarely().then_some(2),
                flags: QpFlags(input.byte()) & QpFlags::KNOWN,
            });
            let a = sides[0].add_subject(qp_type, options);
            let b = sides[1].add_subject(peer_type(qp_type), options);
            let tune = tuning(input);
            for (end, peer) in [(&a, &b), (&b, &a)] {
                attributes.push(tune(peer));
                end.bring_up(attributes[attributes.len() - 1]);
            }
            subjects.extend([a, b]);
        }
        bystanders.0.write(0, &[SECRET; BUFFER_BYTES as usize]);
        sides[1].areas.push(area_of(&bystanders.0));
        sides.iter_mut().for_each(Side::add_regions);
        subnet.run_for(0);
        sides.iter_mut().for_each(Side::remember);
        let fixture = Self {
            subnet,
            sides,
            subjects,
            attributes,
            bystanders,
            max_quanta: 100,
            successes: 0,
            failed_cqs: Vec::new(),
        };
        if !input.rarely() {
            (0..2).for_each(|node| fixture.bind_keys(node));
        }
        fixture
    }

    /// Does all that needs no time to pass, and says when there is more.
    pub fn settle(&self) -> Option<Nanos> {
        for _ in 0..self.max_quanta {
            let next = self.subnet.step();
            self.subnet.inspector.borrow_mut().take_log();
            if next.is_none_or(|at| at > self.subnet.now.get()) {
                return next;
            }
        }
        panic!("the fabric never comes to rest");
    }

    /// Lets this many timers run out.
    pub fn wait(&self, timers: usize) {
        for _ in 0..timers {
            let Some(at) = self.settle() else { return };
            self.subnet.now.set(at);
        }
        self.settle();
    }

    /// Node 1 still works, whatever has happened to node 0.
    pub fn check_bystanders(&self) {
        self.settle();
        self.sides[1].check_memory();
        self.sides[1].node.interrupts();
        check_transfer(&self.bystanders);
    }

    pub fn check_all(self) -> usize {
        self.check_bystanders();
        self.sides[0].check_memory();
        self.sides[0].node.interrupts();
        assert_eq!(self.sides[0].node.state(), DeviceState::Running);
        self.successes
    }

    /// New guests can use the same fabric.
    pub fn check_reboot(self) -> usize {
        const YEAR: Nanos = 365 * 86_400 * SECOND;
        (0..2).for_each(|node| self.subnet.fabric.borrow_mut().hca(node).power_cycle());
        self.subnet.run_for(YEAR);
        let [a, b] = [0, 1].map(|node| Node::boot(&self.subnet, node, blank_ram(node)));
        check_transfer(&plain_pair([&a, &b]));
        self.successes
    }
}

/// The input's attributes for talking to an end.
fn tuning(input: &mut Input<'_>) -> impl Fn(&End) -> QpAttributes {
    let (path_mtu, retries) = (input.pick(&[1, 3, 5]), input.pick(&[7, 1, 0]));
    let (reads, timeout) = (input.pick(&[16, 2, 1, 0]), input.pick(&[10, 1, 0]));
    let access = ALL_RIGHTS.without(Access(input.byte().into()).when(input.rarely()));
    move |peer| QpAttributes {
        alternate_path: peer.path_to(2),
        alternate_timeout: timeout,
        qkey: if peer.qp_type == QpType::Gsi {
            GSI_QKEY
        } else {
            QKEY
        },
        access,
        path_mtu,
        timeout,
        retry_count: retries,
        rnr_retry: retries,
        max_reads_out: (2 * reads).min(16),
        max_reads_in: reads,
        ..peer.attributes_of_peer()
    }
}
