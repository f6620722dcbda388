// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Management datagrams, from QP 0, QP 1 and the driver, to both HCAs and the switch.

use super::{
    fixture::Fixture,
    input::{Input, SECRET},
    posting::GROUP,
    tap::{frame, Tap},
};
use crate::pair::*;
use ferro_emulator::fabric::{Fabric, Lids};
use ferro_ib::wire::{
    mad::{class::*, method::*, Field, Mad, GSI_QKEY, PERMISSIVE_LID},
    Route,
};

const NODE_INFO: u16 = 0x11;
const PORT_INFO: u16 = 0x15;
const ATTRIBUTES: [u16; 17] = [
    PORT_INFO, PORT_INFO, PORT_INFO, NODE_INFO, 0x01, 0x02, 0x10, 0x12, 0x14, 0x16, 0x17, 0x18,
    0x19, 0x1b, 0x1d, 0x20, 0xff90,
];
const SWITCH_LID: u16 = 1024;

// In PortInfo.
const M_KEY: Field = Field(0, 64);
const LID: Field = Field(128, 16);
const MANAGER_LID: Field = Field(144, 16);
const LEASE: Field = Field(208, 16);
const STATE: Field = Field(260, 4);
const PHYSICAL_STATE: Field = Field(264, 4);
const PROTECTION: Field = Field(272, 2);
const LMC: Field = Field(277, 3);

pub fn run(input: &mut Input<'_>) -> usize {
    let (is_guarded, is_cold) = input.pick(&[(true, false), (false, false), (false, true)]);
    let fabric = match is_cold {
        true => Fabric::new(2, 2, Lids::Unassigned),
        false => Fabric::new(2, 2, Lids::Static),
    };
    let mut fixture = Fixture::of(input, fabric, [QpType::Smi, QpType::Gsi]);
    if is_guarded {
        guard(&fixture);
    }
    while !input.is_empty() {
        match input.below(8) {
            0..=3 => send(input, &mut fixture),
            4 | 5 => {
                let node = usize::from(!is_guarded && input.flag());
                fixture.successes += usize::from(process(input, &fixture, node));
            }
            6 => fixture.use_queues(input, false),
            _ => fixture.wait(input.below(4)),
        }
    }
    for side in &fixture.sides {
        let answer = ask(&side.node, 1, Mad::request(LID_ROUTED, GET, NODE_INFO));
        assert_eq!(answer.get(Mad::STATUS), 0);
    }
    if is_guarded {
        return fixture.check_all();
    }
    fixture.settle();
    fixture.sides.iter().for_each(|side| side.check_memory());
    fixture.successes
}

/// Gives node 1 and the switch an M_Key that no input has, so that none may change them.
pub fn guard(fixture: &Fixture) {
    let setting = |lid: u16| {
        let mut mad = Mad::request(LID_ROUTED, SET, PORT_INFO);
        M_KEY.set(mad.data(), u64::from_le_bytes([SECRET; 8]));
        LID.set(mad.data(), lid.into());
        MANAGER_LID.set(mad.data(), 1);
        PROTECTION.set(mad.data(), 1);
        mad
    };
    for (port, lid) in [(1, 2), (2, 258)] {
        let answer = ask(&fixture.sides[1].node, port, setting(lid));
        assert_eq!(answer.get(Mad::STATUS), 0);
    }
    let (tap, mad) = (Tap::insert(&fixture.subnet), setting(SWITCH_LID));
    let packet = mad.packet(Route::of_smp(1, SWITCH_LID), 0);
    tap.send(frame(0, packet, mad.0.to_vec()));
    fixture.settle();
    let answer = Mad(tap.held.take()[0].payload[..].try_into().unwrap());
    assert_eq!(answer.get(Mad::STATUS), 0);
    tap.remove();
}

/// The driver's own question, which is always answered.
fn ask(node: &Node, port: u8, mad: Mad) -> Mad {
    let request = with!(ProcessMad {
        mad: mad.0,
        port,
        ignore_m_key: 1
    });
    let reply = node.run(request).unwrap();
    assert_eq!(reply.answered, 1);
    Mad(reply.mad)
}

pub fn any_mad(input: &mut Input<'_>) -> Mad {
    let class = input.pick(&[
        DIRECTED,
        LID_ROUTED,
        PERFORMANCE,
        DIRECTED,
        LID_ROUTED,
        0x07,
    ]);
    let method = input.pick(&[GET, SET, SET, SET, TRAP_REPRESS, GET_RESPONSE, TRAP]);
    let mut mad = Mad::request(class, method, input.pick(&ATTRIBUTES));
    mad.set(Mad::TRANSACTION, input.below(4) as u64);
    mad.set(Mad::M_KEY, input.flag().into());
    let modifier = input.pick(&[0, 0, 0, 1, 2, 3, 16, 767, 1 << 16, 3 << 16, 1 << 28]);
    mad.set(Mad::MODIFIER, input.mostly(modifier));
    if class == DIRECTED {
        let (hops, lids) = (input.below(4) as u64, [0xffff, 0xffff, 0xffff, 1, 2, 1024]);
        mad.set(Mad::HOP_COUNT, hops);
        mad.set(Mad::HOP_POINTER, input.mostly(hops.min(1)));
        mad.set(Mad::RETURNING, input.rarely().into());
        mad.set(Mad::DIRECTED_SLID, input.pick(&lids));
        mad.set(Mad::DIRECTED_DLID, input.pick(&lids));
        for path in [Mad::INITIAL_PATH, Mad::RETURN_PATH] {
            mad.0[path + 1..][..3].fill_with(|| input.pick(&[3, 1, 2, 4, 0, 5]));
        }
    }
    if mad.attribute() == PORT_INFO {
        let fields: [(_, &[_]); 8] = [
            (M_KEY, &[0, 0, 1]),
            (LID, &[1, 2, 1024, 0xbfff]),
            (MANAGER_LID, &[1, 2, 0, 1024]),
            (LEASE, &[0, 1]),
            (STATE, &[0, 0, 3, 4, 1]),
            (PHYSICAL_STATE, &[0, 0, 0, 2, 3]),
            (PROTECTION, &[0, 1, 2]),
            (LMC, &[0, 0, 0, 1, 7]),
        ];
        for (field, values) in fields {
            field.set(mad.data(), input.pick(values));
        }
    } else if input.flag() {
        let start = input.bytes(8);
        mad.data()[..start.len()].copy_from_slice(&start);
    }
    input.mutate(mad.data());
    input.mutate(&mut mad.0);
    mad
}

fn send(input: &mut Input<'_>, fixture: &mut Fixture) {
    let mad = any_mad(input);
    let lids = [SWITCH_LID, 2, 1, 258, 0, GROUP.1];
    let is_hop = mad.class() == DIRECTED && !input.rarely();
    let is_general = mad.is_smp() == input.rarely();
    let mut datagram = with!(Datagram {
        path: with!(Path {
            destination_lid: if is_hop {
                PERMISSIVE_LID
            } else {
                input.pick(&lids)
            },
            port: 1,
        }),
        qpn: is_general.into(),
        qkey: input.pick(&[GSI_QKEY, GSI_QKEY, QKEY]),
    });
    input.mutate(datagram.as_mut_bytes());
    for subject in 0..4 {
        fixture.poll(subject);
        let end = &fixture.subjects[subject];
        if end.receives.has_room() {
            end.receive(0, &[end.sge(512, 296)]);
        }
    }
    let subject = 2 * usize::from(is_general) + usize::from(input.rarely());
    let end = &fixture.subjects[subject];
    // A bad request leaves a datagram QP in SQE.
    _ = (end.node).run(fixture.modification(subject, QpState::Rts, QpMask::NONE));
    if end.sends.has_room() {
        end.write(0, &mad.0);
        let bytes = input.mostly(256) as u32;
        end.post(request(Op::Send, datagram), &[end.sge(0, bytes)]);
    }
    fixture.settle();
}

/// A response belongs to its request, and a Set that is refused changes nothing.
fn process(input: &mut Input<'_>, fixture: &Fixture, node: usize) -> bool {
    let (node, port, mad) = (
        &fixture.sides[node].node,
        input.pick(&[1, 2]),
        any_mad(input),
    );
    // The agents take every attribute but SMInfo.
    let mut question = Mad::request(LID_ROUTED, GET, mad.attribute() & !0x20);
    question.set(Mad::MODIFIER, mad.get(Mad::MODIFIER));
    fixture.settle();
    let before = ask(node, port, question);
    let reply = node.run(with!(ProcessMad {
        mad: mad.0,
        port,
        ignore_m_key: input.flag().into()
    }));
    let Some(reply) = reply.ok().filter(|reply| reply.answered != 0) else {
        return false;
    };
    let response = Mad(reply.mad);
    assert_eq!(response.method(), GET_RESPONSE);
    for field in [Mad::CLASS, Mad::TRANSACTION, Mad::ATTRIBUTE, Mad::MODIFIER] {
        assert_eq!(response.get(field), mad.get(field));
    }
    let is_refused = response.get(Mad::STATUS) != 0;
    if is_refused || mad.method() == GET {
        assert_eq!(ask(node, port, question), before, "{mad:x?}");
    }
    !is_refused
}
