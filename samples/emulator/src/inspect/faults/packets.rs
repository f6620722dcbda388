// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults that drop, duplicate, delay, reorder, mark or corrupt a packet as it enters the fabric, or
//! drop it on a cable.

use super::{
    trigger::{Origin, Trigger, TriggerKind},
    Injector,
};
use crate::{
    fabric::{Frame, HoldQueue, PortId, Source, Ticket},
    hca::{Hca, Payload},
    inspect::qp_info::{packet_operation, QpInfo},
};
use ferro_abi::counters::Counter;
use ferro_control::fault::{Action, PacketAction};
use ferro_ib::{
    wire::{Grh, Packet, Psn},
    Nanos,
};
use std::collections::HashMap;

#[derive(Default)]
pub(in crate::inspect) struct PacketFaults {
    /// For each origin, the queued packet that its next one will overtake.
    to_overtake: HashMap<Origin, Ticket>,
}

impl PacketFaults {
    #[inline]
    pub fn is_reordering(&self) -> bool {
        !self.to_overtake.is_empty()
    }

    /// Forgets the packets that nothing overtook in time.
    pub fn expire(&mut self, now: Nanos) {
        if self.is_reordering() {
            self.to_overtake.retain(|_, ticket| ticket.release > now);
        }
    }

    pub fn enqueue(
        &mut self,
        injector: &mut Injector,
        mut frame: Frame,
        sender: Option<&mut Hca>,
        held: &mut HoldQueue,
        now: Nanos,
    ) {
        let port = match frame.from {
            Source::Hca(id) => Some(id),
            Source::Ethernet { port } => injector.netdev_at(port),
            Source::Agent(_) => None,
        };
        let origin = (port.map(|id| id.node), frame.qpn);
        let mut actions = Vec::new();
        if !injector.is_idle() {
            let trigger = Trigger {
                port: port.map(|id| id.port),
                ..trigger_of(injector, origin, &frame, sender.as_deref())
            };
            actions = injector.fire(&trigger);
        }

        let (mut delay, mut reorder_time, mut duplicates) = (0, None, 0);
        for (action, random) in actions {
            let Action::Packet(action) = action else {
                continue;
            };
            match action {
                PacketAction::Drop => {
                    if let Some((hca, id)) = sender.zip(port) {
                        hca.resources.add(id.port, Counter::DroppedByFault, 1);
                    }
                    return;
                }
                PacketAction::Duplicate => duplicates += 1,
                PacketAction::Delay(time) => delay += time,
                PacketAction::Reorder(time) => reorder_time = Some(time),
                PacketAction::Corrupt => frame.bit_error = Some(random),
                PacketAction::MarkEcn => frame.packet.route.grh.iter_mut().for_each(Grh::mark_ecn),
                PacketAction::CorruptSilently => {
                    let byte = (random / 8) as usize % frame.payload.len();
                    frame.payload[byte] ^= 1 << (random % 8);
                }
            }
        }

        let earlier = self.to_overtake.remove(&origin);
        let overtaken = earlier.and_then(|ticket| held.remove(ticket));
        // A packet that overtakes does not itself wait, or the two would keep their order.
        let reorder_time = reorder_time.filter(|_| overtaken.is_none());
        delay += reorder_time.unwrap_or(0);
        for _ in 0..duplicates {
            held.push(frame.clone(), now, delay);
        }
        let ticket = held.push(frame, now, delay);
        if let Some(overtaken) = overtaken {
            held.push(overtaken, now, delay);
        } else if reorder_time.is_some() {
            self.to_overtake.insert(origin, ticket);
        }
    }
}

/// Fires the faults that select a cable on a packet that crosses it.
#[inline]
pub(in crate::inspect) fn survives_link(
    injector: &mut Injector,
    ends: [PortId; 2],
    packet: &Packet,
    payload: Payload<'_>,
) -> bool {
    if !injector.selects_cables() {
        return true;
    }
    let mad = packet.is_mad().then(|| payload.to_mad(packet));
    let kind = TriggerKind::Crossing {
        is_response: packet.header.body.is_response(),
        class: mad.map(|mad| mad.map_or(0, |mad| mad.class())),
    };
    let trigger = Trigger {
        operation: Some(packet_operation(packet.header.body)),
        ..Trigger::at_ports(ends, kind)
    };
    let actions = injector.fire(&trigger);
    !(actions.iter()).any(|(action, _)| *action == Action::Packet(PacketAction::Drop))
}

fn trigger_of(
    injector: &mut Injector,
    origin: Origin,
    frame: &Frame,
    sender: Option<&Hca>,
) -> Trigger {
    let header = &frame.packet.header;
    let is_response = header.body.is_response();
    let qp = sender
        .zip(frame.qpn)
        .and_then(|(hca, qpn)| Some((qpn, &hca.qps.get(qpn)?.context)));
    let first_psn = qp.map_or(0, |(_, context)| match is_response {
        true => context.attributes.receive_psn,
        false => context.attributes.send_psn,
    });
    let offset = header.psn.since(Psn::new(first_psn.into()));
    let sequence = &mut injector.sequences.entry(origin).or_default()[usize::from(is_response)];
    let is_mad = frame.packet.is_mad();
    Trigger {
        kind: TriggerKind::Packet {
            position: sequence.record(Psn::new(offset.into())),
            is_response,
            has_payload: !frame.payload.is_empty(),
            class: frame.payload.get(1).copied().filter(|_| is_mad),
        },
        node: origin.0,
        port: None,
        ends: None,
        qp: qp.map(|(qpn, context)| QpInfo::new(qpn, context)),
        operation: Some(packet_operation(header.body)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ferro_control::{fault::Faults, Shape};
    use ferro_ib::wire::{
        mad::{class, Mad},
        Route,
    };

    #[test]
    fn a_packet_that_nothing_overtakes_leaves_no_trace() {
        let (mut injector, mut faults, mut held) = <(Injector, PacketFaults, HoldQueue)>::default();
        let plan = Faults::from_specs(["reorder class=any time=1us"]).parse(&Shape::new(1, 1));
        injector.topology = Shape::new(1, 1).topology;
        injector.inject(plan.unwrap(), false, 0).unwrap();
        let mad = Mad::request(class::LID_ROUTED, 1, 0);
        let frame = Frame {
            from: Source::Agent(PortId { node: 1, port: 1 }),
            qpn: None,
            packet: mad.packet(Route::of_smp(2, 1), 0),
            payload: mad.0.into(),
            bit_error: None,
        };
        faults.enqueue(&mut injector, frame, None, &mut held, 0);
        faults.expire(999);
        assert!(faults.is_reordering());
        faults.expire(1000);
        assert!(!faults.is_reordering());
    }
}
