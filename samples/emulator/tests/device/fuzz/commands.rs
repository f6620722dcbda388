// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands from node 0's driver, on objects that are in use.

use super::{
    fixture::Fixture,
    input::Input,
    mads::{any_mad, guard},
    posting::{rights, GROUP},
    side::{Side, ARENA, RAM},
};
use crate::pair::*;
use ferro_abi::{memory::Extent, qp::QpRings, Layout};
use zerocopy::FromBytes;

/// The numbers that the driver has been given, dead ones too, by [`ObjectKind`].
struct Numbers([Vec<u32>; 9]);

impl Numbers {
    fn of(fixture: &Fixture) -> Self {
        let ends = [&fixture.subjects[0], &fixture.subjects[2]];
        Self([
            ends.map(|end| end.context).into(),
            vec![fixture.sides[0].pd],
            vec![1],
            fixture.sides[0].areas.iter().map(|area| area.key).collect(),
            ends.map(|end| end.cq.number).into(),
            ends.map(|end| end.srq).into(),
            ends.map(|end| end.qpn).into(),
            vec![0],
            vec![NO_OBJECT, 1],
        ])
    }

    fn pick(&self, input: &mut Input<'_>, kind: ObjectKind) -> u32 {
        input.pick(&self.0[kind as usize])
    }
}

pub fn run(input: &mut Input<'_>) -> usize {
    let mut fixture = Fixture::new(input);
    guard(&fixture);
    let (mut numbers, mut accepted) = (Numbers::of(&fixture), 0);
    // The driver may give this region new rights.
    let side = &mut fixture.sides[0];
    side.buffers.push(side.read_only.clone());
    let mut has_physical_key = false;
    while !input.is_empty() {
        match input.below(16) {
            0..=9 => {
                let (opcode, mut request, bytes) = command(input, &fixture, &numbers);
                input.mutate(&mut request);
                let extents = extents(input, &fixture.sides[0], bytes);
                let Some(number) = execute(&fixture, opcode, &request, &extents) else {
                    continue;
                };
                accepted += 1;
                if let Some(kind) = kind_made(opcode, &request) {
                    numbers.0[kind as usize].push(number);
                }
                has_physical_key |= opcode == Opcode::CreateRegion
                    && parse::<CreateRegion>(&request).kind == RegionKind::Physical as u8;
            }
            10..=13 => fixture.use_queues(input, false),
            14 => fixture.modify_subject(input),
            _ => submit_mutated_header(input, &fixture.sides[0].node),
        }
        // Such a key lets work requests overwrite the command queue.
        if has_physical_key {
            break;
        }
    }
    fixture.sides[0].check_memory();
    fixture.check_bystanders();
    accepted
}

fn parse<T: FromBytes>(request: &[u8]) -> T {
    T::read_from_bytes(request).unwrap()
}

fn kind_made(opcode: Opcode, request: &[u8]) -> Option<ObjectKind> {
    match opcode {
        Opcode::Allocate => ObjectKind::from_raw(parse::<Allocate>(request).kind),
        Opcode::CreateRegion | Opcode::CreateOdpRegion => Some(ObjectKind::Region),
        Opcode::AllocateMemory => Some(ObjectKind::Memory),
        Opcode::CreateCounterSet => Some(ObjectKind::CounterSet),
        Opcode::CreateCq => Some(ObjectKind::Cq),
        Opcode::CreateSrq => Some(ObjectKind::Srq),
        Opcode::CreateQp => Some(ObjectKind::Qp),
        _ => None,
    }
}

/// Returns the first word of the reply. A modification that is refused must change nothing.
fn execute(fixture: &Fixture, opcode: Opcode, request: &[u8], extents: &[Extent]) -> Option<u32> {
    let node = &fixture.sides[0].node;
    let query = || match opcode {
        Opcode::ModifyQp => {
            let qp = parse::<ModifyQp>(request).qp;
            node.run(with!(QueryQp { qp })).map(bytes_of).ok()
        }
        Opcode::ModifySrq => {
            let srq = parse::<ModifySrq>(request).srq;
            node.run(with!(QuerySrq { srq })).map(bytes_of).ok()
        }
        _ => None,
    };
    fixture.settle();
    let before = query();
    let reply = node.run_raw(opcode as u16, request, extents);
    if reply.is_err() && before.is_some() {
        assert_eq!(query(), before, "{opcode:?} failed with {reply:?}");
    }
    reply.ok().map(|address| node.ram.read(address).unwrap())
}

fn bytes_of(value: impl Layout) -> Vec<u8> {
    value.as_bytes().to_vec()
}

fn submit_mutated_header(input: &mut Input<'_>, node: &Node) {
    let mut header = with!(CommandHeader {
        extents: input.pick(&[0, 1, 1024, 1025]),
        extents_address: input.pick(&[2 * PAGE, RAM - 8, u64::MAX - 8]),
    });
    input.mutate(header.as_mut_bytes());
    // These extents could be anywhere, so nothing is made of them.
    header.opcode = input.pick(&[Opcode::QueryDevice as u16, 0, 0xffff]);
    let slot = node.submit(header, &[0; 8]);
    node.subnet.run_for(0);
    assert!(node.is_done(slot));
}

/// About `bytes` of the arena, or of memory that does not exist.
fn extents(input: &mut Input<'_>, side: &Side, bytes: u64) -> Vec<Extent> {
    let mut page = || side.arena + input.below((ARENA / PAGE) as usize) as u64 * PAGE;
    let pieces = (0..bytes).step_by(PAGE as usize);
    let mut extents = Vec::from_iter(pieces.map(|at| extent(page(), PAGE.min(bytes - at))));
    extents.extend(input.rarely().then(|| extent(side.arena, PAGE)));
    input.mutate(extents.as_mut_bytes());
    extents.retain(|extent| {
        let end = extent.address.saturating_add(extent.bytes);
        end > RAM || (extent.address >= side.arena && end <= side.arena + ARENA)
    });
    extents
}

/// A likely request, and the size of the buffer that it needs.
fn command(input: &mut Input<'_>, fixture: &Fixture, numbers: &Numbers) -> (Opcode, Vec<u8>, u64) {
    use ObjectKind::*;
    let (opcode, port) = (input.pick(Opcode::ALL), input.pick(&[1, 2]));
    let (depth, cookie) = (input.pick(&[8, 1, 32, 64]), input.byte().into());
    let receives = Ring::for_receives(depth, input.pick(&[4, 4, 1, 16])).unwrap();
    let completions = Ring::for_completions(depth).unwrap();
    let mut buffer = 0;
    let mut shape = |ring: Ring| {
        buffer = ring.bytes() as u64;
        ring.shape()
    };
    macro_rules! raw {
        ($($request:tt)*) => { bytes_of(with!($($request)*)) };
    }
    let request = match opcode {
        Opcode::QueryDevice => raw!(QueryDevice {}),
        Opcode::AddExtents => {
            buffer = PAGE;
            raw!(AddExtents {})
        }
        Opcode::CreateEventQueue => raw!(CreateEventQueue {
            ring: shape(Ring::for_events(depth).unwrap()),
            number: input.below(6) as u32,
        }),
        // A valid address would be written to, so this starts far from any.
        Opcode::SetShadowDoorbell => raw!(SetShadowDoorbell {
            address: input.pick(&[u64::MAX - 127, u64::MAX])
        }),
        Opcode::Allocate => raw!(Allocate {
            kind: input.below(4) as u8
        }),
        Opcode::Destroy => {
            let kind = input.pick(ObjectKind::ALL);
            raw!(Destroy {
                number: numbers.pick(input, kind),
                kind: kind as u8
            })
        }
        Opcode::QueryPort | Opcode::QueryCounters => raw!(QueryPort { port }),
        Opcode::QueryGid | Opcode::QueryPkey => raw!(QueryGid {
            port,
            index: input.below(20) as u16
        }),
        Opcode::ModifyPort => raw!(ModifyPort {
            port,
            set_capabilities: input.byte().into(),
            clear_capabilities: input.byte().into(),
        }),
        Opcode::SetLink => raw!(SetLink {
            port,
            up: input.flag().into()
        }),
        Opcode::ProcessMad => raw!(ProcessMad {
            port,
            mad: any_mad(input).0
        }),
        Opcode::SetDescription => raw!(SetDescription {
            text: [input.byte(); 64]
        }),
        // An InfiniBand port refuses these. The target `frames` gives them to a RoCE port.
        Opcode::SetGid => raw!(SetGid { port }),
        Opcode::SetNetdev => raw!(SetNetdev { port }),
        Opcode::CreateRegion => {
            let kind = input.pick(&[0, 0, 0, 2, 3, 4]);
            buffer = input.pick(&[PAGE, 1, 9000]) * u64::from(kind == RegionKind::Mapped as u8);
            raw!(CreateRegion {
                iova: input.mostly(0),
                bytes: buffer,
                pd: numbers.pick(input, Pd),
                access: rights(input),
                kind,
            })
        }
        Opcode::ModifyRegion => {
            let changes = RegionChanges(input.below(8) as u32);
            buffer = input.pick(&[PAGE, 1, 9000]) * u64::from(changes.0 % 2);
            raw!(ModifyRegion {
                iova: input.pick(&fixture.sides[0].areas).address,
                bytes: buffer,
                pd: numbers.pick(input, Pd),
                access: rights(input),
                key: numbers.pick(input, Region),
                changes,
            })
        }
        Opcode::CreateOdpRegion => raw!(CreateOdpRegion {
            iova: input.mostly(0),
            bytes: input.pick(&[PAGE, 9000, u64::MAX]),
            pd: numbers.pick(input, Pd),
            access: rights(input),
            address: input.mostly(0),
            cookie,
        }),
        Opcode::MapPages => {
            buffer = input.pick(&[PAGE, 3 * PAGE]);
            raw!(MapPages {
                address: input.pick(&[0, PAGE, PAGE.wrapping_neg()]),
                key: *numbers.0[Region as usize].last().unwrap(),
                writable: input.flag().into(),
            })
        }
        Opcode::UnmapPages => raw!(UnmapPages {
            address: input.pick(&[0, PAGE, PAGE.wrapping_neg()]),
            bytes: input.pick(&[PAGE, PAGE.wrapping_neg()]),
            key: *numbers.0[Region as usize].last().unwrap(),
        }),
        Opcode::FailPageFault => raw!(FailPageFault {
            key: numbers.pick(input, Region),
            token: input.below(3) as u32,
        }),
        Opcode::ReplayPageFaults => raw!(ReplayPageFaults {}),
        Opcode::RevokeRegion => raw!(RevokeRegion {
            key: numbers.pick(input, Region)
        }),
        Opcode::AllocateMemory => raw!(AllocateMemory {
            bytes: input.pick(&[1, 1000, 1 << 19]),
            alignment: input.pick(&[0, 12, 20]),
        }),
        Opcode::ReadMemory => raw!(ReadMemory {
            offset: numbers.pick(input, Memory),
            bytes: input.pick(&[0, 64, 472]),
        }),
        Opcode::WriteMemory => raw!(WriteMemory {
            offset: numbers.pick(input, Memory),
            bytes: input.pick(&[0, 64, 472]),
        }),
        Opcode::ModerateCq => raw!(ModerateCq {
            cq: numbers.pick(input, Cq),
            count: input.below(4) as u16,
            period: input.byte().into(),
        }),
        Opcode::CreateCounterSet => raw!(CreateCounterSet { port }),
        Opcode::BindCounterSet => raw!(BindCounterSet {
            qp: numbers.pick(input, Qp),
            set: numbers.pick(input, CounterSet),
        }),
        Opcode::QueryCounterSet => raw!(QueryCounterSet {
            set: numbers.pick(input, CounterSet)
        }),
        Opcode::CreateCq => raw!(CreateCq {
            cookie,
            ring: shape(completions),
            event_queue: input.pick(&[1, 1, 2]),
        }),
        Opcode::ResizeCq => raw!(ResizeCq {
            ring: shape(completions),
            cq: numbers.pick(input, Cq),
        }),
        Opcode::CreateSrq => {
            let is_xrc = u32::from(input.flag());
            raw!(CreateSrq {
                cookie,
                ring: shape(receives),
                pd: numbers.pick(input, Pd),
                xrcd: numbers.pick(input, Xrcd) * is_xrc,
                cq: numbers.pick(input, Cq) * is_xrc,
            })
        }
        Opcode::ModifySrq => {
            let changes = SrqChanges(input.below(4) as u32);
            let ring = changes.contains(SrqChanges::RING).then(|| shape(receives));
            raw!(ModifySrq {
                ring: ring.unwrap_or_default(),
                srq: numbers.pick(input, Srq),
                changes,
                limit: input.below(10) as u32,
            })
        }
        Opcode::QuerySrq => raw!(QuerySrq {
            srq: numbers.pick(input, Srq)
        }),
        Opcode::CreateQp => {
            let (qp_type, has_srq) = (input.pick(QpType::ALL), input.rarely());
            let rings = QpRings {
                send: Ring::for_sends(depth, 1, 0).filter(|_| qp_type.sends()),
                receive: (qp_type.receives() && !has_srq).then_some(receives),
            };
            buffer = rings.bytes() as u64;
            let mut tie = |needed, kind| numbers.pick(input, kind) * u32::from(needed);
            raw!(CreateQp {
                cookie,
                rings: rings.shapes(),
                context: tie(!qp_type.is_management(), Context),
                pd: tie(qp_type.sends(), Pd),
                send_cq: tie(qp_type.sends(), Cq),
                receive_cq: tie(qp_type.receives(), Cq),
                srq: tie(has_srq, Srq),
                xrcd: tie(!qp_type.sends(), Xrcd),
                qp_type: qp_type as u8,
                port,
            })
        }
        Opcode::ModifyQp => {
            let (subject, to) = (input.pick(&[0, 2]), input.pick(QpState::ALL));
            let wanted = input.pick(&[QpMask::NONE, QpMask::KNOWN]);
            let mut request = fixture.modification(subject, to, wanted);
            if input.rarely() {
                (request.qp, request.from) = (numbers.pick(input, Qp), input.below(4) as u8);
                request.mask = QpMask(input.mostly(request.mask.0.into()) as u32);
            }
            bytes_of(request)
        }
        Opcode::QueryQp => raw!(QueryQp {
            qp: numbers.pick(input, Qp)
        }),
        Opcode::Multicast => raw!(Multicast {
            gid: GROUP.0,
            lid: GROUP.1,
            qp: numbers.pick(input, Qp),
            attach: input.flag().into(),
        }),
    };
    (opcode, request, buffer)
}
