// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Automatic path migration.

use super::{Endpoint, Host};
use crate::wire::Header;
use ferro_abi::{event::EventKind, qp::MigrationState};

/// Which of a connected QP's paths a packet could have come by.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub by_primary: bool,
    pub by_alternate: bool,
}

impl Endpoint {
    /// Follows the peer's migration state, and says whether the packet came by the path in use.
    pub(super) fn follow_peer(
        &mut self,
        host: &mut impl Host,
        header: &Header,
        arrival: Arrival,
    ) -> bool {
        if header.migrated && self.is_armed() {
            if arrival.by_alternate {
                self.migrate(host);
            } else if !std::mem::replace(&mut self.migration_refused, true) {
                host.raise(EventKind::PathMigrationError);
            }
            return arrival.by_alternate;
        }
        if !header.migrated && arrival.by_primary && self.can_migrate_in(MigrationState::Rearm) {
            self.settings.attributes.migration_state = MigrationState::Armed as u8;
        }
        arrival.by_primary
    }

    /// Takes a migration state from software.
    pub(super) fn set_migration_state(&mut self, host: &mut impl Host, state: u8) {
        self.migration_refused = false;
        if state == MigrationState::Migrated as u8 && self.is_armed() {
            self.migrate(host);
        }
        self.settings.attributes.migration_state = state;
    }

    pub(super) fn is_armed(&self) -> bool {
        self.can_migrate_in(MigrationState::Armed)
    }

    /// Makes the alternate path the primary one.
    pub(super) fn migrate(&mut self, host: &mut impl Host) {
        let attributes = &mut self.settings.attributes;
        attributes.path = attributes.alternate_path;
        attributes.port = attributes.alternate_path.port;
        attributes.pkey_index = attributes.alternate_pkey_index;
        attributes.timeout = attributes.alternate_timeout;
        attributes.migration_state = MigrationState::Migrated as u8;
        if self.settings.service.is_reliable() {
            self.requester.restart();
        }
        host.raise(EventKind::PathMigrated);
    }

    fn can_migrate_in(&self, state: MigrationState) -> bool {
        let attributes = &self.settings.attributes;
        attributes.migration_state == state as u8 && attributes.alternate_path.port != 0
    }
}
