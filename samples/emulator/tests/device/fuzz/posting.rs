// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Work requests that are nearly right.

use super::{
    fixture::Fixture,
    input::Input,
    side::{Area, Side, RAM},
};
use crate::pair::*;
use ferro_abi::{registers::KERNEL_CONTEXT, Layout};
use ferro_ib::wire::{Gid, MULTICAST_QPN};
use zerocopy::transmute;

pub const GROUP: (Gid, u16) = ([0xff; 16], 0xc000);

impl Side {
    fn area(&self, input: &mut Input<'_>) -> Area {
        match input.below(8) {
            0..=4 => self.areas[0],
            5 => self.areas[self.areas.len() - 6],
            6 => input.pick(&self.areas[self.areas.len() - 3..]),
            _ => input.pick(&self.areas),
        }
    }

    /// A place for `bytes`, often at the start of an area or at its very end.
    pub fn place(&self, input: &mut Input<'_>, bytes: u32) -> Sge {
        let area = self.area(input);
        let last = u64::from(area.bytes).wrapping_sub(bytes.into());
        let (offset, tag) = match input.rarely() {
            true => input.pick(&[(3, 0), (last.wrapping_add(1), 0), (u64::MAX, 0), (0, 1)]),
            false => (input.pick(&[0, 8, last]), 0),
        };
        with!(Sge {
            address: area.address.wrapping_add(offset),
            bytes,
            key: area.key + tag,
        })
    }

    /// The key of a window or of the fast region, with one of two tags.
    pub fn changing_key(&self, input: &mut Input<'_>) -> u32 {
        input.pick(&self.areas[self.areas.len() - 3..]).key + u32::from(input.rarely())
    }

    fn sges(&self, input: &mut Input<'_>, bytes: u32) -> Vec<Sge> {
        let parts = input.pick(&[1, 1, 2, 4]);
        Vec::from_iter((0..parts).map(|part| self.place(input, (bytes + part) / parts)))
    }
}

pub fn length(input: &mut Input<'_>) -> u32 {
    input.pick(&[8, 0, 1, 255, 256, 257, 512, 800, 1025, 4096, 4097, 9000])
}

pub fn rights(input: &mut Input<'_>) -> Access {
    let (reading, zero_based) = (Access::REMOTE_READ, ALL_RIGHTS | Access::ZERO_BASED);
    let relaxed = ALL_RIGHTS | Access::RELAXED_ORDERING;
    input.pick(&[ALL_RIGHTS, ALL_RIGHTS, reading, zero_based, relaxed])
}

impl Queue {
    pub fn has_room(&self) -> bool {
        (self.ring).has_room(self.word(Word::SoftwareIndex), self.word(Word::DeviceIndex))
    }
}

impl Fixture {
    /// Binds a node's windows and registers its fast region, as far as its first subject can.
    pub fn bind_keys(&self, node: usize) {
        let (end, side) = (&self.subjects[node], &self.sides[node]);
        let [first, second, fast] = *side.areas.last_chunk().unwrap();
        let bind = |window: Area| {
            let bind = with!(Bind {
                address: window.address,
                bytes: window.bytes.into(),
                window_key: window.key,
                region_key: end.key,
                access: ALL_RIGHTS,
            });
            request(Op::BindWindow, bind)
        };
        let registration = with!(FastRegister {
            iova: fast.address,
            bytes: fast.bytes.into(),
            page_list: side.page_list,
            key: fast.key,
            access: ALL_RIGHTS,
            pages: 1,
            page_shift: 12,
        });
        let requests = [
            bind(first),
            bind(second),
            request(Op::FastRegister, registration),
        ];
        let count = match end.context {
            _ if !Op::BindWindow.is_valid_on(end.qp_type) => 0,
            KERNEL_CONTEXT => 3,
            _ => 2,
        };
        for &header in &requests[..count] {
            end.post(header, &[]);
            self.settle();
            assert_eq!(end.cq.poll()[0].status, WcStatus::Success as u8);
        }
    }

    fn datagram(&self, input: &mut Input<'_>, subject: usize) -> Datagram {
        let mut datagram = with!(Datagram {
            path: self.attributes[subject].path,
            qpn: self.subjects[subject ^ 1].qpn,
            qkey: input.pick(&[QKEY, QKEY, 1 << 31, 0]),
        });
        if input.rarely() {
            (datagram.path.destination_gid, datagram.path.destination_lid) = GROUP;
            (datagram.path.global, datagram.qpn) = (1, MULTICAST_QPN);
        }
        datagram
    }

    fn send_entry(&self, input: &mut Input<'_>, subject: usize) -> (SendHeader, Vec<u8>) {
        let (own, far) = (&self.sides[subject % 2], &self.sides[1 - subject % 2]);
        let qp_type = self.subjects[subject].qp_type;
        let opcode = Some(input.pick(Op::ALL))
            .filter(|opcode| opcode.is_valid_on(qp_type) || input.rarely())
            .unwrap_or(Op::Send);
        let bytes = match opcode {
            Op::CompareSwap | Op::FetchAdd | Op::AtomicWrite => 8,
            _ => length(input),
        };
        let mut header = match opcode {
            _ if qp_type.is_datagram() => request(opcode, self.datagram(input, subject)),
            Op::BindWindow => {
                let place = own.place(input, bytes);
                let bind = with!(Bind {
                    address: place.address,
                    bytes: bytes.into(),
                    window_key: own.changing_key(input),
                    region_key: place.key,
                    access: rights(input),
                });
                request(opcode, bind)
            }
            Op::FastRegister => {
                let registration = with!(FastRegister {
                    iova: own.areas[0].address + input.pick(&[0, 0, 100]),
                    bytes: bytes.into(),
                    page_list: own.page_list,
                    key: own.changing_key(input),
                    access: rights(input),
                    pages: input.pick(&[4, 1, 8]),
                    page_shift: input.pick(&[12, 12, 13]),
                });
                request(opcode, registration)
            }
            _ => {
                let place = far.place(input, bytes);
                let remote = with!(Remote {
                    address: place.address,
                    key: place.key,
                    srq: self.subjects[subject ^ 1].srq,
                    operand: 1,
                    flush_bytes: bytes,
                    flush_type: 1,
                    flush_level: input.flag().into(),
                });
                request(opcode, remote)
            }
        };
        let holder = if opcode == Op::LocalInvalidate {
            own
        } else {
            far
        };
        header.immediate_or_key = holder.changing_key(input);
        header.flags.0 ^= input.pick(&[0, 0, 0, 0, 1, 2, 4, 8]);
        if header.flags.contains(SendFlags::INLINE) {
            header.count = bytes.min(256) as u16;
            return (header, vec![3; header.count.into()]);
        }
        let sges = own.sges(input, bytes);
        header.count = sges.len() as u16;
        (header, sges.as_bytes().to_vec())
    }

    pub fn post_send(&self, input: &mut Input<'_>, subject: usize, spoiled: bool) {
        let end = &self.subjects[subject];
        let (mut header, mut rest) = self.send_entry(input, subject);
        if spoiled {
            input.mutate(header.as_mut_bytes());
            input.mutate(&mut rest);
        }
        // The kernel may register any page, and the checks of memory need to know which.
        if end.context == KERNEL_CONTEXT && header.opcode == Op::FastRegister as u8 {
            let mut operands: FastRegister = transmute!(header.operands);
            if operands.page_list < RAM {
                operands.page_list = self.sides[subject % 2].page_list;
            }
            header.operands = transmute!(operands);
        }
        if end.qp_type.sends() {
            push(end, &end.sends, &header, &rest);
        }
    }

    pub fn post_receive(&self, input: &mut Input<'_>, subject: usize, spoiled: bool) {
        let (end, bytes) = (&self.subjects[subject], input.pick(&[9000, 9000, 800, 8]));
        let mut sges = self.sides[subject % 2].sges(input, bytes);
        let mut header = with!(ReceiveHeader {
            sges: sges.len() as u16
        });
        if spoiled {
            input.mutate(header.as_mut_bytes());
            input.mutate(sges.as_mut_bytes());
        }
        push(end, &end.receives, &header, sges.as_bytes());
    }
}

fn push(end: &End, queue: &Queue, header: &impl Layout, rest: &[u8]) {
    if queue.has_room() {
        queue.push(header, rest);
        end.ring(queue);
    }
}
