// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Bytes arrive intact, whatever the verb, size and shape.

use super::prelude::*;

tests! {
    small_sizes: EVERY,
    large_sizes: CONNECTED,
    mtu_boundaries: CONNECTED,
    alignments: EVERY,
    zero_length: EVERY,
    zero_length_needs_no_key: RELIABLE,
    short_send_into_long_receive: EVERY,
    inline_sizes: EVERY,
    inline_is_copied_at_post: RELIABLE,
    scatter_lists: EVERY,
    scatter_across_regions: RELIABLE,
    pipelined: RELIABLE,
    both_ways_at_once,
}

fn small_sizes(rig: &Rig) -> Result {
    let link = rig.link()?;
    for len in [1, 2, 3, 4, 5, 7, 8, 9, 63, 64, 65, 255, 256, 257, 1000] {
        link.verbs().iter().for_each(|&verb| link.check(verb, len));
    }
    Ok(())
}

fn large_sizes(rig: &Rig) -> Result {
    let mtu = rig.context.port(1)?.active_mtu;
    let link = rig.tuned(
        Setup {
            bytes: 8 << 20,
            ..Setup::default()
        },
        |attr| attr.path_mtu = mtu,
    )?;
    for len in [16 << 10, (64 << 10) + 1, (1 << 20) - 1] {
        link.verbs().iter().for_each(|&verb| link.check(verb, len));
    }
    for &verb in link.verbs().iter().step_by(2) {
        link.check(verb, 8 << 20);
    }
    Ok(())
}

fn mtu_boundaries(rig: &Rig) -> Result {
    let mut link = rig.unconnected(Setup::default())?;
    for code in 1..=rig.context.port(1)?.active_mtu {
        link.attr.path_mtu = code;
        link.reconnect()?;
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
            link.verbs().iter().for_each(|&verb| link.check(verb, len));
        }
    }
    Ok(())
}

/// Every pair of alignments, across a page boundary.
fn alignments(rig: &Rig) -> Result {
    let link = rig.link()?;
    for (near, far) in (0..64).map(|pair| (pair / 8, pair % 8)) {
        let len = 41 + near + 3 * far;
        for &verb in link.verbs() {
            link.check_pieces(verb, &[(PAGE - 24 + near, len)], &[(PAGE - 16 + far, len)]);
        }
    }
    Ok(())
}

fn zero_length(rig: &Rig) -> Result {
    let link = rig.link()?;
    for &verb in link.verbs() {
        link.check_pieces(verb, &[], &[]);
        link.check(verb, 0);
    }
    link.check_alive();
    Ok(())
}

/// UCX flushes a connection with such a write.
fn zero_length_needs_no_key(rig: &Rig) -> Result {
    let link = rig.link()?;
    let nowhere = Remote::default();
    link.perform(Op::Write(nowhere), Data::Inline(vec![]), Status::SUCCESS);
    link.perform(Op::Write(nowhere), vec![], Status::SUCCESS);
    link.perform(Op::Read(nowhere), vec![], Status::SUCCESS);
    link.check_alive();
    Ok(())
}

fn short_send_into_long_receive(rig: &Rig) -> Result {
    let link = rig.link_with(Setup {
        sges: 3,
        ..Setup::default()
    })?;
    for len in [0, 1, 99, 100, 101, 700] {
        link.check_pieces(
            Verb::Send,
            &[(0, len)],
            &[(900, 100), (100, 700), (2000, 5000)],
        );
    }
    Ok(())
}

fn inline_sizes(rig: &Rig) -> Result {
    let link = rig.link_with(Setup {
        inline: 256,
        sges: 3,
        ..Setup::default()
    })?;
    for &verb in link.verbs().iter().filter(|&&verb| verb != Verb::Read) {
        for len in (0..=17).chain([63, 64, 65, 127, 128, 129, 255, 256]) {
            link.check_inline(verb, &[(3, len)], &[(5, len)]);
        }
        link.check_inline(verb, &[(500, 1), (7, 222), (300, 33)], &[(1, 256)]);
        link.check_inline(verb, &[(500, 5), (7, 0), (300, 6)], &[(1, 11)]);
    }
    Ok(())
}

/// The send cannot be delivered before its source has changed, since no receive is posted.
fn inline_is_copied_at_post(rig: &Rig) -> Result {
    let link = rig.link_with(Setup {
        inline: 64,
        ..Setup::default()
    })?;
    let mut source = pattern::bytes(64, 1);
    link.post(&[link.wr(Op::Send, Data::Inline(vec![&source]))])?;
    source.fill(0);
    std::hint::black_box(&source);
    link.receive(1)?;
    succeed(&link.send_cq, 0);
    succeed(&link.recv_cq, 1);
    same_bytes(&link.remote.read(0, 64), &pattern::bytes(64, 1));
    Ok(())
}

fn scatter_lists(rig: &Rig) -> Result {
    check_random_lists(
        &rig.link_with(Setup {
            sges: LIST as u32,
            ..Setup::default()
        })?,
        false,
    );
    Ok(())
}

/// The most entries in the lists of [`check_random_lists`].
pub const LIST: usize = 7;

/// Cuts `len` bytes into unequal pieces, some empty, in descending order of address.
fn random_pieces(random: &mut pattern::Random, len: usize) -> Vec<Piece> {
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

/// Moves seeded scatter lists with every verb that can take them.
pub fn check_random_lists(link: &Link, inline: bool) {
    let longest = match (inline, link.requester.kind()) {
        (true, _) => link.requester.cap().max_inline_data as usize,
        (false, QpType::UD) => 1024,
        (false, _) => 3500,
    };
    let mut random = pattern::Random(7);
    for round in 0..12 {
        for &verb in link.verbs() {
            let len = if round < 2 {
                3
            } else {
                1 + random.below(longest)
            };
            let local = random_pieces(&mut random, len);
            let remote = if verb.is_send() {
                random_pieces(&mut random, len)
            } else {
                vec![(round, len)]
            };
            match inline && verb != Verb::Read {
                true => link.check_inline(verb, &local, &remote),
                false => link.check_pieces(verb, &local, &remote),
            }
        }
    }
}

fn scatter_across_regions(rig: &Rig) -> Result {
    let link = rig.link_with(Setup {
        sges: 2,
        ..Setup::default()
    })?;
    let sources = [
        rig.region(1500, Access::empty())?,
        rig.region(700, Access::empty())?,
    ];
    let sinks = [rig.region(200, FULL)?, rig.region(2000, FULL)?];
    let whole = |mr: &Mr| mr.sge(0, mr.size());
    let bytes = |pair: &[Mr; 2]| [pair[0].to_vec(), pair[1].to_vec()].concat();
    link.receive_into(1, &sinks.each_ref().map(whole))?;
    link.perform(
        Op::Send,
        sources.each_ref().map(whole).to_vec(),
        Status::SUCCESS,
    );
    assert_eq!(succeed(&link.recv_cq, 1).byte_len, 2200);
    same_bytes(&bytes(&sinks), &bytes(&sources));
    Ok(())
}

/// Mixed verbs in flight together complete in order, with more reads than may be outstanding.
fn pipelined(rig: &Rig) -> Result {
    const COUNT: usize = 90;
    const SLOT: usize = 5000;
    let link = rig.link_with(Setup {
        bytes: COUNT * SLOT,
        depth: COUNT as u32,
        ..Setup::default()
    })?;
    let (mut near, mut far) = (
        pattern::bytes(COUNT * SLOT, 1),
        pattern::bytes(COUNT * SLOT, 2),
    );
    link.local.write(0, &near);
    link.remote.write(0, &far);

    let mut random = pattern::Random(3);
    let (mut requests, mut receives) = (Vec::new(), Vec::new());
    for (id, offset) in (0..).zip((0..COUNT * SLOT).step_by(SLOT)) {
        let len = random.below(SLOT);
        let range = offset..offset + len;
        let op = [
            Op::Send,
            Op::Write(link.remote.at(offset)),
            Op::Read(link.remote.at(offset)),
        ][random.below(3)];
        if let Op::Read(_) = op {
            near[range.clone()].copy_from_slice(&far[range]);
        } else {
            far[range.clone()].copy_from_slice(&near[range]);
        }
        if let Op::Send = op {
            receives.push(RecvWr::new(id, link.remote.sge(offset, SLOT)));
        }
        requests.push(link.wr(op, link.local.sge(offset, len)).id(id));
    }
    link.post_receives(&receives)?;
    link.post(&requests)?;
    for request in &requests {
        assert_eq!(
            succeed(&link.send_cq, request.id).opcode,
            request.op.completes_as()
        );
    }
    for receive in &receives {
        succeed(&link.recv_cq, receive.id);
    }
    same_bytes(&link.local.to_vec(), &near);
    same_bytes(&link.remote.to_vec(), &far);
    Ok(())
}

fn both_ways_at_once(rig: &Rig) -> Result {
    const LEN: usize = 300_000;
    let link = rig.link_with(Setup {
        bytes: 2 * LEN,
        ..Setup::default()
    })?;
    let source = rig.region(LEN, FULL)?;
    let ends = [
        (&link.requester, &link.send_cq, &link.local, &link.remote),
        (&link.responder, &link.recv_cq, &link.remote, &link.local),
    ];
    for (qp, _, own, peer) in ends {
        qp.post_send(&[
            link.wr(Op::Read(source.at(0)), own.sge(0, LEN)).id(1),
            link.wr(Op::Write(peer.at(LEN)), source.sge(0, LEN)).id(2),
        ])?;
    }
    for (_, cq, own, peer) in ends {
        succeed(cq, 1);
        succeed(cq, 2);
        same_bytes(&own.read(0, LEN), &source.to_vec());
        same_bytes(&peer.read(LEN, LEN), &source.to_vec());
    }
    Ok(())
}
