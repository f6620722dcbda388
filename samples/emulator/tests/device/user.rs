// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What a user does to a running subnet.

pub use crate::pair::*;
pub use ferro_control::{fault::Faults, Request};

pub const MILLISECOND: u64 = 1_000_000;

impl End {
    pub fn try_ask(&self, request: Request) -> anyhow::Result<String> {
        self.node.subnet.ask(&request)
    }

    /// Sends a control request that must succeed.
    pub fn ask(&self, request: Request) -> String {
        self.try_ask(request).unwrap()
    }

    pub fn fault(&self, spec: &str) {
        self.ask(Request::inject(spec));
    }

    pub fn faults_with_seed(&self, seed: u64, specs: &[&str]) {
        let faults = Faults {
            seed: Some(seed),
            ..Faults::from_specs(specs.iter().copied())
        };
        self.ask(Request::Inject {
            faults,
            clear: false,
        });
    }

    pub fn log(&self) -> Vec<String> {
        self.node.subnet.inspector.borrow_mut().take_log()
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
