// SPDX-License-Identifier: GPL-2.0

//! Counters for QPs.

use crate::{device::Ferro, hca::Handle, qp::Qp};
use core::{iter::empty, num::NonZero};
use ferro_abi::{
    command::{BindCounterSet, CreateCounterSet, ObjectKind, QueryCounterSet, NO_OBJECT},
    counters::Counters,
};
use kernel::prelude::*;

pub(crate) struct CounterSet<'a> {
    handle: Handle<'a>,
    number: NonZero<u32>,
}

/// Copies as many counters as the core has names for.
pub(crate) fn copy(counters: &Counters, values: &mut [u64]) {
    let pairs = values.iter_mut().zip(counters.values);
    pairs.for_each(|(value, counter)| *value = counter);
}

fn bind(qp: &Qp<'_>, set: u32) -> Result {
    let command = BindCounterSet {
        qp: qp.handle.number,
        set,
        reserved: [],
    };
    qp.handle.hca.control.run(command).map(drop)
}

#[vtable]
impl<'a> rdma::counter_set::Operations<Ferro<'a>> for CounterSet<'a> {
    fn create(driver: &Ferro<'a>, port: u32) -> Result<impl PinInit<Self, Error>> {
        let command = CreateCounterSet {
            port: port.try_into()?,
            ..Default::default()
        };
        let handle = Handle::create(&driver.0, ObjectKind::CounterSet, command, empty())?;
        let number = NonZero::new(handle.number).ok_or(EPROTO)?;
        Ok(Ok(Self { handle, number }))
    }

    fn number(&self) -> NonZero<u32> {
        self.number
    }

    fn bind(&self, qp: &Qp<'a>) -> Result {
        bind(qp, self.handle.number)
    }

    fn unbind(qp: &Qp<'a>) -> Result {
        match bind(qp, NO_OBJECT) {
            Err(_) if qp.handle.hca.control.is_dead() => Ok(()),
            result => result,
        }
    }

    fn read(&self, values: &mut [u64]) -> Result {
        let command = QueryCounterSet {
            set: self.handle.number,
            ..Default::default()
        };
        copy(&self.handle.hca.control.run(command)?, values);
        Ok(())
    }
}
