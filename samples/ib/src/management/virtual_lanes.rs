// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A port's virtual lanes (VLs): which one a service level takes, and which one sends next.

use crate::wire::{mad::Field, MANAGEMENT_VL};

/// The most VLs that carry data.
pub const DATA_VLS: usize = 8;
/// The length of each of the two arbitration tables.
pub(super) const ARBITRATION_ENTRIES: usize = 8;
/// A weight counts in these.
const WEIGHT_BYTES: i64 = 64;
/// VLHighLimit counts in these.
const HIGH_LIMIT_BYTES: u64 = 4096;
const NO_HIGH_LIMIT: u8 = 255;

/// The VL of each of the 16 service levels, in four bits from the top.
type SlToVl = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ArbitrationEntry {
    pub lane: u8,
    pub weight: u8,
}

/// The low-priority table, and the high-priority one.
pub type ArbitrationTables = [[ArbitrationEntry; ARBITRATION_ENTRIES]; 2];

/// The tables that a manager sets for a port's outgoing packets.
#[derive(Clone, Debug)]
pub(super) struct LaneTables {
    /// By ingress port, as far as any has been set. An adapter has only the first.
    sl_to_vl: Vec<Option<SlToVl>>,
    pub arbitration: ArbitrationTables,
}

impl Default for LaneTables {
    /// All VLs get equal shares.
    fn default() -> Self {
        let equal = std::array::from_fn(|lane| ArbitrationEntry {
            lane: lane as u8,
            weight: 64,
        });
        Self {
            sl_to_vl: Vec::new(),
            arbitration: [equal, Default::default()],
        }
    }
}

impl LaneTables {
    /// Until a manager sets the table, the service levels take the operational VLs in turn.
    #[inline]
    pub fn mapped(&self, ingress: u8, service_level: u8, operational: u8) -> u8 {
        match self.sl_to_vl.get(usize::from(ingress)) {
            Some(Some(table)) => (table >> (60 - 4 * (service_level & 15))) as u8 & 15,
            _ => service_level & (operational - 1),
        }
    }

    /// `None` if the table discards the service level.
    #[inline]
    pub fn lane(&self, ingress: u8, service_level: u8, operational: u8) -> Option<u8> {
        match self.mapped(ingress, service_level, operational) {
            lane if lane < operational => Some(lane),
            lane if lane != MANAGEMENT_VL && operational == 1 => Some(0),
            _ => None,
        }
    }

    pub fn set_sl_to_vl(&mut self, ingress: u8, data: &[u8]) {
        let length = self.sl_to_vl.len().max(usize::from(ingress) + 1);
        self.sl_to_vl.resize(length, None);
        self.sl_to_vl[usize::from(ingress)] = Some(Field(0, 64).get(data));
    }
}

/// Weighted round robin over one table.
///
/// A burst may be longer than a weight. The excess is then owed, so that shares follow the weights.
#[derive(Clone, Debug, Default)]
struct RoundRobin {
    current: usize,
    bytes_left: [i64; ARBITRATION_ENTRIES],
}

impl RoundRobin {
    /// Picks one of the VLs that have a packet ready, and charges it.
    fn pick(&mut self, table: &[ArbitrationEntry], ready: &[u64; DATA_VLS]) -> Option<usize> {
        let bytes = |entry: &ArbitrationEntry| {
            let bytes = *ready.get(usize::from(entry.lane))?;
            (bytes != 0 && entry.weight != 0).then_some(bytes)
        };
        table.iter().find_map(bytes)?;
        loop {
            let (entry, left) = (&table[self.current], &mut self.bytes_left[self.current]);
            match bytes(entry) {
                Some(bytes) if *left > 0 => {
                    *left -= bytes as i64;
                    return Some(entry.lane.into());
                }
                _ => *left = 0.min(*left),
            }
            self.current = (self.current + 1) % table.len();
            let (entry, left) = (&table[self.current], &mut self.bytes_left[self.current]);
            *left += i64::from(entry.weight) * WEIGHT_BYTES;
        }
    }
}

/// The state of a port's arbitration between its data VLs.
#[derive(Clone, Debug, Default)]
pub struct Arbiter {
    tables: [RoundRobin; 2],
    /// What the high-priority table has sent since the other last had a turn.
    high_bytes: u64,
}

impl Arbiter {
    /// The VL that sends next. `ready` has the size of each VL's next packet, or zero if it has none
    /// or lacks credits. A VL without a weight in either table gets what the others leave.
    pub fn pick(
        &mut self,
        tables: &ArbitrationTables,
        high_limit: u8,
        ready: &[u64; DATA_VLS],
    ) -> Option<usize> {
        let mut candidates = (0..DATA_VLS).filter(|&lane| ready[lane] != 0);
        let first = candidates.next()?;
        if candidates.next().is_none() {
            return Some(first);
        }
        let is_over_limit = high_limit != NO_HIGH_LIMIT
            && self.high_bytes >= 1.max(u64::from(high_limit) * HIGH_LIMIT_BYTES);
        for is_high in [!is_over_limit, is_over_limit] {
            let table = usize::from(is_high);
            if let Some(lane) = self.tables[table].pick(&tables[table], ready) {
                self.high_bytes = u64::from(is_high) * (self.high_bytes + ready[lane]);
                return Some(lane);
            }
        }
        Some(first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes that each VL sends, if all have packets of these sizes without end.
    fn shares(tables: &ArbitrationTables, high_limit: u8, ready: [u64; 8]) -> [u64; 8] {
        let (mut arbiter, mut sent) = (Arbiter::default(), [0; 8]);
        while sent.iter().sum::<u64>() < 64 << 20 {
            let lane = arbiter.pick(tables, high_limit, &ready).unwrap();
            sent[lane] += ready[lane];
        }
        sent
    }

    #[test]
    fn shares_follow_the_weights_whatever_the_sizes() {
        for seed in 0..20 {
            let (mut rng, mut tables) = (fastrand::Rng::with_seed(seed), LaneTables::default());
            let low = &mut tables.arbitration[0];
            low.iter_mut().for_each(|entry| entry.weight = rng.u8(8..));
            let weights = low.map(|entry| f64::from(entry.weight));
            let ready = [(); 8].map(|()| rng.u64(1000..=65536));
            let sent = shares(&tables.arbitration, 0, ready);
            for (sent, weight) in sent.into_iter().zip(weights) {
                let due = f64::from(64 << 20) * weight / weights.iter().sum::<f64>();
                assert!((sent as f64 - due).abs() < 150_000.0, "{sent} for {due}");
            }
        }
    }

    #[test]
    fn high_priority_yields_only_at_its_limit() {
        let mut tables = LaneTables::default().arbitration;
        tables[1][0] = std::mem::take(&mut tables[0][1]);
        let ready = [4096, 4096, 0, 0, 0, 0, 0, 0];
        for (limit, low_mib) in [(0, 32), (3, 16), (255, 0)] {
            assert_eq!(shares(&tables, limit, ready)[0], low_mib << 20);
        }
    }
}
