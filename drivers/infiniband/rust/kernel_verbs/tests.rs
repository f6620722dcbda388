// SPDX-License-Identifier: GPL-2.0

//! Lists of requests and arrays of completions, with no device.

use super::{list::List, *};
use crate::{bindings as c, event::Keeper, event::QpEvents};
use core::ptr::null;

/// Posts three receives, with ids from 1 and as many SGEs, to a driver that is `post`. Returns the
/// status, and the place of the request that failed.
fn post_three(post: impl FnOnce(&mut ReceiveRequests<'_>) -> Result) -> (c_int, Option<usize>) {
    let mut sges = [c::ib_sge::default(); 3];
    let sg_list = sges.as_mut_ptr();
    let mut list = [1, 2, 3].map(|number| {
        let mut request = c::ib_recv_wr {
            sg_list,
            num_sge: number,
            ..Default::default()
        };
        request.__bindgen_anon_1.wr_id = number as u64;
        request
    });
    let first = list.as_mut_ptr();
    for place in 0..2 {
        // SAFETY: Both places are within the array.
        unsafe { (*first.add(place)).next = first.add(place + 1) };
    }
    let mut failed = null();
    // SAFETY: The list is well formed, and outlives `requests`.
    let mut requests = ReceiveRequests(unsafe { List::new(first) });
    let result = post(&mut requests);
    // SAFETY: `failed` is a local.
    let status = unsafe { requests.0.outcome(result, &mut failed) };
    let place = (0..3).find(|&place| failed == first.wrapping_add(place));
    (status, place)
}

#[kunit_tests(rdma_kernel_verbs)]
mod cases {
    use super::*;

    #[test]
    fn a_list_is_walked_in_order() {
        let outcome = post_three(|requests| {
            for number in 1..=3 {
                assert_eq!(
                    requests.peek().map(|sges| sges.map(<[_]>::len)),
                    Some(Ok(number))
                );
                assert_eq!(requests.accept().map(|id| id.0), Some(number as u64));
            }
            assert!(requests.peek().is_none() && requests.accept().is_none());
            Ok(())
        });
        assert_eq!(outcome, (0, None));
    }

    #[test]
    fn the_first_request_not_accepted_is_the_one_that_failed() {
        for (accepted, result, expected) in [
            (0, Err(ENOMEM), (ENOMEM.to_errno(), Some(0))),
            (2, Err(ENOMEM), (ENOMEM.to_errno(), Some(2))),
            (1, Ok(()), (EINVAL.to_errno(), Some(1))),
            (3, Err(EIO), (0, None)),
        ] {
            let outcome = post_three(|requests| {
                (0..accepted).for_each(|_| _ = requests.accept());
                result
            });
            assert_eq!(outcome, expected);
        }
    }

    #[test]
    fn completions_stay_within_the_array() -> Result {
        let address = core::ptr::NonNull::<c::ib_qp>::dangling().as_ptr();
        let qp = QpEvents(Keeper::new(address, ())?.0.clone());
        let completion = Completion {
            status: Status::Flushed,
            opcode: Opcode::Receive,
            flags: CompletionFlags::default(),
            immediate_or_key: 0,
            roce: None,
            details: Details::default(),
        };
        let mut array = [c::ib_wc::default(); 2];
        // SAFETY: The array has room for more than this.
        let mut out = unsafe { Completions::new(array.as_mut_ptr(), 1) };
        assert_eq!(out.push(WorkId(7), &qp, &completion), Ok(()));
        assert_eq!(out.push(WorkId(8), &qp, &completion), Err(ENOSPC));
        // SAFETY: The union holds an integer, and was zeroed.
        let seen = array.map(|raw| (unsafe { raw.__bindgen_anon_1.wr_id }, raw.status, raw.qp));
        assert_eq!(seen[0], (7, c::IB_WC_WR_FLUSH_ERR, address));
        assert_eq!(seen[1], (0, 0, core::ptr::null_mut()));
        Ok(())
    }

    #[test]
    fn a_roce_datagram_has_its_header_type_and_only_a_real_vlan() -> Result {
        let qp = QpEvents(Keeper::new(core::ptr::null_mut(), ())?.0.clone());
        let mut array = [c::ib_wc::default(); 2];
        // SAFETY: The array has room for two entries.
        let mut out = unsafe { Completions::new(array.as_mut_ptr(), 2) };
        for (ip_version, vlan) in [(IpVersion::V4, None), (IpVersion::V6, Some(0))] {
            let completion = Completion {
                status: Status::Success,
                opcode: Opcode::Receive,
                flags: CompletionFlags::GRH,
                immediate_or_key: 0,
                roce: Some(RoceSource { ip_version, vlan }),
                details: Details::default(),
            };
            out.push(WorkId(1), &qp, &completion)?;
        }
        let seen = array.map(|raw| (u32::from(raw.network_hdr_type), raw.wc_flags as u32));
        let flags = c::IB_WC_GRH | c::IB_WC_WITH_NETWORK_HDR_TYPE;
        assert_eq!(seen[0], (c::RDMA_NETWORK_IPV4, flags));
        assert_eq!(seen[1], (c::RDMA_NETWORK_IPV6, flags | c::IB_WC_WITH_VLAN));
        Ok(())
    }
}
