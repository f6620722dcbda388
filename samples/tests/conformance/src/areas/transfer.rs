// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Data arrives intact, for every opcode, size and SGE layout.

use super::prelude::*;

tests! {
    small_sizes: ALL_TYPES,
    large_sizes: CONNECTED,
    mtu_boundaries: CONNECTED,
    alignments: ALL_TYPES,
    zero_length: ALL_TYPES,
    zero_length_needs_no_key: RELIABLE,
    short_send_into_long_receive: ALL_TYPES,
    inline_sizes: ALL_TYPES,
    inline_is_copied_at_post: RELIABLE,
    scatter_lists: ALL_TYPES,
    scatter_across_regions: RELIABLE,
    pipelined: RELIABLE,
    both_ways_at_once,
}

fn small_sizes(dev: &Device) -> Result {
    let pair = dev.pair()?;
    for len in [1, 2, 3, 4, 5, 7, 8, 9, 63, 64, 65, 255, 256, 257, 1000] {
        pair.transfers()
            .iter()
            .for_each(|&transfer| pair.check(transfer, len));
    }
    Ok(())
}

fn large_sizes(dev: &Device) -> Result {
    let mtu = dev.context.port(1)?.active_mtu;
    let pair = dev.pair_with_attr(
        Setup {
            bytes: 8 << 20,
            ..Setup::default()
        },
        |attr| attr.path_mtu = mtu,
    )?;
    for len in [16 << 10, (64 << 10) + 1, (1 << 20) - 1] {
        pair.transfers()
            .iter()
            .for_each(|&transfer| pair.check(transfer, len));
    }
    for &transfer in pair.transfers().iter().step_by(2) {
        pair.check(transfer, 8 << 20);
    }
    Ok(())
}

fn mtu_boundaries(dev: &Device) -> Result {
    let mut pair = dev.unconnected_pair(Setup::default())?;
    for code in 1..=dev.context.port(1)?.active_mtu {
        pair.attr.path_mtu = code;
        pair.reconnect()?;
        let mtu = 128 << code;
        for len in [
            mtu - 1,
            mtu,
            mtu + 1,
            2 * mtu - 1,
            2 * mtu,
            2 * mtu + 1,
            3 * mtu,
        ] {
            pair.transfers()
                .iter()
                .for_each(|&transfer| pair.check(transfer, len));
        }
    }
    Ok(())
}

/// Every pair of alignments, across a page boundary.
fn alignments(dev: &Device) -> Result {
    let pair = dev.pair()?;
    for (near, far) in (0..64).map(|pair| (pair / 8, pair % 8)) {
        let len = 41 + near + 3 * far;
        for &transfer in pair.transfers() {
            pair.check_segments(
                transfer,
                &[(PAGE - 24 + near, len)],
                &[(PAGE - 16 + far, len)],
            );
        }
    }
    Ok(())
}

fn zero_length(dev: &Device) -> Result {
    let pair = dev.pair()?;
    for &transfer in pair.transfers() {
        pair.check_segments(transfer, &[], &[]);
        pair.check(transfer, 0);
    }
    pair.check_traffic();
    Ok(())
}

/// UCX flushes a connection with such a write.
fn zero_length_needs_no_key(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let nowhere = Remote::default();
    pair.post_and_expect(Op::Write(nowhere), Data::Inline(vec![]), Status::SUCCESS);
    pair.post_and_expect(Op::Write(nowhere), vec![], Status::SUCCESS);
    pair.post_and_expect(Op::Read(nowhere), vec![], Status::SUCCESS);
    pair.check_traffic();
    Ok(())
}

fn short_send_into_long_receive(dev: &Device) -> Result {
    let pair = dev.pair_with(Setup {
        sges: 3,
        ..Setup::default()
    })?;
    for len in [0, 1, 99, 100, 101, 700] {
        pair.check_segments(
            Transfer::Send,
            &[(0, len)],
            &[(900, 100), (100, 700), (2000, 5000)],
        );
    }
    Ok(())
}

fn inline_sizes(dev: &Device) -> Result {
    let pair = dev.pair_with(Setup {
        inline: 256,
        sges: 3,
        ..Setup::default()
    })?;
    for &transfer in pair
        .transfers()
        .iter()
        .filter(|&&transfer| transfer != Transfer::Read)
    {
        for len in (0..=17).chain([63, 64, 65, 127, 128, 129, 255, 256]) {
            pair.check_inline(transfer, &[(3, len)], &[(5, len)]);
        }
        pair.check_inline(transfer, &[(500, 1), (7, 222), (300, 33)], &[(1, 256)]);
        pair.check_inline(transfer, &[(500, 5), (7, 0), (300, 6)], &[(1, 11)]);
    }
    Ok(())
}

/// The send cannot be delivered before its source has changed, since no receive is posted.
fn inline_is_copied_at_post(dev: &Device) -> Result {
    let pair = dev.pair_with(Setup {
        inline: 64,
        ..Setup::default()
    })?;
    let mut source = pattern::bytes(64, 1);
    pair.post(&[pair.wr(Op::Send, Data::Inline(vec![&source]))])?;
    source.fill(0);
    std::hint::black_box(&source);
    pair.receive(1)?;
    expect_success(&pair.send_cq, 0);
    expect_success(&pair.recv_cq, 1);
    assert_same_bytes(&pair.remote.read(0, 64), &pattern::bytes(64, 1));
    Ok(())
}

fn scatter_lists(dev: &Device) -> Result {
    check_random_lists(
        &dev.pair_with(Setup {
            sges: LIST as u32,
            ..Setup::default()
        })?,
        false,
    );
    Ok(())
}

/// The most entries in the lists of [`check_random_lists`].
pub const LIST: usize = 7;

/// Cuts `len` bytes into unequal segments, some empty, in descending order of address.
fn random_segments(random: &mut pattern::Random, len: usize) -> Vec<Segment> {
    let mut cuts: Vec<_> = (0..random.below(LIST))
        .map(|_| random.below(len + 1))
        .collect();
    cuts.extend([0, len]);
    cuts.sort_unstable();
    let slots = cuts.windows(2).enumerate();
    slots
        .map(|(slot, cut)| ((LIST - slot) * 4000 + random.below(100), cut[1] - cut[0]))
        .collect()
}

/// Transfers seeded SGE lists with every opcode that takes them.
pub fn check_random_lists(pair: &QpPair, inline: bool) {
    let longest = match (inline, pair.requester.kind()) {
        (true, _) => pair.requester.cap().max_inline_data as usize,
        (false, QpType::UD) => 1024,
        (false, _) => 3500,
    };
    let mut random = pattern::Random(7);
    for round in 0..12 {
        for &transfer in pair.transfers() {
            let len = if round < 2 {
                3
            } else {
                1 + random.below(longest)
            };
            let local = random_segments(&mut random, len);
            let remote = if transfer.is_send() {
                random_segments(&mut random, len)
            } else {
                vec![(round, len)]
            };
            match inline && transfer != Transfer::Read {
                true => pair.check_inline(transfer, &local, &remote),
                false => pair.check_segments(transfer, &local, &remote),
            }
        }
    }
}

fn scatter_across_regions(dev: &Device) -> Result {
    let pair = dev.pair_with(Setup {
        sges: 2,
        ..Setup::default()
    })?;
    let sources = [
        dev.region(1500, Access::empty())?,
        dev.region(700, Access::empty())?,
    ];
    let sinks = [
        dev.region(200, FULL_ACCESS)?,
        dev.region(2000, FULL_ACCESS)?,
    ];
    let whole = |mr: &Mr| mr.sge(0, mr.size());
    let bytes = |pair: &[Mr; 2]| [pair[0].to_vec(), pair[1].to_vec()].concat();
    pair.receive_into(1, &sinks.each_ref().map(whole))?;
    pair.post_and_expect(
        Op::Send,
        sources.each_ref().map(whole).to_vec(),
        Status::SUCCESS,
    );
    assert_eq!(expect_success(&pair.recv_cq, 1).byte_len, 2200);
    assert_same_bytes(&bytes(&sinks), &bytes(&sources));
    Ok(())
}

/// Mixed opcodes complete in order, with more reads posted than `max_rd_atomic`.
fn pipelined(dev: &Device) -> Result {
    const COUNT: usize = 90;
    const SLOT: usize = 5000;
    let pair = dev.pair_with(Setup {
        bytes: COUNT * SLOT,
        depth: COUNT as u32,
        ..Setup::default()
    })?;
    let (mut near, mut far) = (
        pattern::bytes(COUNT * SLOT, 1),
        pattern::bytes(COUNT * SLOT, 2),
    );
    pair.local.write(0, &near);
    pair.remote.write(0, &far);

    let mut random = pattern::Random(3);
    let (mut requests, mut receives) = (Vec::new(), Vec::new());
    for (id, offset) in (0..).zip((0..COUNT * SLOT).step_by(SLOT)) {
        let len = random.below(SLOT);
        let range = offset..offset + len;
        let op = [
            Op::Send,
            Op::Write(pair.remote.at(offset)),
            Op::Read(pair.remote.at(offset)),
        ][random.below(3)];
        if let Op::Read(_) = op {
            near[range.clone()].copy_from_slice(&far[range]);
        } else {
            far[range.clone()].copy_from_slice(&near[range]);
        }
        if let Op::Send = op {
            receives.push(RecvWr::new(id, pair.remote.sge(offset, SLOT)));
        }
        requests.push(pair.wr(op, pair.local.sge(offset, len)).id(id));
    }
    pair.post_receives(&receives)?;
    pair.post(&requests)?;
    for request in &requests {
        assert_eq!(
            expect_success(&pair.send_cq, request.id).opcode,
            request.op.completes_as()
        );
    }
    for receive in &receives {
        expect_success(&pair.recv_cq, receive.id);
    }
    assert_same_bytes(&pair.local.to_vec(), &near);
    assert_same_bytes(&pair.remote.to_vec(), &far);
    Ok(())
}

fn both_ways_at_once(dev: &Device) -> Result {
    const LEN: usize = 300_000;
    let pair = dev.pair_with(Setup {
        bytes: 2 * LEN,
        ..Setup::default()
    })?;
    let source = dev.region(LEN, FULL_ACCESS)?;
    let ends = [
        (&pair.requester, &pair.send_cq, &pair.local, &pair.remote),
        (&pair.responder, &pair.recv_cq, &pair.remote, &pair.local),
    ];
    for (qp, _, own, peer) in ends {
        qp.post_send(&[
            pair.wr(Op::Read(source.at(0)), own.sge(0, LEN)).id(1),
            pair.wr(Op::Write(peer.at(LEN)), source.sge(0, LEN)).id(2),
        ])?;
    }
    for (_, cq, own, peer) in ends {
        expect_success(cq, 1);
        expect_success(cq, 2);
        assert_same_bytes(&own.read(0, LEN), &source.to_vec());
        assert_same_bytes(&peer.read(LEN, LEN), &source.to_vec());
    }
    Ok(())
}
