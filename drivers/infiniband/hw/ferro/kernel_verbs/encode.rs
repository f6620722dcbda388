// SPDX-License-Identifier: GPL-2.0

//! Turning the kernel's work requests into queue entries, and the device's completions into its.

use crate::{device::Ferro, dma::KernelRing, mr::region_rights};
use ferro_abi::{
    completion::{self, CompletionOpcode},
    port::NO_VLAN,
    work::{self, ReceiveHeader, SendHeader, SendOpcode},
};
use kernel::prelude::*;
use rdma::kernel_verbs::{
    Completion, CompletionFlags, Destination, Details, Extra, FastRegistration, IpVersion, Opcode,
    Operation, Remote, RoceSource, SendRequest, Sge, Status,
};
use zerocopy::transmute;

type Operands = [u64; 6];

fn remote(remote: Remote, operand: u64, compare: u64) -> Operands {
    transmute!(work::Remote {
        address: remote.address,
        key: remote.key,
        operand,
        compare,
        ..Default::default()
    })
}

fn datagram(destination: &Destination<'_, Ferro<'_>>) -> Operands {
    transmute!(work::Datagram {
        path: destination.address.path,
        destination_mac: destination.address.destination_mac.unwrap_or_default(),
        qpn: destination.qpn,
        qkey: destination.qkey,
        pkey_index: destination.pkey_index,
        ..Default::default()
    })
}

fn registration(request: &FastRegistration<'_, Ferro<'_>>) -> Result<Operands> {
    if !request.page_bytes.is_power_of_two() {
        return Err(EINVAL);
    }
    Ok(transmute!(work::FastRegister {
        iova: request.iova,
        bytes: request.bytes,
        page_list: request.region.page_list_address().ok_or(EINVAL)?,
        key: request.key,
        access: region_rights(request.access),
        pages: request.pages,
        page_shift: request.page_bytes.ilog2() as u8,
        ..Default::default()
    }))
}

/// The opcode, the immediate data or key, and the operands.
fn operation(operation: &Operation<'_, Ferro<'_>>) -> Result<(SendOpcode, u32, Operands)> {
    Ok(match *operation {
        Operation::Send(extra, ref destination) => {
            let operands = destination.as_ref().map(datagram).unwrap_or_default();
            match extra {
                Extra::None => (SendOpcode::Send, 0, operands),
                Extra::Immediate(data) => (SendOpcode::SendWithImmediate, data, operands),
                Extra::Invalidate(key) => (SendOpcode::SendWithInvalidate, key, operands),
            }
        }
        Operation::Write(to, None) => (SendOpcode::Write, 0, remote(to, 0, 0)),
        Operation::Write(to, Some(data)) => {
            (SendOpcode::WriteWithImmediate, data, remote(to, 0, 0))
        }
        Operation::Read(from) => (SendOpcode::Read, 0, remote(from, 0, 0)),
        Operation::CompareSwap {
            remote: word,
            compare,
            swap,
        } => (SendOpcode::CompareSwap, 0, remote(word, swap, compare)),
        Operation::FetchAdd(word, addend) => (SendOpcode::FetchAdd, 0, remote(word, addend, 0)),
        Operation::LocalInvalidate(key) => (SendOpcode::LocalInvalidate, key, Operands::default()),
        Operation::Register(ref request) => (SendOpcode::FastRegister, 0, registration(request)?),
    })
}

/// Writes SGEs after a header of `at` bytes, and returns their count.
fn write_sges(ring: &KernelRing, index: u32, at: usize, sges: &[Sge], most: u32) -> Result<u16> {
    if sges.len() > most as usize {
        return Err(EINVAL);
    }
    for (place, sge) in sges.iter().enumerate() {
        let sge = work::Sge {
            address: sge.address,
            bytes: sge.bytes,
            key: sge.key,
            reserved: [],
        };
        ring.write_entry(index, at + place * size_of_val(&sge), sge.as_bytes())?;
    }
    Ok(sges.len() as u16)
}

/// Writes inline data after a send header, and returns its length.
fn write_inline<'d>(
    ring: &KernelRing,
    index: u32,
    pieces: impl Iterator<Item = &'d [u8]>,
) -> Result<u16> {
    let mut written = 0;
    for piece in pieces {
        if piece.len() > ring.geometry.inline_bytes() as usize - written {
            return Err(EINVAL);
        }
        ring.write_entry(index, size_of::<SendHeader>() + written, piece)?;
        written += piece.len();
    }
    Ok(written as u16)
}

pub(super) fn write_send(
    ring: &KernelRing,
    index: u32,
    request: &SendRequest<'_, Ferro<'_>>,
) -> Result {
    use work::SendFlags;

    let (opcode, immediate_or_key, operands) = operation(&request.operation)?;
    let flags = SendFlags(request.flags.0 as u8) & SendFlags::KNOWN.without(SendFlags::INLINE);
    let (flags, count) = match request.inline_data() {
        Some(pieces) => (
            flags | SendFlags::INLINE,
            write_inline(ring, index, pieces)?,
        ),
        None => (
            flags,
            write_sges(
                ring,
                index,
                size_of::<SendHeader>(),
                request.sges,
                ring.geometry.send_sges(),
            )?,
        ),
    };
    let header = SendHeader {
        id: index.into(),
        opcode: opcode as u8,
        flags,
        count,
        immediate_or_key,
        operands,
        reserved: [],
    };
    ring.write_entry(index, 0, header.as_bytes())
}

pub(super) fn write_receive(ring: &KernelRing, index: u32, id: u32, sges: &[Sge]) -> Result {
    let sges = write_sges(
        ring,
        index,
        size_of::<ReceiveHeader>(),
        sges,
        ring.geometry.receive_sges(),
    )?;
    ring.write_entry(
        index,
        0,
        ReceiveHeader {
            id: id.into(),
            sges,
            ..Default::default()
        }
        .as_bytes(),
    )
}

pub(super) fn read_completion(entry: &completion::Completion) -> Completion {
    // Here the kernel's numbers are not user space's, which the device uses.
    let flag = |theirs, ours| match entry.flags.contains(theirs) {
        true => ours,
        false => CompletionFlags::default(),
    };
    let ip_version = match entry.ip_version {
        4 => Some(IpVersion::V4),
        6 => Some(IpVersion::V6),
        _ => None,
    };
    Completion {
        status: Status::try_from(u32::from(entry.status)).unwrap_or(Status::General),
        opcode: match CompletionOpcode::from_raw(entry.opcode) {
            Some(CompletionOpcode::FastRegister) => Opcode::Register,
            _ => Opcode::try_from(u32::from(entry.opcode)).unwrap_or(Opcode::Send),
        },
        flags: flag(completion::CompletionFlags::GRH, CompletionFlags::GRH)
            | flag(
                completion::CompletionFlags::IMMEDIATE,
                CompletionFlags::IMMEDIATE,
            )
            | flag(
                completion::CompletionFlags::INVALIDATED,
                CompletionFlags::INVALIDATED,
            ),
        immediate_or_key: entry.immediate_or_key,
        roce: ip_version.map(|ip_version| RoceSource {
            ip_version,
            vlan: (entry.vlan != NO_VLAN).then_some(entry.vlan),
        }),
        details: Details {
            vendor_err: entry.vendor_error,
            byte_len: entry.bytes,
            src_qp: entry.source_qpn,
            slid: entry.source_lid.into(),
            pkey_index: entry.pkey_index,
            sl: entry.service_level,
            dlid_path_bits: entry.path_bits,
            port_num: entry.port.into(),
        },
    }
}

#[cfg(CONFIG_INFINIBAND_FERRO_KUNIT_TEST)]
#[kunit_tests(ferro_cqes)]
mod tests {
    use super::*;
    use completion::{CompletionFlags as Flags, CompletionStatus};

    fn decode(change: impl FnOnce(&mut completion::Completion)) -> Completion {
        let mut entry = completion::Completion::default();
        change(&mut entry);
        read_completion(&entry)
    }

    #[test]
    fn each_field_reaches_its_place() {
        let seen = decode(|entry| {
            (entry.bytes, entry.immediate_or_key, entry.source_qpn) = (1, 2, 3);
            (entry.vendor_error, entry.pkey_index, entry.source_lid) = (4, 5, 6);
            (entry.service_level, entry.path_bits, entry.port) = (7, 8, 9);
        });
        let expected = Details {
            byte_len: 1,
            src_qp: 3,
            vendor_err: 4,
            pkey_index: 5,
            slid: 6,
            sl: 7,
            dlid_path_bits: 8,
            port_num: 9,
        };
        assert_eq!((seen.details, seen.immediate_or_key), (expected, 2));
    }

    #[test]
    fn flags_get_the_kernels_numbers() {
        for (theirs, ours) in [
            (Flags::GRH, CompletionFlags::GRH),
            (Flags::IMMEDIATE, CompletionFlags::IMMEDIATE),
            (Flags::INVALIDATED, CompletionFlags::INVALIDATED),
            (Flags(!Flags::KNOWN.0), CompletionFlags::default()),
        ] {
            assert_eq!(decode(|entry| entry.flags = theirs).flags, ours);
        }
    }

    #[test]
    fn opcodes_get_the_kernels_numbers() {
        for (theirs, ours) in [
            (CompletionOpcode::Read, Opcode::Read),
            (CompletionOpcode::FastRegister, Opcode::Register),
            (CompletionOpcode::LocalInvalidate, Opcode::LocalInvalidate),
            (CompletionOpcode::Receive, Opcode::Receive),
        ] {
            assert_eq!(decode(|entry| entry.opcode = theirs as u8).opcode, ours);
        }
    }

    #[test]
    fn only_success_is_success() {
        for raw in 0..=u8::MAX {
            let status = decode(|entry| entry.status = raw).status;
            match CompletionStatus::from_raw(raw) {
                Some(known) => assert_eq!(status as u32, known as u32),
                None => assert!(status != Status::Success),
            }
        }
    }
}
