// SPDX-License-Identifier: GPL-2.0

//! Telling programs that their CQs will get no more completions. Polling makes no system call, so
//! the only way to reach them is through the rings.

use crate::{hca::Hca, user_ring::UserRing};
use core::ops::Deref;
use ferro_abi::ring::Word;
use kernel::{
    new_mutex,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, Mutex},
};

/// The rings of all users' CQs on one adapter.
#[pin_data]
pub(crate) struct UserCqs<'a> {
    #[pin]
    table: Mutex<Table<'a>>,
}

struct Table<'a> {
    rings: RBTree<usize, Arc<UserRing<'a>>>,
    failed: bool,
}

impl<'a> UserCqs<'a> {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            table <- new_mutex!(Table { rings: RBTree::new(), failed: false }),
        })
    }

    /// Marks every ring as failed, and refuses new ones.
    pub(crate) fn fail(&self) {
        let mut table = self.table.lock();
        table.failed = true;
        for ring in table.rings.values() {
            let word = ring.geometry.word_offset(Word::Failed);
            // The word is within the ring, and rings are pinned for writing.
            let _ = ring.memory.write(word, 1u32.as_bytes());
        }
    }
}

/// Fails the users' CQs when it is dropped.
pub(crate) struct FailOnDrop<'a>(pub(crate) Arc<Hca<'a>>);

impl Drop for FailOnDrop<'_> {
    fn drop(&mut self) {
        self.0.user_cqs.fail();
    }
}

/// A CQ's ring, which is in the adapter's table for as long as it lasts.
pub(crate) struct CqRing<'a> {
    hca: Arc<Hca<'a>>,
    ring: Arc<UserRing<'a>>,
}

impl<'a> CqRing<'a> {
    pub(crate) fn new(hca: &Arc<Hca<'a>>, ring: UserRing<'a>) -> Result<Self> {
        let ring = Arc::new(ring, GFP_KERNEL)?;
        let node = RBTreeNode::new(Arc::as_ptr(&ring).addr(), ring.clone(), GFP_KERNEL)?;
        let mut table = hca.user_cqs.table.lock();
        if table.failed {
            return Err(EIO);
        }
        table.rings.insert(node);
        Ok(Self {
            hca: hca.clone(),
            ring,
        })
    }
}

impl<'a> Deref for CqRing<'a> {
    type Target = UserRing<'a>;

    fn deref(&self) -> &Self::Target {
        &self.ring
    }
}

impl Drop for CqRing<'_> {
    fn drop(&mut self) {
        let key = Arc::as_ptr(&self.ring).addr();
        self.hca.user_cqs.table.lock().rings.remove(&key);
    }
}
