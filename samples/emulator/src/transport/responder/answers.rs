// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The responses to reads, atomics and flushes that a responder has yet to send, or may be asked
//! to send again.

use crate::{
    transport::{Host, Settings},
    wire::{Body, Header, Psn, Service, Target},
};
use ferro_abi::limits::{MAX_24_BITS, MAX_OUTSTANDING_READS};
use std::collections::VecDeque;

const DEPTH: usize = MAX_OUTSTANDING_READS as usize;

/// What an answer says.
#[derive(Clone, Copy, Debug)]
pub(super) enum Content {
    /// Read as it is sent.
    Memory(Target),
    Word(u64),
}

impl Content {
    pub const NOTHING: Self = Self::Memory(Target {
        address: 0,
        key: 0,
        bytes: 0,
    });

    pub fn packets(self, mtu: u32) -> u32 {
        match self {
            Self::Memory(target) => target.bytes.div_ceil(mtu).max(1),
            Self::Word(_) => 1,
        }
    }
}

/// What is left to send of an answer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Answer {
    pub psn: Psn,
    /// Whether a duplicate request asked for it.
    pub repeated: bool,
    content: Content,
    srq: u32,
    /// Counts no request after this one, which would tell the requester that those are done.
    msn: u32,
    begun: bool,
}

impl Answer {
    fn to(request: &Header, content: Content, msn: u32, repeated: bool) -> Self {
        Self {
            psn: request.psn,
            repeated,
            content,
            srq: request.srq,
            msn,
            begun: false,
        }
    }

    fn end(&self, mtu: u32) -> Psn {
        self.psn.plus(self.content.packets(mtu))
    }
}

#[derive(Debug, Default)]
pub(super) struct Answers {
    /// In the order of their PSNs.
    unsent: VecDeque<Answer>,
    /// What the latest atomics returned, the newest first.
    results: VecDeque<(Psn, u64)>,
}

impl Answers {
    /// How many requests the requester must still be waiting for.
    pub fn outstanding(&self) -> usize {
        self.unsent.iter().filter(|a| !a.repeated).count()
    }

    pub fn push(&mut self, request: &Header, content: Content, msn: u32) {
        if let Content::Word(word) = content {
            self.results.truncate(DEPTH - 1);
            self.results.push_front((request.psn, word));
        }
        self.unsent
            .push_back(Answer::to(request, content, msn, false));
    }

    /// The result of the atomic that had this PSN.
    pub fn recall(&self, psn: Psn) -> Option<Content> {
        let result = self.results.iter().find(|result| result.0 == psn);
        result.map(|result| Content::Word(result.1))
    }

    /// Answers a duplicate, in place of what is left of an earlier answer to the same request.
    pub fn repeat(
        &mut self,
        request: &Header,
        content: Content,
        expected: Psn,
        msn: u32,
        mtu: u32,
    ) {
        let mut answer = Answer::to(request, content, msn, true);
        let age = expected.since(answer.psn);
        if content.packets(mtu) > age {
            return;
        }
        self.unsent.retain(|a| a.end(mtu) != answer.end(mtu));
        if self.unsent.len() < 2 * DEPTH {
            let place = self.unsent.partition_point(|a| expected.since(a.psn) > age);
            if let Some(later) = self.unsent.range(place..).find(|a| !a.repeated) {
                answer.msn = later.msn.wrapping_sub(1) & MAX_24_BITS;
            }
            self.unsent.insert(place, answer);
        }
    }

    /// The next packet or burst. An error is an answer whose memory could not be read.
    pub fn next(
        &mut self,
        settings: &Settings,
        host: &mut impl Host,
        burst: u32,
    ) -> Option<Result<Header, Answer>> {
        let answer = self.unsent.pop_front()?;
        let response = |body| Header {
            msn: answer.msn,
            ..settings.header(body, answer.psn)
        };
        let target = match answer.content {
            Content::Memory(target) => target,
            Content::Word(word) => return Some(Ok(response(Body::AtomicResponse(word)))),
        };
        let part = target.first(burst.max(settings.mtu()));
        let has_pd = settings.service != Service::Xrc || host.select_srq(answer.srq).is_ok();
        if !has_pd || host.read(part).is_err() {
            return Some(Err(answer));
        }
        let header = Header {
            packets: Content::Memory(part).packets(settings.mtu()),
            bytes: part.bytes,
            first: !answer.begun,
            last: part.bytes == target.bytes,
            ..response(Body::ReadResponse)
        };
        if !header.last {
            self.unsent.push_front(Answer {
                psn: answer.psn.plus(header.packets),
                content: Content::Memory(target.after(part.bytes)),
                begun: true,
                ..answer
            });
        }
        Some(Ok(header))
    }
}
