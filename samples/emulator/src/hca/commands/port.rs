// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about ports and their management agents.

use super::{require, Executor};
use crate::hca::{limits::ROCE_GIDS, EthernetPort, GidEntry, Port};
use ferro_abi::{
    command::*,
    port::{is_for_agents, PortInfo, NO_VLAN},
};
use ferro_ib::{
    management::{self, Origin},
    wire::{
        ethernet::{is_group_mac, MAX_VLAN},
        mad::{class, Mad},
        roce::path_mtu_for,
    },
};

impl Executor<'_> {
    pub(super) fn named_port(&mut self, number: u8) -> Result<&mut Port, Status> {
        self.hca.resources.port_mut(number).ok_or(Status::Invalid)
    }

    fn ethernet_port(&mut self, number: u8) -> Result<&mut EthernetPort, Status> {
        self.named_port(number)?
            .ethernet
            .as_mut()
            .ok_or(Status::Unsupported)
    }

    pub(super) fn set_gid(&mut self, request: &SetGid) -> Result<Done, Status> {
        let SetGid {
            gid,
            mac,
            vlan,
            index,
            port,
            ..
        } = *request;
        let port = self.ethernet_port(port)?;
        require(index < ROCE_GIDS && !is_group_mac(mac) && (vlan <= MAX_VLAN || vlan == NO_VLAN))?;
        let vlan = (vlan != NO_VLAN).then_some(vlan);
        port.set_gid(
            index.into(),
            (gid != [0; 16]).then_some(GidEntry { gid, mac, vlan }),
        );
        Ok(Done::default())
    }

    pub(super) fn set_netdev(&mut self, request: &SetNetdev) -> Result<Done, Status> {
        let port = self.ethernet_port(request.port)?;
        require(request.up <= 1)?;
        port.is_netdev_up = request.up != 0;
        self.hca
            .port_mut(request.port)
            .set_mtu(path_mtu_for(request.mtu));
        Ok(Done::default())
    }

    pub(super) fn query_port(&mut self, request: &QueryPort) -> Result<PortInfo, Status> {
        Ok(self.named_port(request.port)?.query())
    }

    pub(super) fn query_gid(&mut self, request: &QueryGid) -> Result<Gid, Status> {
        let port = self.named_port(request.port)?;
        let gid = match &port.ethernet {
            None => port.managed.gid(request.index),
            Some(_) if request.index >= ROCE_GIDS => None,
            Some(own) => Some(own.gid(request.index).copied().unwrap_or_default().gid),
        };
        Ok(Gid {
            bytes: gid.ok_or(Status::Invalid)?,
            reserved: [],
        })
    }

    pub(super) fn query_pkey(&mut self, request: &QueryPkey) -> Result<Pkey, Status> {
        require(request.index < self.hca.resources.tables().pkeys)?;
        let pkey = self.named_port(request.port)?.managed.pkey(request.index);
        Ok(Pkey {
            value: pkey.ok_or(Status::Invalid)?,
            ..Pkey::default()
        })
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
        let has_agent = self.named_port(request.port)?.ethernet.is_none()
            || Mad(request.mad).class() == class::PERFORMANCE;
        if !has_agent {
            return Ok(MadReply::default());
        }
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
