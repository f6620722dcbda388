// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The switch that every port is cabled to.

/// A port of an adapter, and so the port of the switch at the other end of its cable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    pub node: usize,
    pub port: u8,
}

#[derive(Debug, Default)]
pub(super) struct Switch {
    /// In the order of the switch's ports.
    links: Vec<Link>,
    /// The linear forwarding table: by LID, a place in `links`.
    forwarding: Vec<Option<u8>>,
}

impl Switch {
    /// Plugs in a cable, and forwards `lid` to it.
    pub fn connect(&mut self, link: Link, lid: u16) {
        let lid = usize::from(lid);
        if self.forwarding.len() <= lid {
            self.forwarding.resize(lid + 1, None);
        }
        self.forwarding[lid] = Some(self.links.len() as u8);
        self.links.push(link);
    }

    #[inline]
    pub fn forward(&self, lid: u16) -> Option<Link> {
        let port = (*self.forwarding.get(usize::from(lid))?)?;
        self.links.get(usize::from(port)).copied()
    }

    /// Where a multicast packet goes: with no manager to prune the tree, to every other port.
    pub fn replicate(&self, from: Link) -> impl Iterator<Item = Link> + '_ {
        self.links.iter().copied().filter(move |link| *link != from)
    }
}
