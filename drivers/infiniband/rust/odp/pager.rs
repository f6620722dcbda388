// SPDX-License-Identifier: GPL-2.0

//! What a device's regions share: the workers that fault pages in, and a table by lkey.

use super::{mirror::Mirror, workers::Workers, Fault};
use crate::mr::UserRange;
use kernel::{
    new_mutex,
    prelude::*,
    rbtree::RBTree,
    sync::{Arc, Mutex},
};

/// Where a driver reports a region's page faults. It may be cloned, kept for any time and used in
/// any context.
#[derive(Clone)]
pub struct PageFaults {
    mirror: Arc<Mirror>,
    workers: Arc<Workers>,
}

impl PageFaults {
    /// Has a worker answer the fault, through [`PageTable`](super::PageTable), unless the region
    /// has gone by then. Faults that take long hold up no other until one user has hundreds of
    /// them, and then only that user's.
    ///
    /// # Errors
    ///
    /// After any error the driver must report the fault again later. Memory may be short, too many
    /// faults may be waiting, or the region's registration may still be under way.
    pub fn report(&self, fault: Fault) -> Result {
        if !self.mirror.was_opened() {
            return Err(EAGAIN);
        }
        self.workers.resolve(&self.mirror, fault)
    }
}

/// What `ibv_advise_mr` needs to know of a region.
#[derive(Clone)]
pub(super) struct Listing {
    pub(super) mirror: Arc<Mirror>,
    /// With the IOVA that work requests use.
    pub(super) range: UserRange,
    /// The address of its `ib_pd`.
    pub(super) pd: usize,
}

pub(super) type Listings = Arc<Mutex<RBTree<u32, Listing>>>;

/// Dropping it waits for the workers, so that none outlives its module.
pub(crate) struct Pager {
    pub(super) workers: Arc<Workers>,
    /// By lkey.
    pub(super) listings: Listings,
}

impl Pager {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            workers: Workers::new()?,
            listings: Arc::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL)?,
        })
    }

    pub(super) fn faults_of(&self, mirror: &Arc<Mirror>) -> PageFaults {
        PageFaults {
            mirror: mirror.clone(),
            workers: self.workers.clone(),
        }
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        self.workers.stop();
    }
}
