// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Directed routing, by which a subnet manager reaches nodes that have no LID yet.
//!
//! An SMP lists each hop's egress port, and collects the ingress ports for its way back. The hop
//! pointer says how far it has got. Its route may begin or end with a LID-routed part.

use super::OutgoingMad;
use crate::wire::mad::{Field, Mad, PERMISSIVE_LID};

/// The paths have room for this many hops, after an unused first entry.
const MAX_HOPS: usize = 63;

/// The hop pointer and the hop count, if they are valid.
fn position(mad: &Mad) -> Option<(usize, usize)> {
    let (pointer, count) = (
        mad.get(Mad::HOP_POINTER) as usize,
        mad.get(Mad::HOP_COUNT) as usize,
    );
    (count <= MAX_HOPS && pointer <= count + 1).then_some((pointer, count))
}

fn point_to(mad: &mut Mad, pointer: usize) {
    mad.set(Mad::HOP_POINTER, pointer as u64);
}

/// The LID of the LID-routed part at one end of the route, if there is one.
fn lid_routed_part(mad: &Mad, end: Field) -> Option<u16> {
    Some(mad.get(end) as u16).filter(|&lid| lid != PERMISSIVE_LID)
}

/// Records a request's ingress port, and says whether its route ends here.
pub(super) fn arrive(mad: &mut Mad, port: u8) -> bool {
    match position(mad).filter(|_| mad.get(Mad::RETURNING) == 0) {
        Some((pointer, count))
            if pointer == count && lid_routed_part(mad, Mad::DIRECTED_DLID).is_none() =>
        {
            mad.0[Mad::RETURN_PATH + pointer] = port;
            point_to(mad, count + 1);
            true
        }
        Some((pointer, count)) => pointer == count + 1,
        None => false,
    }
}

/// Prepares a response's hop pointer, and says whether its first hop is directed.
pub(super) fn start_return(mad: &mut Mad) -> bool {
    if lid_routed_part(mad, Mad::DIRECTED_DLID).is_some() {
        return false;
    }
    let count = mad.get(Mad::HOP_COUNT) as usize;
    point_to(mad, count);
    count != 0
}

/// What a switch does with a directed SMP.
#[derive(Debug)]
pub enum Step {
    Forward(Box<OutgoingMad>),
    /// The route ends at the switch.
    Here,
    Discard,
}

/// Moves an SMP that came in by `port` one step on, through the switch that has `own_lid`.
pub fn step(mut mad: Mad, port: u8, own_lid: u16) -> Step {
    let Some((pointer, count)) = position(&mad) else {
        return Step::Discard;
    };
    let returning = mad.get(Mad::RETURNING) != 0;
    let (next, end) = match returning {
        false if pointer > count => return Step::Here,
        false => (pointer + 1, Mad::DIRECTED_DLID),
        true if pointer == 0 => return Step::Discard,
        true => (pointer - 1, Mad::DIRECTED_SLID),
    };
    if !returning {
        mad.0[Mad::RETURN_PATH + pointer] = port;
    }
    point_to(&mut mad, next);
    let path = if returning {
        Mad::RETURN_PATH
    } else {
        Mad::INITIAL_PATH
    };
    let outgoing = match ((1..=count).contains(&next), lid_routed_part(&mad, end)) {
        (true, _) if mad.0[path + next] != 0 => OutgoingMad::hop(mad.0[path + next], mad),
        (false, Some(lid)) => OutgoingMad::smp(0, own_lid, lid, mad),
        (false, None) if !returning => return Step::Here,
        _ => return Step::Discard,
    };
    Step::Forward(Box::new(outgoing))
}
