// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The responses to reads, atomics and flushes that a responder has yet to send, or may be asked
//! to send again.

use crate::{
    transport::{host::lend_resident, Host, Settings, MAX_OUTSTANDING_READS},
    wire::{Body, Header, MemoryRange, Psn, Service, MAX_24_BITS},
};
use std::collections::VecDeque;

const DEPTH: usize = MAX_OUTSTANDING_READS as usize;

/// What a response carries.
#[derive(Clone, Copy, Debug)]
pub(super) enum Content {
    /// The memory is read as each packet is sent.
    Memory(MemoryRange),
    Word(u64),
}

impl Content {
    pub const NOTHING: Self = Self::Memory(MemoryRange::new(0, 0, 0));

    #[inline]
    pub fn packets(self, mtu: u32) -> u32 {
        match self {
            Self::Memory(target) => target.bytes.div_ceil(mtu).max(1),
            Self::Word(_) => 1,
        }
    }
}

/// What is left to send of a response.
#[derive(Clone, Copy, Debug)]
pub(super) struct Response {
    pub psn: Psn,
    /// Whether a duplicate request asked for it.
    pub is_duplicate: bool,
    content: Content,
    srq: u32,
    /// Excludes later requests, which the requester would otherwise take as complete.
    msn: u32,
    started: bool,
}

impl Response {
    fn to(request: &Header, content: Content, msn: u32, is_duplicate: bool) -> Self {
        Self {
            psn: request.psn,
            is_duplicate,
            content,
            srq: request.srq,
            msn,
            started: false,
        }
    }

    fn end(&self, mtu: u32) -> Psn {
        self.psn.plus(self.content.packets(mtu))
    }
}

/// What becomes of the oldest response.
pub(super) enum Next {
    Packet(Header),
    /// It waits for a page.
    Waiting,
    /// It still does, and the requester has timed out. An RNR NAK for this PSN keeps that from using
    /// up its retries, and makes it repeat every request from there on.
    NotReady(Psn),
    Unreadable(Response),
}

#[derive(Debug, Default)]
pub(super) struct ResponseQueue {
    /// In the order of their PSNs.
    unsent: VecDeque<Response>,
    /// The results of the latest atomics, the newest first.
    results: VecDeque<(Psn, u64)>,
    /// Whether a duplicate request has come since the last packet of a response.
    is_requester_retrying: bool,
}

impl ResponseQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }

    /// How many requests the requester must still be waiting for.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.unsent.iter().filter(|a| !a.is_duplicate).count()
    }

    #[inline]
    pub fn push(&mut self, request: &Header, content: Content, msn: u32) {
        if let Content::Word(word) = content {
            self.results.truncate(DEPTH - 1);
            self.results.push_front((request.psn, word));
        }
        self.unsent
            .push_back(Response::to(request, content, msn, false));
    }

    /// The result of the atomic that had this PSN.
    pub fn saved_result(&self, psn: Psn) -> Option<Content> {
        let result = self.results.iter().find(|result| result.0 == psn);
        result.map(|result| Content::Word(result.1))
    }

    /// Learns of a duplicate request, whose answer must not wait behind a page fault.
    pub fn note_retry(&mut self) {
        self.is_requester_retrying = !self.unsent.is_empty();
    }

    /// Queues the response to a duplicate request, in place of the rest of an earlier one.
    pub fn repeat(
        &mut self,
        request: &Header,
        content: Content,
        expected: Psn,
        msn: u32,
        mtu: u32,
    ) {
        let mut response = Response::to(request, content, msn, true);
        let age = expected.since(response.psn);
        if content.packets(mtu) > age {
            return;
        }
        self.unsent.retain(|a| a.end(mtu) != response.end(mtu));
        if self.unsent.len() < 2 * DEPTH {
            let place = self.unsent.partition_point(|a| expected.since(a.psn) > age);
            if let Some(later) = self.unsent.range(place..).find(|a| !a.is_duplicate) {
                response.msn = later.msn.wrapping_sub(1) & MAX_24_BITS;
            }
            self.unsent.insert(place, response);
        }
    }

    /// The next packet or burst, or why there is none.
    pub fn next(&mut self, settings: &Settings, host: &mut impl Host, burst: u32) -> Option<Next> {
        let response = self.unsent.pop_front()?;
        let is_retrying = std::mem::take(&mut self.is_requester_retrying);
        let header = |body| Header {
            msn: response.msn,
            ..settings.header(body, response.psn)
        };
        let target = match response.content {
            Content::Memory(target) => target,
            Content::Word(word) => return Some(Next::Packet(header(Body::AtomicResponse(word)))),
        };
        if settings.service == Service::Xrc && host.select_srq(response.srq).is_err() {
            return Some(Next::Unreadable(response));
        }
        let wanted = target.bytes.min(burst.max(settings.mtu()));
        let part = match lend_resident(wanted, settings.mtu(), |bytes| host.read(target, bytes)) {
            Ok(Some(bytes)) => target.first(bytes),
            Ok(None) if is_retrying || (response.is_duplicate && !response.started) => {
                self.unsent.clear();
                return Some(Next::NotReady(response.psn));
            }
            Ok(None) => {
                self.unsent.push_front(response);
                return Some(Next::Waiting);
            }
            Err(_) => return Some(Next::Unreadable(response)),
        };
        let header = Header {
            packets: Content::Memory(part).packets(settings.mtu()),
            bytes: part.bytes,
            first: !response.started,
            last: part.bytes == target.bytes,
            ..header(Body::ReadResponse)
        };
        if !header.last {
            self.unsent.push_front(Response {
                psn: response.psn.plus(header.packets),
                content: Content::Memory(target.after(part.bytes)),
                started: true,
                ..response
            });
        }
        Some(Next::Packet(header))
    }
}
