// SPDX-License-Identifier: GPL-2.0

//! What reaches a consumer when a driver gets its completions wrong. No device takes part.

use crate::{
    bindings as c,
    completion::{Completion, Completions, Details, Opcode, Routes, Status},
    event::{Keeper, QpEvents},
    work::{Expected, Queue, ReceiveRequests, WorkId},
};
use core::ptr::{null, null_mut};
use kernel::prelude::*;

const BUFFER: u32 = 100;

/// A completion's id, status, opcode and length, as the consumer sees them.
type Seen = (u64, u32, u32, u32);

/// The abstraction's part of a QP.
struct Qp {
    keeper: Keeper<c::ib_qp, Routes>,
    _raw: KBox<c::ib_qp>,
}

impl Qp {
    fn new(receive: Queue, is_datagram: bool) -> Result<Self> {
        let mut raw = KBox::new(c::ib_qp::default(), GFP_KERNEL)?;
        let routes = Routes {
            send: (Queue::own(), 0),
            receive: (receive, 0),
            is_datagram,
            signal_all: false,
        };
        let keeper = Keeper::new(&raw mut *raw, routes)?;
        // SAFETY: The QP has no handler, and is dropped after the keeper.
        unsafe { keeper.open() };
        Ok(Self { keeper, _raw: raw })
    }

    fn receive_queue(&self) -> &Queue {
        &self.keeper.0.extra.receive.0
    }

    fn post(&self, id: u64) -> Result<WorkId> {
        post(self.receive_queue(), id)
    }

    fn complete(
        &self,
        id: WorkId,
        status: Status,
        opcode: Opcode,
        byte_len: u32,
    ) -> Result<Option<Seen>> {
        let completion = Completion {
            status,
            opcode,
            flags: Default::default(),
            immediate_or_key: 0,
            details: Details {
                byte_len,
                ..Default::default()
            },
        };
        let mut raw = c::ib_wc::default();
        // SAFETY: There is room for one completion.
        let mut out = unsafe { Completions::new(null_mut(), &mut raw, 1) };
        out.push(id, &QpEvents(self.keeper.0.clone()), &completion)?;
        let is_delivered = out.is_full();
        // SAFETY: The union holds an integer, and was zeroed.
        let id = unsafe { raw.__bindgen_anon_1.wr_id };
        Ok(is_delivered.then_some((id, raw.status, raw.opcode, raw.byte_len)))
    }

    /// The id that the consumer sees when the request is flushed.
    fn flush(&self, id: WorkId) -> Result<Option<u64>> {
        let seen = self.complete(id, Status::Flushed, Opcode::Receive, 0)?;
        Ok(seen.map(|seen| seen.0))
    }
}

/// Posts a receive with [`BUFFER`] bytes in two pieces, and accepts it.
fn post(queue: &Queue, id: u64) -> Result<WorkId> {
    let mut sges = [BUFFER - 1, 1].map(|length| c::ib_sge {
        length,
        ..Default::default()
    });
    let mut request = c::ib_recv_wr {
        sg_list: sges.as_mut_ptr(),
        num_sge: 2,
        ..Default::default()
    };
    request.__bindgen_anon_1.wr_id = id;
    let mut accepted = None;
    // SAFETY: The request is well formed, and there is room to name one that failed.
    unsafe {
        ReceiveRequests::post(&request, &mut null(), queue, |requests| {
            accepted = requests.accept();
            Ok(())
        })
    };
    accepted.ok_or(EINVAL)
}

#[kunit_tests(rdma_wrong_completions)]
mod tests {
    use super::*;

    #[test]
    fn nothing_completes_after_a_later_request() -> Result {
        let qp = Qp::new(Queue::own(), false)?;
        let (early, drain_marker, late) = (qp.post(1)?, qp.post(2)?, qp.post(3)?);
        assert_eq!(qp.flush(drain_marker)?, Some(2));
        assert_eq!(qp.flush(early)?, None);
        assert_eq!(qp.flush(late)?, Some(3));
        Ok(())
    }

    #[test]
    fn nothing_completes_after_a_reset() -> Result {
        let qp = Qp::new(Queue::own(), false)?;
        let before = qp.post(1)?;
        qp.receive_queue().end_all();
        let after = qp.post(2)?;
        assert_eq!((qp.flush(before)?, qp.flush(after)?), (None, Some(2)));
        Ok(())
    }

    #[test]
    fn an_srq_has_no_order_and_completes_only_on_its_qps() -> Result {
        let srq = Queue::shared();
        let (qp, stranger) = (Qp::new(srq.share(), false)?, Qp::new(Queue::own(), false)?);
        let (first, second) = (post(&srq, 1)?, post(&srq, 2)?);
        assert_eq!(qp.flush(second)?, Some(2));
        qp.receive_queue().end_all();
        assert_eq!(qp.flush(first)?, Some(1));
        assert_eq!(stranger.flush(post(&srq, 3)?), Err(EINVAL));
        Ok(())
    }

    #[test]
    fn a_receive_keeps_its_opcode_and_stays_within_its_buffers() -> Result {
        const WRITE: Opcode = Opcode::ReceiveWriteWithImmediate;
        let whole = (1, c::IB_WC_SUCCESS, c::IB_WC_RECV, BUFFER);
        let too_long = (1, c::IB_WC_LOC_LEN_ERR, c::IB_WC_RECV, BUFFER);
        let written = (1, c::IB_WC_SUCCESS, c::IB_WC_RECV_RDMA_WITH_IMM, 5000);
        for (is_datagram, opcode, bytes, seen) in [
            (false, Opcode::Receive, BUFFER, whole),
            (false, Opcode::Register, BUFFER, whole),
            (false, Opcode::Receive, BUFFER + 1, too_long),
            (false, WRITE, 5000, written),
            (true, WRITE, 5000, too_long),
        ] {
            let qp = Qp::new(Queue::own(), is_datagram)?;
            let outcome = qp.complete(qp.post(1)?, Status::Success, opcode, bytes)?;
            assert_eq!(outcome, Some(seen));
        }
        Ok(())
    }

    #[test]
    fn an_unsignalled_send_completes_only_if_it_fails() -> Result {
        let qp = Qp::new(Queue::own(), false)?;
        for (status, seen) in [
            (Status::Success, None),
            (
                Status::General,
                Some((1, c::IB_WC_GENERAL_ERR, c::IB_WC_SEND, 0)),
            ),
        ] {
            let mut id = post(&qp.keeper.0.extra.send.0, 1)?;
            id.expected = Expected {
                opcode: Opcode::Send,
                bytes: BUFFER,
                signaled: false,
            };
            assert_eq!(qp.complete(id, status, Opcode::Receive, 0)?, seen);
        }
        Ok(())
    }
}
