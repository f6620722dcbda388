// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command queue's shadow doorbell, which the device may poll so that the driver need not ring.

use super::{require, Executor};
use crate::hca::{dma::BusError, Hca};
use ferro_abi::{
    command::{Done, SetShadowDoorbell, Status},
    ring::{Word, CONTROL_WORDS_BYTES},
};
use std::sync::atomic::{fence, Ordering};

impl Executor<'_> {
    pub(super) fn set_shadow_doorbell(
        &mut self,
        request: &SetShadowDoorbell,
    ) -> Result<Done, Status> {
        require(request.address % CONTROL_WORDS_BYTES as u64 == 0)?;
        self.hca
            .memory()
            .store(request.address + Word::DoorbellOff as u64, 0)?;
        self.hca.commands.shadow = Some(request.address);
        Ok(Done::default())
    }
}

impl Hca {
    /// Turns the command doorbell off. The caller must call [`Self::stop_polling_commands`].
    pub fn start_polling_commands(&mut self) {
        self.with_shadow(|hca, shadow| hca.memory().store(shadow + Word::DoorbellOff as u64, 1));
    }

    /// Takes the commands that the shadow doorbell announces, and says whether one is waiting.
    pub fn poll_commands(&mut self) -> bool {
        self.with_shadow(|hca, shadow| {
            let count = hca.memory().load(shadow + Word::SoftwareIndex as u64)?;
            if !hca.commands.submit(count) {
                hca.fail();
            }
            Ok(())
        });
        self.has_command()
    }

    /// Turns the command doorbell on, and says whether a command is waiting.
    pub fn stop_polling_commands(&mut self) -> bool {
        self.with_shadow(|hca, shadow| hca.memory().store(shadow + Word::DoorbellOff as u64, 0));
        // Pairs with the driver's barrier: either it sees the word cleared, or we see its count.
        fence(Ordering::SeqCst);
        self.poll_commands()
    }

    /// A shadow doorbell that cannot be reached is as fatal as the queue itself.
    fn with_shadow(&mut self, access: impl FnOnce(&mut Self, u64) -> Result<(), BusError>) {
        if (self.commands.shadow).is_some_and(|shadow| access(self, shadow).is_err()) {
            self.fail();
        }
    }
}
