// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A subnet manager's changes to a port, and the M_Key that protects it.

use super::{ManagedPort, PortEvent, PortState, GUIDS, PKEYS};
use crate::{
    management::{
        port_info::{self as info, Record},
        MadStatus, Origin, Trap,
    },
    wire::mad::{method, Field, Mad},
    Nanos,
};

const SECOND: Nanos = 1_000_000_000;

/// What an SMP may read of PortInfo.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MKeyAccess {
    Full,
    HideMKey,
}

impl ManagedPort {
    /// Checks an SMP's M_Key. `None` if the SMP must be dropped.
    pub(in crate::management) fn check_m_key(
        &mut self,
        mad: &Mad,
        origin: Origin,
    ) -> Option<MKeyAccess> {
        if self.lease_ends.take_if(|end| *end <= origin.now).is_some() {
            self.set(info::M_KEY_PROTECTION, 0);
        }
        if !origin.check_m_key {
            return Some(MKeyAccess::Full);
        }
        if [0, mad.get(Mad::M_KEY)].contains(&self.get(info::M_KEY)) {
            self.lease_ends = None;
            return Some(MKeyAccess::Full);
        }
        match (mad.method(), self.get(info::M_KEY_PROTECTION)) {
            (method::GET, 0) => return Some(MKeyAccess::Full),
            (method::GET, 1) => return Some(MKeyAccess::HideMKey),
            _ => {}
        }
        let lease = self.get(info::M_KEY_LEASE);
        self.lease_ends = self
            .lease_ends
            .or((lease != 0).then_some(origin.now + lease * SECOND));
        self.count(info::M_KEY_VIOLATIONS, 1);
        self.raise(Trap::BadMKey {
            source_lid: origin.source_lid,
            request: Box::new(*mad),
        });
        None
    }

    pub(in crate::management) fn port_info(&self, local_port: u8, access: MKeyAccess) -> Record {
        let mut record = self.info;
        info::LOCAL_PORT.set(&mut record, local_port.into());
        if access == MKeyAccess::HideMKey {
            info::M_KEY.set(&mut record, 0);
        }
        record
    }

    /// Applies all of a Set of PortInfo, or none. Port 0 of a switch has no cable, and keeps its
    /// states.
    pub(in crate::management) fn set_port_info(
        &mut self,
        wanted: &[u8],
        has_cable: bool,
    ) -> Result<(), MadStatus> {
        use PortState::*;
        let is_end_port = self.guids[0] != 0;
        let merged = info::merged(self.info, wanted, is_end_port)?;
        let asked = |field: Field| if has_cable { field.get(wanted) } else { 0 };
        let state = match (asked(info::STATE), self.state()) {
            (0, _) => None,
            (code, now) => match (PortState::from_raw(code as u8), now) {
                (Some(Down), _) => Some(Down),
                (Some(same), _) if same == now => None,
                (Some(next @ Armed), Init) | (Some(next @ Active), Armed) => Some(next),
                _ => return Err(MadStatus::BadValue),
            },
        };
        let enabled = match asked(info::PHYSICAL_STATE) {
            0 => None,
            info::POLLING => Some(true),
            info::DISABLED => Some(false),
            _ => return Err(MadStatus::BadValue),
        };

        let before = std::mem::replace(&mut self.info, merged);
        let watched = [
            (info::LID, PortEvent::LidChange),
            (info::LMC, PortEvent::LidChange),
            (info::GID_PREFIX, PortEvent::GidChange),
            (info::SM_LID, PortEvent::SmChange),
            (info::SM_SL, PortEvent::SmChange),
        ];
        for (_, change) in watched
            .iter()
            .filter(|(field, _)| field.get(&before) != field.get(&merged))
        {
            self.events.insert(*change);
        }
        if info::CLIENT_REREGISTER.get(wanted) != 0 {
            self.events.insert(PortEvent::ClientReregister);
        }
        match state {
            Some(Down) => self.retrain(),
            Some(state) => self.enter(state),
            None => {}
        }
        if let Some(enabled) = enabled {
            self.set_enabled(enabled);
            self.retrain();
        }
        Ok(())
    }

    pub(in crate::management) fn set_pkeys(&mut self, pkeys: [u16; PKEYS as usize]) {
        if std::mem::replace(&mut self.pkeys, pkeys) != pkeys {
            self.events.insert(PortEvent::PkeyChange);
        }
    }

    /// Sets the alias GUIDs. The port's own, the first, is read-only.
    pub(in crate::management) fn set_guids(&mut self, mut guids: [u64; GUIDS as usize]) {
        guids[0] = self.guids[0];
        if std::mem::replace(&mut self.guids, guids) != guids {
            self.events.insert(PortEvent::GidChange);
        }
    }
}
