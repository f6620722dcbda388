// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Automatic path migration.

use super::{Endpoint, Event, Host};
use crate::wire::Header;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MigrationState {
    Migrated,
    Rearm,
    Armed,
}

/// Which of a connected QP's paths match the addresses of an incoming packet.
#[derive(Clone, Copy, Debug)]
pub struct PathMatch {
    pub primary: bool,
    pub alternate: bool,
}

impl<W: Copy> Endpoint<W> {
    /// Follows the peer's MigReq bit, and says whether the packet came by the path now in use.
    pub(super) fn follow_peer(
        &mut self,
        host: &mut impl Host<Wqe = W>,
        header: &Header,
        path: PathMatch,
    ) -> bool {
        if header.migrated && self.is_armed() {
            if path.alternate {
                self.migrate(host);
            } else if !std::mem::replace(&mut self.migration_error_raised, true) {
                host.raise(Event::PathMigrationError);
            }
            return path.alternate;
        }
        if !header.migrated && path.primary && self.has_alternate_in(MigrationState::Rearm) {
            self.migration = MigrationState::Armed;
        }
        path.primary
    }

    /// Takes a migration state from software.
    pub(super) fn set_migration_state(
        &mut self,
        host: &mut impl Host<Wqe = W>,
        state: MigrationState,
    ) {
        self.migration_error_raised = false;
        if state == MigrationState::Migrated && self.is_armed() {
            self.migrate(host);
        }
        self.migration = state;
    }

    pub(super) fn is_armed(&self) -> bool {
        self.has_alternate_in(MigrationState::Armed)
    }

    pub(super) fn migrate(&mut self, host: &mut impl Host<Wqe = W>) {
        host.migrate();
        self.settings.timeout = self
            .settings
            .alternate_timeout
            .unwrap_or(self.settings.timeout);
        self.migration = MigrationState::Migrated;
        if self.settings.service.is_reliable() {
            self.requester.restart();
        }
        host.raise(Event::PathMigrated);
    }

    fn has_alternate_in(&self, state: MigrationState) -> bool {
        self.migration == state && self.settings.alternate_timeout.is_some()
    }
}
