// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands and their replies.

use crate::{GID, LONG, MAC, PATH, PATH_HEX, SHAPE, SHAPES};
use ferro_abi::{command::*, counters::Counters, memory::*, port::PortInfo, qp::*};

#[test]
fn device() {
    encodes! {
        CommandHeader[32] {
            extents_address: LONG, extents: 1, status: 2, done: 3, opcode: 0x51, polling: 4,
            extent_list: 5,
        } => "8877665544332211 01000000 02000000 03000000 5100 04 05";
        Extent[16] { address: LONG, bytes: 0x1000 } => "8877665544332211 0010000000000000";
        Done[8] {} => "";
        Created[8] { number: 0x010203 } => "03020100";
        QueryDevice[8] {} => "";
        AddExtents[8] {} => "";
        CreateEventQueue[16] { ring: SHAPE, number: 3 } => "00400000 40000000 03000000";
        SetShadowDoorbell[8] { address: LONG } => "8877665544332211";
        Allocate[8] { kind: 2 } => "02";
        Destroy[8] { number: 0x0102, kind: 6 } => "02010000 06";
        DeviceInfo[128] {
            features: Features::DOORBELL_STRIDE, node_guid: LONG, firmware_version: 2, max_region_bytes: 3,
            max_contexts: 4, max_pds: 5, max_xrcds: 6, max_regions: 7, max_windows: 8, max_cqs: 9,
            max_srqs: 10, max_qps: 11, max_multicast_groups: 12, max_qps_per_group: 13,
            pkeys: 14, gids: 15, ports: 16, event_queues: 17, max_counter_sets: 18,
            memory_address: LONG, memory_bytes: 19,
        } => "0100000000000000 8877665544332211 0200000000000000 0300000000000000 \
              04000000 05000000 06000000 07000000 08000000 09000000 \
              0a000000 0b000000 0c000000 0d000000 0e00 0f00 10 11 1200 8877665544332211 13000000";
    }
}

#[test]
fn ports() {
    encodes! {
        QueryPort[8] { port: 2 } => "02";
        QueryGid[8] { index: 0x0103, port: 2 } => "0301 02";
        Gid[16] { bytes: GID } => "fe800000000000000102030405060708";
        QueryPkey[8] { index: 0x0103, port: 2 } => "0301 02";
        Pkey[8] { value: 0x8001 } => "0180";
        QueryCounters[8] { port: 2 } => "02";
        Counters[384] { values: [LONG; 48] } => "8877665544332211".repeat(48);
        ModifyPort[16] { set_capabilities: 4, clear_capabilities: 8, port: 2 }
            => "04000000 08000000 02";
        SetLink[8] { port: 2, up: 1 } => "02 01";
        ProcessMad[264] { mad: [7; 256], port: 2, ignore_m_key: 1 } => "07".repeat(256) + "02 01";
        MadReply[264] { mad: [7; 256], answered: 1 } => "07".repeat(256) + "01";
        SetDescription[64] { text: ferro_abi::port::description("HCA") } => "48 43 41".to_owned() + &"00".repeat(61);
        PortInfo[64] {
            capabilities: 1, bad_pkeys: 2, qkey_violations: 3, lid: 4, sm_lid: 5, state: 6,
            physical_state: 7, lmc: 8, sm_service_level: 9, max_mtu: 10, active_mtu: 11,
            active_width: 12, active_speed: 13, virtual_lanes: 14, subnet_timeout: 15,
            mac: MAC, extended_speed: 0x0100,
        } => "01000000 02000000 03000000 0400 0500 06 07 08 09 0a 0b 0c 0d 0e 0f 020304050607 0001";
        SetGid[32] { gid: GID, mac: MAC, vlan: 0x0abc, index: 0x0103, port: 2 }
            => "fe800000000000000102030405060708 020304050607 bc0a 0301 02";
        SetNetdev[8] { mtu: 9000, port: 2, up: 1 } => "28230000 02 01";
    }
}

#[test]
fn regions_cqs_and_srqs() {
    encodes! {
        CreateRegion[32] {
            iova: LONG, bytes: 1, pd: 2, access: Access::RELAXED_ORDERING, max_pages: 3, kind: 4,
        } => "8877665544332211 0100000000000000 02000000 00001000 03000000 04";
        ModifyRegion[32] {
            iova: LONG, bytes: 1, pd: 2, access: Access::FLUSH_GLOBAL, key: 3,
            changes: RegionChanges::ACCESS,
        } => "8877665544332211 0100000000000000 02000000 00010000 03000000 04000000";
        CreateCq[32] { cookie: LONG, ring: SHAPE, event_queue: 2, flags: CqFlags::TIMESTAMPS }
            => "8877665544332211 00400000 40000000 02000000 01000000";
        ModerateCq[8] { cq: 5, count: 6, period: 7 } => "05000000 0600 0700";
        ResizeCq[16] { ring: SHAPE, cq: 5 } => "00400000 40000000 05000000";
        CreateSrq[32] { cookie: LONG, ring: SHAPE, pd: 1, xrcd: 2, cq: 3 }
            => "8877665544332211 00400000 40000000 01000000 02000000 03000000";
        ModifySrq[24] { ring: SHAPE, srq: 5, changes: SrqChanges::LIMIT, limit: 6 }
            => "00400000 40000000 05000000 02000000 06000000";
        QuerySrq[8] { srq: 5 } => "05000000";
        SrqInfo[16] { ring: SHAPE, limit: 6 } => "00400000 40000000 06000000";
    }
}

#[test]
fn paging_and_device_memory() {
    encodes! {
        CreateOdpRegion[48] {
            iova: LONG, bytes: 1, pd: 2, access: Access::REMOTE_READ, address: 3, cookie: 5,
        } => "8877665544332211 0100000000000000 02000000 04000000 0300000000000000 0500000000000000";
        MapPages[16] { address: LONG, key: 2, writable: 1 } => "8877665544332211 02000000 01";
        UnmapPages[24] { address: LONG, bytes: 1, key: 2 }
            => "8877665544332211 0100000000000000 02000000";
        FailPageFault[24] { address: LONG, key: 3, token: 4, error: 2 }
            => "8877665544332211 03000000 04000000 02";
        ReplayPageFaults[8] {} => "";
        RevokeRegion[8] { key: 2 } => "02000000";
        AllocateMemory[8] { bytes: 2, alignment: 3 } => "02000000 03";
        ReadMemory[8] { offset: 2, bytes: 3 } => "02000000 03000000";
        MemoryData[472] { data: [7; 472] } => "07".repeat(472);
        WriteMemory[480] { offset: 2, bytes: 3, data: [7; 472] }
            => "02000000 03000000".to_owned() + &"07".repeat(472);
    }
}

#[test]
fn counter_sets() {
    encodes! {
        CreateCounterSet[8] { port: 2 } => "02";
        BindCounterSet[8] { qp: 2, set: 3 } => "02000000 03000000";
        QueryCounterSet[8] { set: 3 } => "03000000";
    }
}

#[test]
fn qps() {
    let zeros = |bytes: usize| "00".repeat(bytes);
    let only_path = QpAttributes {
        path: PATH,
        ..Default::default()
    };
    encodes! {
        CreateQp[64] {
            cookie: LONG, rings: SHAPES, context: 1, pd: 2, send_cq: 3, receive_cq: 4, srq: 5,
            xrcd: 6, qp_type: 9, flags: QpFlags::BLOCK_MULTICAST_LOOPBACK, port: 7,
        } => "8877665544332211 08000000 00020000 00400000 40000000 \
              01000000 02000000 03000000 04000000 05000000 06000000 09 02 07";
        QpAttributes[128] {
            alternate_path: PATH, access: Access::LOCAL_WRITE, qkey: 2, receive_psn: 3,
            send_psn: 4, destination_qpn: 5, pkey_index: 6, alternate_pkey_index: 7, state: 8,
            port: 9, path_mtu: 10, timeout: 11, alternate_timeout: 12, retry_count: 13,
            rnr_retry: 14, min_rnr_timer: 15, max_reads_out: 16, max_reads_in: 17,
            migration_state: 18, notify_drained: 19, draining: 20, destination_mac: MAC,
        } => zeros(32) + PATH_HEX + "01000000 02000000 03000000 04000000 05000000 0600 0700 \
              08 09 0a 0b 0c 0d 0e 0f 10 11 12 13 14 020304050607";
        ModifyQp[144] { attributes: only_path, qp: 1, mask: QpMask::DEST_QPN, from: 3 }
            => format!("{PATH_HEX} {} 01000000 00001000 03", zeros(96));
        QueryQp[8] { qp: 0x0102 } => "02010000";
        Multicast[24] { gid: GID, qp: 2, lid: 0xc003, attach: 1 }
            => "fe800000000000000102030405060708 02000000 03c0 01";
    }
}
