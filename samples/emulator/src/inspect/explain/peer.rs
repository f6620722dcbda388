// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Finding the cause of a failure on the way to the peer, or at the peer.

use super::{mtu_hint, name, paging, roce, Explanation, QpRecord};
use crate::{
    fabric::{PortId, Subnet},
    hca::Qp,
    inspect::{
        faults::Injector,
        qp_info::{owner_of, QpId, QpInfo},
    },
};
use ferro_abi::{
    cause::Cause,
    qp::{QpAttributes, QpState, QpType},
};
use ferro_control::fault::Owner;
use ferro_ib::{
    management::PortState,
    wire::{ethernet::ip_address, mad::GSI_QPN, mtu_bytes, Body, Packet, Route},
};
use std::{collections::HashMap, fmt, net::Ipv6Addr, time::Duration};

/// What a requester has seen of its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Symptom {
    NoResponse,
    RnrNak,
    Nak,
}

impl Symptom {
    /// `None` if the cause is local.
    pub fn of(cause: Cause) -> Option<Self> {
        match cause {
            Cause::NoResponse | Cause::PsnSequence => Some(Self::NoResponse),
            Cause::NoReceive => Some(Self::RnrNak),
            Cause::Refused => Some(Self::Nak),
            _ => None,
        }
    }
}

/// One end of a connection.
struct End<'a> {
    id: QpId,
    name: String,
    qp: &'a Qp,
    attributes: &'a QpAttributes,
    /// The QP's own port, or for a peer the one that has the destination LID.
    port: PortId,
    /// The addresses of the packets that the QP sends.
    route: Route,
}

impl fmt::Display for End<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// The outcome of a check. An error says what is wrong.
pub(super) type Checked<T = ()> = Result<T, String>;

pub(super) struct Diagnosis<'a> {
    pub subnet: &'a Subnet,
    pub injector: &'a Injector,
    pub records: &'a HashMap<QpId, QpRecord>,
}

impl Diagnosis<'_> {
    /// The finished line of an explanation.
    pub fn line(&self, explanation: &Explanation) -> String {
        let line = format!(
            "{}: {}",
            name(self.subnet.first_node, explanation.qp),
            explanation.text
        );
        match explanation.symptom.zip(self.end(explanation.qp)) {
            Some((symptom, own)) => format!("{line}: {}", self.cause_of(symptom, &own)),
            None => line,
        }
    }

    /// Why a QP has stopped, or last rejected a packet.
    pub fn reason(&self, qp: QpId) -> Option<&str> {
        self.records.get(&qp)?.reason.as_deref()
    }

    /// Says why a UC or UD message that is about to be sent will not arrive, if it will not.
    pub fn unreliable_loss(
        &self,
        sender: QpId,
        Packet { route, header }: &Packet,
    ) -> Option<String> {
        let is_unicast = header.destination_qpn > GSI_QPN && !route.is_multicast();
        if header.service.is_reliable()
            || !header.first
            || !is_unicast
            || self.leaves_cluster(route)
        {
            return None;
        }
        let own = self
            .end(sender)
            .filter(|own| owner_of(&own.qp.context) == Owner::User)?;
        let check = || {
            let peer = self.find_peer(route, header.destination_qpn)?;
            self.check_peer(&own, route, &peer)?;
            self.check_mtu(peer.port, "a packet's payload", header.packet_bytes())?;
            match (header.body, peer.attributes.qkey) {
                (Body::Datagram { qkey, .. }, wanted) if qkey != wanted => Err(format!(
                    "remote_qkey is {qkey:#x}, but {peer} has qkey {wanted:#x}"
                )),
                _ => Ok(()),
            }
        };
        let (reason, qp_type) = (check().err()?, own.qp.context.qp_type);
        Some(format!("{own}: a {qp_type} message is lost: {reason}"))
    }

    fn end(&self, id @ (node, qpn): QpId) -> Option<End<'_>> {
        let hca = &self.subnet.hcas[node];
        let qp = hca.qps.get(qpn)?;
        let attributes = &qp.context.attributes;
        // A QP in RESET has no port yet.
        let port = attributes.port.max(1);
        let route = (hca.resources.port(port)?).route(
            &attributes.path,
            attributes.pkey_index,
            attributes.destination_mac,
        );
        Some(End {
            id,
            name: name(self.subnet.first_node, id),
            qp,
            attributes,
            port: PortId { node, port },
            route,
        })
    }

    fn cause_of(&self, symptom: Symptom, own: &End<'_>) -> String {
        let QpAttributes {
            destination_qpn,
            timeout,
            retry_count,
            rnr_retry,
            ..
        } = *own.attributes;
        match (symptom, self.find_peer(&own.route, destination_qpn)) {
            (Symptom::NoResponse, peer) => {
                let mut own_side = self.check_port(own.port);
                // A peer outside the cluster cannot be looked at, but this end's own MTU can.
                if self.leaves_cluster(&own.route) {
                    own_side = own_side.and(self.check_path_mtu(own, own.port));
                }
                let peer = own_side.and(peer);
                let (Ok(reason) | Err(reason)) =
                    peer.and_then(|peer| self.check_connection(own, &peer));
                if timeout == 0 {
                    return format!("{reason} (timeout 0 waits for ever)");
                }
                let wait = Duration::from_nanos(4096 << timeout);
                format!("{reason} (timeout {timeout} is {wait:.1?} a try, and retry_cnt is {retry_count})")
            }
            (Symptom::Nak, Ok(peer)) => {
                // A read that fails after its response has begun rejects no packet.
                let faults = &self.subnet.hcas[peer.id.0].resources.page_faults;
                let failure = paging::describe_failure(faults, Cause::PageFault);
                let reason = (self.reason(peer.id).or(failure.as_deref()))
                    .unwrap_or("it refused the request");
                format!("at {peer}, {reason}")
            }
            (Symptom::RnrNak, Ok(peer)) => {
                if let Some(fault) = self.page_fault(&peer) {
                    return format!("{fault}, and rnr_retry is {rnr_retry} (7 waits for ever)");
                }
                let detail = match self.injector.last_hit_on(peer.id) {
                    Some(number) => format!(", or fault {number} made it say so"),
                    None if QpInfo::new(peer.id.1, &peer.qp.context).has_srq => {
                        " to its SRQ".into()
                    }
                    None => String::new(),
                };
                format!("{peer} had no receive posted{detail}, and rnr_retry is {rnr_retry} (7 waits for ever)")
            }
            (_, Err(reason)) => reason,
        }
    }

    fn page_fault(&self, end: &End<'_>) -> Option<String> {
        let fault = self.subnet.hcas[end.id.0]
            .resources
            .page_faults
            .pending_on(end.id.1)?;
        Some(format!(
            "{end} waits for {}",
            paging::describe_pending(fault)
        ))
    }

    pub fn port_name(&self, id: PortId) -> String {
        self.subnet.topology.port_name(id)
    }

    pub fn check_port(&self, id: PortId) -> Checked {
        let subnet = self.subnet;
        let trouble = match subnet.port(id).state() {
            _ if subnet.is_unplugged(id) => "a fault took the link down",
            PortState::Active => return Ok(()),
            _ if !subnet.hcas[id.node].is_running() => "its adapter has stopped",
            _ if subnet.is_roce => "its network interface is down or has gone",
            PortState::Down => match subnet.topology.peer(id) {
                None => "it has no cable",
                Some(peer) if !subnet.has_power(peer.node) => "a fault took its switch down",
                Some(_) => "its link is down",
            },
            _ => "no subnet manager has activated it",
        };
        Err(format!("{} is not active: {trouble}", self.port_name(id)))
    }

    fn check_path_mtu(&self, own: &End<'_>, port: PortId) -> Checked {
        self.check_mtu(port, "path_mtu", mtu_bytes(own.attributes.path_mtu))
    }

    fn check_mtu(&self, id: PortId, what: &str, bytes: u32) -> Checked {
        match self.subnet.mtu(id) {
            mtu if bytes <= mtu => Ok(()),
            mtu => Err(format!(
                "{what} is {bytes} bytes, but the link of {} has an MTU of {mtu}{}",
                self.port_name(id),
                mtu_hint(self.subnet.is_roce)
            )),
        }
    }

    fn find_ib_port(&self, route: &Route) -> Checked<PortId> {
        let (subnet, lid) = (self.subnet, route.destination_lid);
        let Some(port) = subnet.port_with_lid(lid) else {
            let other = subnet.other_node_with_lid(lid);
            let owner = other.map_or(format!("no port has dlid {lid}"), |node| {
                let label = &subnet.topology.nodes[node].label;
                format!("dlid {lid} is {label}, which has no guest")
            });
            let describe = |id: PortId| {
                format!(
                    "node{} port {} has {}",
                    id.node,
                    id.port,
                    subnet.port(id).lid()
                )
            };
            let lids = Vec::from_iter(subnet.ports().map(describe)).join(", ");
            return Err(format!("{owner}; {lids}"));
        };
        self.check_port(port)?;
        if let Some(grh) = route
            .grh
            .filter(|grh| !subnet.port(port).has_gid(grh.destination))
        {
            let [wanted, own] = [
                grh.destination,
                subnet.port(port).gid(0).unwrap_or_default(),
            ]
            .map(Ipv6Addr::from);
            return Err(format!(
                "dgid is {wanted}, but the port with LID {lid} has GID {own}"
            ));
        }
        Ok(port)
    }

    /// The QP that packets with these addresses reach.
    fn find_peer(&self, route: &Route, qpn: u32) -> Checked<End<'_>> {
        let (port @ PortId { node, .. }, address) = match route.ethernet.zip(route.grh) {
            Some((ethernet, grh)) => {
                let port = self.find_roce_port(route, ethernet, grh)?;
                self.check_port(port)?;
                (port, ip_address(grh.destination).to_string())
            }
            None => (
                self.find_ib_port(route)?,
                format!("LID {}", route.destination_lid),
            ),
        };
        let Some(peer) = self.end((node, qpn)) else {
            let of_users = QpInfo::in_service(&self.subnet.hcas[node])
                .filter(|(_, qp)| qp.owner == Owner::User);
            let numbers = Vec::from_iter(of_users.take(8).map(|(_, qp)| format!("{:#x}", qp.qpn)));
            let others = match numbers.is_empty() {
                true => "no program there has a QP in service".into(),
                false => format!("programs there have {}", numbers.join(", ")),
            };
            return Err(format!(
                "node{} ({address}) has no QP {qpn:#x}, so the number is wrong or the QP was \
                 destroyed; {others}",
                self.subnet.first_node + node
            ));
        };
        Ok(End { port, ..peer })
    }

    /// Checks that the peer accepts packets that come by `route`.
    fn check_peer(&self, own: &End<'_>, route: &Route, peer: &End<'_>) -> Checked {
        let (theirs, state, found) = (peer.attributes, peer.qp.state(), peer.qp.context.qp_type);
        let wanted = match own.qp.context.qp_type {
            QpType::XrcInitiator => QpType::XrcTarget,
            same => same,
        };
        let port = self.subnet.port(peer.port);
        Err(if found != wanted {
            format!("{peer} is of type {found}, not {wanted}")
        } else if matches!(state, QpState::Reset | QpState::Init) {
            format!("{peer} is in {state}, and takes packets only from RTR on")
        } else if state == QpState::Error {
            let reason = self.reason(peer.id).unwrap_or("it has failed");
            format!("{peer} is in ERR: {reason}")
        } else if theirs.port != peer.port.port {
            let address = match route.ethernet {
                Some(_) => "dgid".into(),
                None => format!("dlid {}", route.destination_lid),
            };
            format!(
                "{peer} is on port {}, but {address} is port {}",
                theirs.port, peer.port.port
            )
        } else if !port.shares_partition(theirs.pkey_index, route.pkey) {
            format!(
                "pkey_index {} here is P_Key {:#06x}, which does not go with P_Key {:#06x} at \
                 pkey_index {} of {peer}",
                own.attributes.pkey_index, route.pkey, peer.route.pkey, theirs.pkey_index
            )
        } else if !wanted.is_datagram() && route.ethernet.is_some() {
            return roce::check_reverse(route, &peer.route, &peer.name);
        } else if !wanted.is_datagram() && theirs.path.destination_lid != route.source_lid {
            format!(
                "{peer} has dlid {}, but this end has LID {}",
                theirs.path.destination_lid, route.source_lid
            )
        } else {
            return Ok(());
        })
    }

    /// Checks a connection in both directions. If it is right, returns what else may have happened.
    fn check_connection(&self, own: &End<'_>, peer: &End<'_>) -> Checked<String> {
        self.check_peer(own, &own.route, peer)?;
        let QpAttributes {
            destination_qpn,
            receive_psn,
            ..
        } = *peer.attributes;
        let (send_psn, expected) = (own.attributes.send_psn, peer.qp.query().receive_psn);
        if destination_qpn != own.id.1 {
            return Err(format!(
                "{peer} has dest_qp_num {destination_qpn:#x}, so it does not answer to this QP"
            ));
        }
        if receive_psn != send_psn {
            return Err(format!(
                "sq_psn here was {send_psn:#x}, but {peer} had rq_psn {receive_psn:#x} and \
                 expects PSN {expected:#x}"
            ));
        }
        for port in [own.port, peer.port] {
            self.check_path_mtu(own, port)?;
        }
        (self.find_peer(&peer.route, own.id.1))
            .map_err(|reason| format!("the answers of {peer} go astray: {reason}"))?;
        self.page_fault(peer).map_or(Ok(()), Err)?;
        // As long as all retries take, and one more.
        let (timeout, tries) = (
            own.attributes.timeout,
            u64::from(own.attributes.retry_count) + 2,
        );
        let loss = |end: &End<'_>| {
            let (at, place) = self.records.get(&end.id)?.last_loss.as_ref()?;
            (timeout == 0 || self.subnet.now() - at <= (4096 << timeout) * tries)
                .then_some((at, place))
        };
        match (loss(own), loss(peer)) {
            (Some(lost), answer) if Some(lost) >= answer => {
                return Ok(format!("its packets were lost {}", lost.1))
            }
            (_, Some((_, place))) => return Ok(format!("the answers of {peer} were lost {place}")),
            _ => {}
        }
        let last_hit = |end: &End<'_>| self.injector.last_hit_on(end.id);
        Ok(match last_hit(own).or(last_hit(peer)) {
            Some(number) => format!("fault {number} hit the packets between this QP and {peer}"),
            None if self.subnet.has_slow_links() => format!(
                "{peer} is ready and expects PSN {expected:#x}, so it was not ready in time, or a \
                 round trip over these links takes longer than the timeout"
            ),
            None => format!(
                "{peer} is ready and expects PSN {expected:#x}, so it was not ready or not \
                 reachable in time"
            ),
        })
    }
}
