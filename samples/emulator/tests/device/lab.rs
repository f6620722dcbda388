// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What a user does to a running subnet.

pub use crate::pair::*;

pub const MILLISECOND: u64 = 1_000_000;

impl End {
    /// Sends the words of a control request.
    pub fn order(&self, words: &[&str]) -> String {
        let mut fabric = self.node.subnet.fabric.borrow_mut();
        fabric.set_time(self.node.subnet.now.get());
        ferro_emulator::server::obey(&mut fabric, words.iter().copied()).unwrap()
    }

    pub fn fault(&self, spec: &str) {
        self.order(&["fault", spec]);
    }

    pub fn notes(&self) -> Vec<String> {
        self.node.subnet.fabric.borrow_mut().take_notes()
    }

    pub fn write_to(&self, peer: &End, bytes: u32) {
        self.post(request(Op::Write, peer.at(0)), &[self.sge(0, bytes)]);
    }
}

/// Two ends that belong to a program, in the reset state.
pub fn users(qp_type: QpType, srq: bool) -> (End, End) {
    unconnected(
        qp_type,
        with!(Options {
            user_context: true,
            srq
        }),
    )
}

pub fn user_pair(qp_type: QpType) -> (End, End) {
    connect(users(qp_type, false), |_| {})
}

pub fn datagram_to(peer: &End, opcode: Op, qkey: u32) -> SendHeader {
    request(
        opcode,
        with!(Datagram {
            path: peer.path_to(1),
            qpn: peer.qpn,
            qkey
        }),
    )
}
