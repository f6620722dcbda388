// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Receiving on UC and UD, where a bad or missing packet costs its message and no more.

use super::{report, Broken, Responder};
use crate::{
    transport::{
        message::{Message, Refusal},
        Host, Settings,
    },
    wire::Header,
};
use ferro_abi::{cause::Cause, completion::CompletionStatus::*, counters::Counter};

impl Responder {
    pub(super) fn receive_unreliable(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        header: &Header,
    ) -> Result<(), Broken> {
        // The receive request of a message that is given up stays held for the next one.
        if header.first {
            self.message = Message::None;
        } else if header.psn != self.expected || self.message == Message::None {
            self.message = Message::None;
            host.add(Counter::OutOfSequence, header.packets);
            return Ok(());
        }
        self.expected = header.psn.plus(header.packets);
        let Err(refusal) = self.message.take(settings, host, header) else {
            return Ok(());
        };
        self.message = Message::None;
        // The rest of a burst goes the way of packets that come singly after a refused one.
        host.add(Counter::OutOfSequence, header.packets.saturating_sub(1));
        let cause = match refusal {
            Refusal::NotReady => Some(Cause::NoReceive),
            Refusal::Failed(failure) => failure.cause,
        };
        cause.inspect(|&cause| host.refused(settings, cause));
        match refusal {
            Refusal::NotReady => host.count(Counter::DroppedNoReceive),
            Refusal::Failed(failure) => match failure.status {
                RemoteInvalidRequest | LocalAccess => host.count(Counter::DroppedRefused),
                // The sender's mistake, so the QP goes on.
                LocalLength => _ = report(host, failure),
                _ => {
                    report(host, failure);
                    return Err(Broken);
                }
            },
        }
        Ok(())
    }
}
