// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What an adapter holds, so that a test can see a leak that the guest's kernel cannot.

use super::{limits::EXTENTS, Hca};

impl Hca {
    /// How many there are of each kind of thing that a driver creates and must destroy.
    pub fn census(&self) -> [(&'static str, usize); 10] {
        let [regions, windows] = self.shared.keys.counts();
        [
            ("contexts", self.contexts.count()),
            ("pds", self.pds.count()),
            ("xrcds", self.xrcds.count()),
            ("regions", regions as usize),
            ("windows", windows as usize),
            ("cqs", self.shared.cqs.count()),
            ("srqs", self.shared.srqs.count()),
            ("qps", self.qps.count()),
            ("attachments", self.groups.attachments()),
            ("extents", EXTENTS - self.shared.quota.left()),
        ]
    }
}
