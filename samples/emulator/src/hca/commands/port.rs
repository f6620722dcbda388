// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about ports and their management agents.

use super::{require, Executor};
use crate::hca::Port;
use ferro_abi::{
    command::*,
    counters::Counters,
    port::{is_for_agents, PortInfo},
};
use ferro_ib::{
    management::{self, Origin},
    wire::mad::Mad,
};

impl Executor<'_> {
    fn named_port(&mut self, number: u8) -> Result<&mut Port, Status> {
        self.hca.resources.port_mut(number).ok_or(Status::Invalid)
    }

    pub(super) fn query_port(&mut self, request: &QueryPort) -> Result<PortInfo, Status> {
        Ok(self.named_port(request.port)?.query())
    }

    pub(super) fn query_gid(&mut self, request: &QueryGid) -> Result<Gid, Status> {
        let gid = self.named_port(request.port)?.managed.gid(request.index);
        Ok(Gid {
            bytes: gid.ok_or(Status::Invalid)?,
            reserved: [],
        })
    }

    pub(super) fn query_pkey(&mut self, request: &QueryPkey) -> Result<Pkey, Status> {
        let pkey = self.named_port(request.port)?.managed.pkey(request.index);
        Ok(Pkey {
            value: pkey.ok_or(Status::Invalid)?,
            ..Pkey::default()
        })
    }

    pub(super) fn query_counters(&mut self, request: &QueryCounters) -> Result<Counters, Status> {
        Ok(self.named_port(request.port)?.counters)
    }

    pub(super) fn modify_port(&mut self, request: &ModifyPort) -> Result<Done, Status> {
        let port = &mut self.named_port(request.port)?.managed;
        port.set_capabilities(
            (port.capabilities() | request.set_capabilities) & !request.clear_capabilities,
        );
        Ok(Done::default())
    }

    pub(super) fn set_link(&mut self, request: &SetLink) -> Result<Done, Status> {
        require(request.up <= 1)?;
        self.named_port(request.port)?
            .managed
            .set_enabled(request.up != 0);
        Ok(Done::default())
    }

    pub(super) fn process_mad(&mut self, request: &ProcessMad) -> Result<MadReply, Status> {
        require(is_for_agents(&request.mad))?;
        let origin = Origin {
            port: request.port,
            source_lid: self.named_port(request.port)?.managed.lid(),
            check_m_key: request.ignore_m_key == 0,
            now: self.hca.resources.now,
        };
        let response = management::answer(self.hca, origin, Mad(request.mad));
        Ok(response.map_or_else(MadReply::default, |mad| MadReply {
            mad: mad.0,
            answered: 1,
            ..MadReply::default()
        }))
    }

    pub(super) fn set_description(&mut self, request: &SetDescription) -> Result<Done, Status> {
        if std::mem::replace(&mut self.hca.description, request.text) != request.text {
            for port in &mut self.hca.resources.ports {
                port.managed.trap_local_change(true);
            }
        }
        Ok(Done::default())
    }
}
