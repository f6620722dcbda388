// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The data path allocates nothing.

use crate::{heap, pair::*};

#[test]
fn messages_cost_no_allocation_once_the_queues_have_grown() {
    use Op::*;
    let cases: [(_, &[_]); 3] = [
        (
            QpType::Rc,
            &[Send, Write, WriteWithImmediate, Read, FetchAdd],
        ),
        (QpType::XrcInitiator, &[Send, Write, Read]),
        (QpType::Uc, &[Send, Write]),
    ];
    for (qp_type, opcodes) in cases {
        for (&opcode, bytes) in opcodes.iter().flat_map(|op| [(op, 8), (op, BUFFER / 2)]) {
            let (a, b) = pair(qp_type);
            let bytes = if opcode == FetchAdd { 8 } else { bytes };
            let counts = [(); 2].map(|()| {
                for _ in 0..16 {
                    b.receive(0, &[b.sge(0, bytes)]);
                    a.post(request(opcode, b.at(0)), &[a.sge(0, bytes)]);
                }
                let ((), usage) = heap::measure(|| a.node.subnet.run_for(SECOND));
                assert_eq!(a.statuses(), [WcStatus::Success; 16]);
                usage.allocations
            });
            assert!(counts[0] > 0, "allocations are not counted");
            assert_eq!(counts[1], 0, "{qp_type} {opcode:?} of {bytes} bytes");
        }
    }
}
