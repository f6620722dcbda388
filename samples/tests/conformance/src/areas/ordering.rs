// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Bytes become visible in address order, so a program may poll the last one.

use super::prelude::*;

tests! {
    promised: CONNECTED,
    last_byte_of_a_million_writes,
    last_byte_of_sends_and_reads: RELIABLE,
}

fn promised(rig: &Rig) -> Result {
    rig.require_ferro()?;
    let link = rig.link()?;
    let [send, write, _] = link.responder.data_in_order();
    assert!(send && write);
    assert!(rig.kind == QpType::UC || link.requester.data_in_order()[2]);
    Ok(())
}

/// Messages in flight together, each in its own slot.
const WINDOW: usize = 50;
const SLOT: usize = 20 << 10;

struct Message {
    from: usize,
    to: usize,
    len: usize,
}

impl Message {
    /// Mostly short, as in an eager protocol, but now and then several packets.
    fn random(random: &mut pattern::Random, slot: usize) -> Self {
        let longest = match random.below(256) {
            0 => SLOT - 64,
            1..32 => 1500,
            _ => 130,
        };
        Self {
            from: random.below(SLOT),
            to: slot * SLOT + random.below(64),
            len: 1 + random.below(longest),
        }
    }
}

/// Watches the last byte of each message, and compares the others as soon as it arrives.
fn check_last_bytes(rig: &Rig, verb: Verb, count: usize) -> Result {
    let link = rig.link_with(Setup {
        bytes: WINDOW * SLOT,
        depth: WINDOW as u32,
        ..Setup::default()
    })?;
    require(
        link.requester.data_in_order() == [true; 3],
        "the device does not promise order",
    )?;
    let (source, sink) = if verb == Verb::Read {
        (&link.remote, &link.local)
    } else {
        (&link.local, &link.remote)
    };
    // No byte is zero, so clearing the last one marks a message as not there yet.
    let bytes: Vec<u8> = pattern::bytes(2 * SLOT, 1)
        .iter()
        .map(|&byte| byte.max(1))
        .collect();
    source.write(0, &bytes);

    let (mut random, mut found) = (pattern::Random(2), vec![0; SLOT]);
    for round in 0..count / WINDOW {
        let messages: Vec<_> = (0..WINDOW)
            .map(|slot| Message::random(&mut random, slot))
            .collect();
        let mut requests = Vec::with_capacity(WINDOW);
        for &Message { from, to, len } in &messages {
            sink.write(to + len - 1, &[0]);
            let request = match verb {
                Verb::Read => link.wr(Op::Read(source.at(from)), sink.sge(to, len)),
                Verb::Write => link.wr(Op::Write(sink.at(to)), source.sge(from, len)),
                _ => {
                    link.receive_into(0, &[sink.sge(to, len)])?;
                    link.wr(Op::Send, source.sge(from, len))
                }
            };
            requests.push(if requests.len() + 1 < WINDOW {
                request.unsignalled()
            } else {
                request
            });
        }
        link.post(&requests)?;

        // Starting ahead of the device, at a new place each round, catches it in the act.
        for &Message { from, to, len } in messages.iter().cycle().skip(round % WINDOW).take(WINDOW)
        {
            eventually("a last byte", || {
                (sink.watch(to + len - 1) != 0).then_some(())
            });
            sink.read_into(to, &mut found[..len]);
            same_bytes(&found[..len], &bytes[from..][..len]);
        }
        succeed(&link.send_cq, 0);
        if verb == Verb::Send {
            messages.iter().for_each(|_| _ = succeed(&link.recv_cq, 0));
        }
    }
    Ok(())
}

fn last_byte_of_a_million_writes(rig: &Rig) -> Result {
    check_last_bytes(rig, Verb::Write, 1_000_000)
}

fn last_byte_of_sends_and_reads(rig: &Rig) -> Result {
    check_last_bytes(rig, Verb::Send, 20_000)?;
    check_last_bytes(rig, Verb::Read, 20_000)
}
