// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The order of the QPs' turns, and how long a control command waits for them.

use ferro_ib::Nanos;
use std::collections::VecDeque;

/// A command waits for the work of earlier doorbells, but for no more work than this.
const MAX_WORK: u32 = 20 << 20;
/// Nor for longer than this. The driver times out after ten seconds.
const MAX_WAIT: Nanos = 500_000_000;

#[derive(Clone, Copy, Default)]
struct Node {
    /// The value of `given` once the node's QPs, and those that they woke, have had their turns.
    horizon: u64,
    /// When its command began to wait, and the work that has been done since.
    command: Option<(Nanos, u32)>,
}

pub(super) struct RunQueue {
    /// Nodes and QP numbers.
    waiting: VecDeque<(usize, u32)>,
    given: u64,
    nodes: Vec<Node>,
}

impl RunQueue {
    pub fn new(nodes: usize) -> Self {
        Self {
            waiting: VecDeque::new(),
            given: 0,
            nodes: vec![Node::default(); nodes],
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    #[inline]
    pub fn push(&mut self, node: usize, qpn: u32) {
        self.waiting.push_back((node, qpn));
        self.extend_horizon(node);
    }

    #[inline]
    pub fn next_turn(&mut self) -> Option<(usize, u32)> {
        self.waiting.pop_front().inspect(|_| self.given += 1)
    }

    /// Makes the node's commands wait for every turn that is queued now.
    #[inline]
    pub fn extend_horizon(&mut self, node: usize) {
        self.nodes[node].horizon = self.given + self.waiting.len() as u64;
    }

    /// Whether a node has a command that has waited enough, after `work` more has been done.
    pub fn command_is_due(
        &mut self,
        node: usize,
        has_command: bool,
        work: u32,
        now: Nanos,
    ) -> bool {
        let node = &mut self.nodes[node];
        let (since, done) = node.command.take().unwrap_or((now, 0));
        let done = done.saturating_add(work);
        let is_due = self.given >= node.horizon || done >= MAX_WORK || now - since >= MAX_WAIT;
        node.command = (has_command && !is_due).then_some((since, done));
        has_command && is_due
    }
}
