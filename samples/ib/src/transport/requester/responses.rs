// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The requester's handling of ACKs, NAKs, read responses and atomic responses.

use super::{Requester, Timer, RNR_RETRY_FOREVER};
use crate::{
    transport::{
        settings::rnr_delay, AccessError, Cause, Counter, Data, Failure, Host, Settings, Status::*,
    },
    wire::{Atomic, Body, Header, Nak, Psn, Syndrome},
};

impl<W: Copy> Requester<W> {
    /// Takes a response. An error is the failure of the oldest request.
    pub fn receive(
        &mut self,
        settings: &Settings,
        host: &mut impl Host<Wqe = W>,
        header: &Header,
    ) -> Result<(), Failure> {
        let ahead = header.psn.since(Psn::new(self.unacknowledged));
        let psn = self.unacknowledged + u64::from(ahead);
        if psn >= self.first_unsent {
            host.add(Counter::DuplicateResponses, header.packets);
            return Ok(());
        }
        // Any response acknowledges the PSNs before its own.
        let until = psn + u64::from(header.body == Body::Acknowledge(Syndrome::Ack));
        if !self.acknowledge(until, host) {
            host.add(Counter::MissedResponses, header.packets);
            return self.recover(settings);
        }
        match header.body {
            Body::Acknowledge(Syndrome::Ack) => Ok(()),
            Body::Acknowledge(Syndrome::RnrNak(code)) => self.pause(settings, host, code),
            Body::Acknowledge(Syndrome::Nak(nak)) => {
                let (counter, status) = match nak {
                    Nak::Sequence => {
                        host.count(Counter::RxSequenceNaks);
                        return self.recover(settings);
                    }
                    Nak::InvalidRequest => (Counter::RxInvalidRequestNaks, RemoteInvalidRequest),
                    Nak::RemoteAccess => (Counter::RxAccessNaks, RemoteAccess),
                    Nak::RemoteOperation => (Counter::RxOperationNaks, RemoteOperation),
                };
                host.count(counter);
                Err(Failure::new(status, Cause::Refused))
            }
            _ => self.take_response(settings, host, header),
        }
    }

    fn recover(&mut self, settings: &Settings) -> Result<(), Failure> {
        match self.recovering {
            true => Ok(()),
            false => self.retry(settings, Cause::PsnSequence),
        }
    }

    fn pause(
        &mut self,
        settings: &Settings,
        host: &mut impl Host<Wqe = W>,
        code: u8,
    ) -> Result<(), Failure> {
        host.count(Counter::RxRnrNaks);
        if matches!(self.timer, Timer::Rnr(_)) {
            return Ok(());
        }
        let allowed = settings.rnr_retry;
        if allowed != RNR_RETRY_FOREVER {
            if self.rnr_retries >= allowed {
                return Err(Failure::new(RnrRetryExceeded, Cause::NoReceive));
            }
            self.rnr_retries += 1;
        }
        // The peer is alive, so earlier losses no longer count against it.
        self.restart();
        self.got_rnr_nak = true;
        self.timer = Timer::Rnr(host.now() + rnr_delay(code));
        Ok(())
    }

    /// Takes the next part of the response to the oldest request.
    fn take_response(
        &mut self,
        settings: &Settings,
        host: &mut impl Host<Wqe = W>,
        header: &Header,
    ) -> Result<(), Failure> {
        let unexpected = Failure::new(BadResponse, Cause::UnexpectedResponse);
        let oldest = self.started.front().ok_or(unexpected)?;
        let request = &oldest.request;
        let offset = (self.unacknowledged - oldest.first) as u32 * settings.mtu();
        let until = self.unacknowledged + u64::from(header.packets);
        let (data, left) = match (request.body.ok_or(unexpected)?, header.body) {
            (Body::Read(_), Body::ReadResponse) => (Some(Data::Payload), request.bytes - offset),
            (Body::Flush { .. } | Body::Atomic(_, Atomic::Write(_)), Body::ReadResponse) => {
                (None, 0)
            }
            (
                Body::Atomic(_, Atomic::CompareSwap { .. } | Atomic::FetchAdd(_)),
                Body::AtomicResponse(word),
            ) => (Some(Data::Word(word)), 0),
            _ => return Err(unexpected),
        };
        let length_fits = match header.last {
            true => header.bytes == left,
            false => header.bytes < left,
        };
        if !length_fits || !header.fits(settings.mtu()) {
            return Err(unexpected);
        }
        match data.map_or(Ok(()), |data| host.scatter(&request.wqe, offset, data)) {
            Ok(()) => self.advance(until, host),
            Err(AccessError::Denied(cause)) => return Err(Failure::new(LocalProtection, cause)),
            // A response cannot be NAKed, so the rest of it is asked for again later.
            Err(AccessError::PageFault { accessible }) => {
                let packets = accessible / settings.mtu();
                self.advance(self.unacknowledged + u64::from(packets), host);
                self.go_back();
                self.timer = Timer::PageFault;
            }
        }
        Ok(())
    }
}
