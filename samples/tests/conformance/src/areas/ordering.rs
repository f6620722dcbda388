// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Bytes become visible in address order, so a program may poll the last one.

use super::prelude::*;

tests! {
    promised: CONNECTED,
    last_byte_of_a_million_writes,
    last_byte_of_sends_and_reads: RELIABLE,
    last_byte_across_page_faults,
}

fn promised(dev: &Device) -> Result {
    dev.require_ferro()?;
    let pair = dev.pair()?;
    let [send, write, _] = pair.responder.data_in_order();
    assert!(send && write);
    assert!(dev.kind == QpType::UC || pair.requester.data_in_order()[2]);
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
    fn random(random: &mut pattern::Random, slot: usize, is_long: bool) -> Self {
        let longest = match random.below(256) {
            _ if is_long => SLOT - 64,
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
fn check_last_bytes(dev: &Device, transfer: Transfer, count: usize, faults: bool) -> Result {
    let mut pair = dev.pair_with(Setup {
        bytes: WINDOW * SLOT,
        depth: WINDOW as u32,
        ..Setup::default()
    })?;
    require(
        pair.requester.data_in_order() == [true; 3],
        "the device does not promise order",
    )?;
    if faults {
        pair.local = dev.on_demand(&Memory::sparse(WINDOW * SLOT)?)?;
        pair.remote = dev.on_demand(&Memory::sparse(WINDOW * SLOT)?)?;
    }
    let (source, sink) = if transfer == Transfer::Read {
        (&pair.remote, &pair.local)
    } else {
        (&pair.local, &pair.remote)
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
            .map(|slot| Message::random(&mut random, slot, faults))
            .collect();
        if faults {
            sink.discard()?;
            source.protect(Protection::None)?;
            source.protect(Protection::ReadWrite)?;
        }
        let mut requests = Vec::with_capacity(WINDOW);
        for &Message { from, to, len } in &messages {
            sink.write(to + len - 1, &[0]);
            let request = match transfer {
                Transfer::Read => pair.wr(Op::Read(source.at(from)), sink.sge(to, len)),
                Transfer::Write => pair.wr(Op::Write(sink.at(to)), source.sge(from, len)),
                _ => {
                    pair.receive_into(0, &[sink.sge(to, len)])?;
                    pair.wr(Op::Send, source.sge(from, len))
                }
            };
            requests.push(if requests.len() + 1 < WINDOW {
                request.unsignalled()
            } else {
                request
            });
        }
        pair.post(&requests)?;

        // Starting ahead of the device, at a new slot each round, catches writes in progress.
        for &Message { from, to, len } in messages.iter().cycle().skip(round % WINDOW).take(WINDOW)
        {
            wait_for("a last byte", || {
                (sink.watch(to + len - 1) != 0).then_some(())
            });
            sink.read_into(to, &mut found[..len]);
            assert_same_bytes(&found[..len], &bytes[from..][..len]);
        }
        expect_success(&pair.send_cq, 0);
        if transfer == Transfer::Send {
            messages
                .iter()
                .for_each(|_| _ = expect_success(&pair.recv_cq, 0));
        }
    }
    Ok(())
}

fn last_byte_of_a_million_writes(dev: &Device) -> Result {
    check_last_bytes(dev, Transfer::Write, 1_000_000, false)
}

fn last_byte_of_sends_and_reads(dev: &Device) -> Result {
    check_last_bytes(dev, Transfer::Send, 20_000, false)?;
    check_last_bytes(dev, Transfer::Read, 20_000, false)
}

fn last_byte_across_page_faults(dev: &Device) -> Result {
    [Transfer::Write, Transfer::Send, Transfer::Read]
        .into_iter()
        .try_for_each(|transfer| check_last_bytes(dev, transfer, 2 * WINDOW, true))
}
