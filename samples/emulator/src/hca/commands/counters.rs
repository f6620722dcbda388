// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about the counters of ports and of QPs.

use super::{created, existing, Executor};
use crate::hca::counter_sets::CounterSet;
use ferro_abi::{command::*, counters::Counters};

impl Executor<'_> {
    pub(super) fn query_counters(&mut self, request: &QueryCounters) -> Result<Counters, Status> {
        let port = self.named_port(request.port)?;
        let mut counters = port.counters;
        for (value, in_sets) in counters.values.iter_mut().zip(port.counted_in_sets.values) {
            // A multicast packet counts once for the port, and once for each of its receivers.
            *value = value.wrapping_sub(in_sets);
        }
        Ok(counters)
    }

    pub(super) fn create_counter_set(
        &mut self,
        request: &CreateCounterSet,
    ) -> Result<Created, Status> {
        self.named_port(request.port)?;
        created(self.hca.resources.counter_sets.insert(|_| CounterSet {
            port: request.port,
            counters: Counters::default(),
        }))
    }

    pub(super) fn bind_counter_set(&mut self, request: &BindCounterSet) -> Result<Done, Status> {
        if request.set != NO_OBJECT {
            existing(self.hca.resources.counter_sets.get(request.set))?;
        }
        existing(self.hca.qps.table.get_mut(request.qp))?
            .context
            .counter_set = request.set;
        Ok(Done::default())
    }

    pub(super) fn query_counter_set(
        &mut self,
        request: &QueryCounterSet,
    ) -> Result<Counters, Status> {
        existing(self.hca.resources.counter_sets.get(request.set)).map(|set| set.counters)
    }
}
