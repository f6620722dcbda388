// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Receiving on UC and UD, where a bad or missing packet loses only its own message.

use super::{report_failure, Failed, Responder};
use crate::{
    transport::{
        message::{Message, Rejection},
        Cause, Counter, Host, Settings,
        Status::*,
    },
    wire::Header,
};

impl Responder {
    pub(super) fn receive_unreliable(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        header: &Header,
    ) -> Result<(), Failed> {
        // An abandoned message's receive WQE is reused for the next message.
        if header.first {
            self.message = Message::None;
        } else if header.psn != self.expected || self.message == Message::None {
            self.message = Message::None;
            host.add(Counter::OutOfSequence, header.packets);
            return Ok(());
        }
        self.expected = header.psn.plus(header.packets);
        let Err(rejection) = self.message.take(settings, host, header) else {
            return Ok(());
        };
        self.message = Message::None;
        // Count the rest of a burst as if its packets had arrived singly.
        host.add(Counter::OutOfSequence, header.packets.saturating_sub(1));
        let cause = match rejection {
            Rejection::Rnr => Some(Cause::NoReceive),
            Rejection::PageFault { .. } => None,
            Rejection::Failed(failure) => failure.cause,
        };
        cause.inspect(|&cause| host.request_rejected(cause));
        match rejection {
            Rejection::Rnr => host.count(Counter::DroppedNoReceive),
            Rejection::PageFault { .. } => host.count(Counter::DroppedPageFault),
            Rejection::Failed(failure) => match failure.status {
                RemoteInvalidRequest | LocalAccess => host.count(Counter::DroppedRefused),
                // The message was too long, which is the sender's error, so the QP stays up.
                LocalLength => _ = report_failure(host, failure),
                _ => {
                    report_failure(host, failure);
                    return Err(Failed);
                }
            },
        }
        Ok(())
    }
}
