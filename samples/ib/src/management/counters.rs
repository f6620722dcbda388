// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What a port counts on its link.

use crate::wire::Packet;

macro_rules! counters {
    ($($counter:ident $name:literal,)*) => {
        /// Data is in words of four bytes, headers included.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum PortCounter {
            $($counter,)*
        }

        impl PortCounter {
            /// With the names that `perfquery` prints.
            pub const ALL: &[(&str, Self)] = &[$(($name, Self::$counter),)*];
        }
    };
}

counters! {
    SymbolErrors "SymbolErrorCounter",
    LinkRecoveries "LinkErrorRecoveryCounter",
    LinkDowned "LinkDownedCounter",
    ReceiveErrors "PortRcvErrors",
    RemotePhysicalErrors "PortRcvRemotePhysicalErrors",
    RelayErrors "PortRcvSwitchRelayErrors",
    Discards "PortXmitDiscards",
    SendConstraintErrors "PortXmitConstraintErrors",
    ReceiveConstraintErrors "PortRcvConstraintErrors",
    LinkIntegrityErrors "LocalLinkIntegrityErrors",
    ExcessiveOverruns "ExcessiveBufferOverrunErrors",
    Vl15Dropped "VL15Dropped",
    SendWait "PortXmitWait",
    Qp1Dropped "QP1Dropped",
    SentData "PortXmitData",
    ReceivedData "PortRcvData",
    SentPackets "PortXmitPkts",
    ReceivedPackets "PortRcvPkts",
    SentUnicast "PortUnicastXmitPkts",
    ReceivedUnicast "PortUnicastRcvPkts",
    SentMulticast "PortMulticastXmitPkts",
    ReceivedMulticast "PortMulticastRcvPkts",
    LocalPhysicalErrors "PortLocalPhysicalErrors",
    MalformedPackets "PortMalformedPktErrors",
    BufferOverruns "PortBufferOverrunErrors",
    DlidMappingErrors "PortDLIDMappingErrors",
    VlMappingErrors "PortVLMappingErrors",
    LoopingErrors "PortLoopingErrors",
    InactiveDiscards "PortInactiveDiscards",
    MtuDiscards "PortNeighborMTUDiscards",
    LifetimeDiscards "PortSwLifetimeLimitDiscards",
    HeadOfQueueDiscards "PortSwHOQLifetimeLimitDiscards",
}

const COUNTERS: usize = PortCounter::ALL.len();

impl PortCounter {
    /// Whether it counts data or packets, and so nothing that has gone wrong.
    pub fn is_traffic(self) -> bool {
        (Self::SentData..=Self::ReceivedMulticast).contains(&self)
    }

    /// The counter that this is a detail of.
    #[inline]
    pub fn summary(self) -> Option<Self> {
        use PortCounter::*;
        match self {
            LocalPhysicalErrors | MalformedPackets | BufferOverruns => Some(ReceiveErrors),
            DlidMappingErrors | VlMappingErrors | LoopingErrors => Some(RelayErrors),
            InactiveDiscards | MtuDiscards | LifetimeDiscards | HeadOfQueueDiscards => {
                Some(Discards)
            }
            _ => None,
        }
    }
}

/// PortCountersExtended is reset apart from the other attributes.
#[derive(Clone, Copy, Debug)]
pub(super) enum CounterView {
    Basic,
    Extended,
}

#[derive(Clone, Debug, Default)]
pub struct PortCounters {
    totals: [u64; COUNTERS],
    /// By view, the totals at their last resets. Most ports of a large fabric never have one.
    baselines: Option<Box<[[u64; COUNTERS]; 2]>>,
}

impl PortCounters {
    /// A detail also adds to its summary.
    #[inline]
    pub fn add(&mut self, counter: PortCounter, amount: u64) {
        for counter in [Some(counter), counter.summary()].into_iter().flatten() {
            self.totals[counter as usize] = self.totals[counter as usize].saturating_add(amount);
        }
    }

    /// Makes every view show this value.
    pub fn set(&mut self, counter: PortCounter, value: u64) {
        self.totals[counter as usize] = value;
        for baselines in self.baselines.iter_mut().flat_map(|views| views.iter_mut()) {
            baselines[counter as usize] = 0;
        }
    }

    /// Keeps the counts of traffic.
    pub fn clear_errors(&mut self) {
        let errors = PortCounter::ALL.iter().filter(|it| !it.1.is_traffic());
        errors.for_each(|&(_, counter)| self.set(counter, 0));
    }

    /// The count since it was last reset in any view.
    pub fn get(&self, counter: PortCounter) -> u64 {
        (self.read(CounterView::Basic, counter)).min(self.read(CounterView::Extended, counter))
    }

    pub(super) fn read(&self, view: CounterView, counter: PortCounter) -> u64 {
        let views = self.baselines.as_deref();
        self.totals[counter as usize] - views.map_or(0, |all| all[view as usize][counter as usize])
    }

    pub(super) fn reset(&mut self, view: CounterView, counter: PortCounter) {
        self.baselines.get_or_insert_default()[view as usize][counter as usize] =
            self.totals[counter as usize];
    }

    #[inline]
    pub fn sent(&mut self, traffic: Traffic) {
        use PortCounter::*;
        self.add_traffic(traffic, [SentData, SentPackets, SentUnicast, SentMulticast]);
    }

    #[inline]
    pub fn received(&mut self, traffic: Traffic) {
        use PortCounter::*;
        self.add_traffic(
            traffic,
            [
                ReceivedData,
                ReceivedPackets,
                ReceivedUnicast,
                ReceivedMulticast,
            ],
        );
    }

    #[inline(always)]
    fn add_traffic(
        &mut self,
        traffic: Traffic,
        [data, packets, unicast, multicast]: [PortCounter; 4],
    ) {
        self.add(data, traffic.words);
        self.add(packets, traffic.packets.into());
        match traffic.is_multicast {
            true => self.add(multicast, traffic.packets.into()),
            false => self.add(unicast, traffic.packets.into()),
        }
    }
}

/// What a packet or a burst adds to the counters of each port that it passes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    words: u64,
    packets: u32,
    is_multicast: bool,
}

impl Traffic {
    /// SMPs are not counted, so that a subnet manager's sweeps do not disturb a measurement.
    #[inline]
    pub fn of(packet: &Packet) -> Self {
        match packet.is_subnet_management() {
            true => Self::default(),
            false => Self {
                words: packet.link_bytes() / 4,
                packets: packet.header.packets,
                is_multicast: packet.route.is_multicast(),
            },
        }
    }
}
