// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The HCA's own memory.

use crate::pair::*;
use std::collections::BTreeMap;

fn allocate(node: &Node, bytes: u32, alignment: u8) -> Result<u32, Status> {
    node.run(with!(AllocateMemory { bytes, alignment }))
        .map(|created| created.number)
}

fn read(node: &Node, offset: u32, bytes: u32) -> Result<Vec<u8>, Status> {
    let reply = node.run(with!(ReadMemory { offset, bytes }))?;
    Ok(reply.data[..bytes as usize].to_vec())
}

fn write(node: &Node, offset: u32, data: &[u8]) -> Result<Done, Status> {
    let mut request = with!(WriteMemory {
        offset,
        bytes: data.len() as u32
    });
    request.data[..data.len()].copy_from_slice(data);
    node.run(request)
}

#[test]
fn blocks_are_aligned_apart_and_zeroed_and_all_of_the_memory_comes_back() {
    let ([node, _], mut rng) = (Subnet::boot(), fastrand::Rng::with_seed(1));
    let size = node.run(QueryDevice::default()).unwrap().memory_bytes;
    let (mut blocks, mut refusals) = (BTreeMap::new(), 0);
    for _ in 0..1000 {
        let (bytes, alignment) = (rng.u32(8..size / 8), rng.u8(..16));
        let Ok(offset) = allocate(&node, bytes, alignment) else {
            let victim = *rng.choice(blocks.keys()).unwrap();
            node.destroy(ObjectKind::Memory, victim).unwrap();
            blocks.remove(&victim);
            refusals += 1;
            continue;
        };
        assert!(offset % (1 << alignment) == 0 && offset + bytes <= size);
        assert!(blocks
            .iter()
            .all(|(&start, &end)| end <= offset || offset + bytes <= start));
        blocks.insert(offset, offset + bytes);
        for word in [offset, offset + bytes - 4] {
            assert_eq!(read(&node, word, 4), Ok(vec![0; 4]));
            write(&node, word, b"used").unwrap();
        }
    }
    assert!(refusals > 100);
    for &offset in blocks.keys() {
        node.destroy(ObjectKind::Memory, offset).unwrap();
    }
    assert_eq!(read(&node, 0, 4), Err(Status::Invalid));
    for (bytes, alignment) in [(0, 0), (size + 1, 0), (1, 21), (1, 32)] {
        assert_eq!(allocate(&node, bytes, alignment), Err(Status::Invalid));
    }
    assert_eq!(allocate(&node, size, 20), Ok(0));
    assert_eq!(allocate(&node, 1, 0), Err(Status::Exhausted));
    assert_eq!(write(&node, size - 2, b"past"), Err(Status::Invalid));
    assert_eq!(
        node.run(with!(ReadMemory { bytes: 473 })),
        Err(Status::Invalid)
    );
}

#[test]
fn peers_reach_it_through_a_region() {
    let (a, mut b) = pair(QpType::Rc);
    let base = b.node.run(QueryDevice::default()).unwrap().memory_address;
    let offset = [1, 4096].map(|bytes| allocate(&b.node, bytes, 0).unwrap())[1];
    b.buffer = base + u64::from(offset);
    b.key = b.node.register(b.pd, b.buffer, 4096, ALL_RIGHTS);
    write(&b.node, offset, 41u64.as_bytes()).unwrap();
    let add = request(
        Op::FetchAdd,
        Remote {
            operand: 1,
            ..b.at(0)
        },
    );
    assert_eq!(a.perform(add, &[a.sge(0, 8)]), WcStatus::Success);
    assert_eq!(
        a.perform(request(Op::Write, b.at(8)), &[a.sge(0, 8)]),
        WcStatus::Success
    );
    assert_eq!(read(&b.node, offset, 16).unwrap(), [42u64, 41].as_bytes());
}
