// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A subnet manager that speaks in bytes at the specification's offsets.

use crate::user::*;
use ferro_emulator::fabric::{Fabric, Lids};

pub type Mad = [u8; 256];

pub const GET: u8 = 1;
pub const SET: u8 = 2;
pub const NODE_INFO: u16 = 0x11;
pub const SWITCH_INFO: u16 = 0x12;
pub const PORT_INFO: u16 = 0x15;
pub const LINEAR_TABLE: u16 = 0x19;
pub const BAD_VALUE: u8 = 0x1c;
pub const SWITCH: &[u8] = &[1];
pub const PEER: &[u8] = &[1, 2];
pub const SWITCH_LID: u8 = 9;

pub fn mad(class: u8, method: u8, attribute: u16, modifier: u32, data: &[u8]) -> Mad {
    let mut mad = [0; 256];
    mad[..4].copy_from_slice(&[1, class, 1, method]);
    mad[16..18].copy_from_slice(&attribute.to_be_bytes());
    mad[20..24].copy_from_slice(&modifier.to_be_bytes());
    mad[64..64 + data.len()].copy_from_slice(data);
    mad
}

/// QP 0 of node 0.
pub struct Manager {
    pub smi: End,
    pub peer: Rc<Node>,
}

impl Manager {
    /// In a subnet of two nodes whose ports are cold.
    pub fn new() -> Self {
        Self::on(Fabric::new(2, 1, Lids::Unassigned))
    }

    pub fn on(fabric: Fabric) -> Self {
        let [own, peer] = Subnet::boot_on(fabric);
        let smi = End::new(&own, QpType::Smi, Options::default());
        smi.bring_up(QpAttributes::default());
        (0..128).for_each(|slot| smi.receive(slot.into(), &[smi.sge(512 * (slot + 1), 296)]));
        Self { smi, peer }
    }

    pub fn arrivals(&self) -> Vec<Mad> {
        self.smi.node.subnet.run_for(SECOND / 1000);
        let received = self
            .smi
            .cq
            .poll()
            .into_iter()
            .filter(|entry| entry.queue != 0);
        let read = |entry: Completion| {
            let offset = 512 * (entry.id as u32 + 1);
            let mad = self.smi.read(offset + 40, 256).try_into().unwrap();
            self.smi.receive(entry.id, &[self.smi.sge(offset, 296)]);
            mad
        };
        received.map(read).collect()
    }

    /// Sends an SMP, and returns the response to it. Traps that come meanwhile are ignored.
    pub fn send(&self, destination_lid: u16, mad: Mad) -> Option<Mad> {
        self.smi.write(0, &mad);
        let path = with!(Path {
            destination_lid,
            port: 1
        });
        self.smi.post(
            request(Op::Send, with!(Datagram { path })),
            &[self.smi.sge(0, 256)],
        );
        self.arrivals().into_iter().find(|mad| mad[3] == 0x81)
    }

    pub fn ask(&self, route: &[u8], method: u8, attribute: u16, modifier: u32, data: &[u8]) -> Mad {
        let mut mad = mad(0x81, method, attribute, modifier, data);
        if route.is_empty() {
            return self
                .smi
                .node
                .run(with!(ProcessMad { mad, port: 1 }))
                .unwrap()
                .mad;
        }
        (mad[6], mad[7]) = (1, route.len() as u8);
        mad[32..36].fill(0xff);
        mad[129..129 + route.len()].copy_from_slice(route);
        self.send(0xffff, mad).unwrap()
    }

    /// Sends a request that must succeed to a LID, and returns the attribute.
    pub fn at(&self, lid: u16, method: u8, attribute: u16, modifier: u32, data: &[u8]) -> Vec<u8> {
        let response = self.send(lid, mad(1, method, attribute, modifier, data));
        let response = response.unwrap_or_else(|| panic!("LID {lid} does not answer"));
        assert_eq!(response[5], 0, "attribute {attribute:#x} of LID {lid}");
        response[64..128].into()
    }

    /// Changes a port's PortInfo, and returns the status.
    pub fn change(&self, route: &[u8], port: u32, edit: impl Fn(&mut [u8])) -> u8 {
        let mut info = self.ask(route, GET, PORT_INFO, port, &[])[64..128].to_vec();
        // No change of state unless the edit asks for one.
        (info[32], info[33]) = (info[32] & 0xf0, info[33] & 0x0f);
        edit(&mut info);
        self.ask(route, SET, PORT_INFO, port, &info)[5]
    }

    /// Gives the nodes LIDs 1 and 2, and makes every port active.
    pub fn bring_up() -> Self {
        let this = Self::new();
        for (route, lid) in [(&[][..], 1), (PEER, 2), (SWITCH, SWITCH_LID)] {
            assert_eq!(
                this.change(route, 0, |info| (info[17], info[19]) = (lid, 1)),
                0
            );
        }
        this.ask(
            SWITCH,
            SET,
            SWITCH_INFO,
            0,
            &[0, 0, 0, 0, 0, 0, 0, SWITCH_LID],
        );
        this.ask(
            SWITCH,
            SET,
            LINEAR_TABLE,
            0,
            &[0xff, 1, 2, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0],
        );
        for state in [3, 4] {
            for (route, port) in [(&[][..], 1), (PEER, 1), (SWITCH, 1), (SWITCH, 2)] {
                assert_eq!(this.change(route, port, |info| info[32] |= state), 0);
            }
        }
        this
    }

    pub fn connected(&self, qp_type: QpType) -> (End, End) {
        let end = |node| End::new(node, qp_type, Options::default());
        connect((end(&self.smi.node), end(&self.peer)), |_| {})
    }

    pub fn peer_state(&self) -> u8 {
        self.peer.run(with!(QueryPort { port: 1 })).unwrap().state
    }

    /// The numbers of the traps that come within `time`, each repressed if `repress`.
    pub fn traps(&self, time: u64, repress: bool) -> Vec<u16> {
        self.smi.node.subnet.run_for(time);
        let traps = self.arrivals().into_iter().filter(|mad| mad[3] == 5);
        let number = |mut mad: Mad| {
            mad[3] = 7;
            if repress {
                assert_eq!(self.send(u16::from_be_bytes([mad[70], mad[71]]), mad), None);
            }
            u16::from_be_bytes([mad[68], mad[69]])
        };
        traps.map(number).collect()
    }
}
