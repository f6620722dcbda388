// SPDX-License-Identifier: GPL-2.0

//! KUnit tests of the kernel's verbs, through ib_core, on one of the driver's devices.
//!
//! The device's first port must be active. Posting, polling, arming and address handles are all
//! used with interrupts off.

mod consumer;
mod requests;

use consumer::{eventually, Rig, DEPTH, PAGE};
use core::ptr::null_mut;
use ferro_abi::registers::{DEVICE_ID, VENDOR_ID};
use kernel::{
    error::to_result,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};
use rdma_sys as c;
use requests::*;

const SUCCESS: u32 = c::IB_WC_SUCCESS;

/// Finds a device of ours by registering as a client, and runs `test` on it.
fn with_rig(test: impl FnOnce(&Rig) -> Result) -> Result {
    static DEVICE: Atomic<*mut c::ib_device> = Atomic::new(null_mut());

    /// # Safety
    ///
    /// Only the core calls this, as `add` of the client below.
    unsafe extern "C" fn add(device: *mut c::ib_device) -> c_int {
        // SAFETY: The core passes a registered device.
        let id = unsafe { ((*device).attrs.vendor_id, (*device).attrs.vendor_part_id) };
        if id == (VENDOR_ID.into(), DEVICE_ID.into()) {
            DEVICE.store(device, Relaxed);
        }
        // Declining the device means that the core needs no `remove`.
        EOPNOTSUPP.to_errno()
    }

    let client = c::ib_client {
        name: c"ferro_test".as_char_ptr(),
        add: Some(add),
        ..Default::default()
    };
    let mut client = KBox::new(client, GFP_KERNEL)?;
    // SAFETY: The client stays in its box until it is unregistered.
    unsafe {
        to_result(c::ib_register_client(&mut *client))?;
        c::ib_unregister_client(&mut *client);
    }
    let device = DEVICE.xchg(null_mut(), Relaxed);
    if device.is_null() {
        return Err(ENODEV);
    }
    // SAFETY: The tests run while the module is being loaded, when nothing unbinds its devices.
    test(&unsafe { Rig::new(device) }?)
}

#[kunit_tests(ferro_kernel_verbs)]
mod tests {
    use super::*;

    #[test]
    fn sends_arrive_whole_and_wrap_the_rings() -> Result {
        with_rig(|rig| {
            let (sender, receiver) = pair(rig, None)?;
            for round in 0..5 * u64::from(DEPTH) {
                let message: [u8; 300] = core::array::from_fn(|place| (place as u64 + round) as u8);
                rig.write(0, &message[..7])?;
                rig.write(PAGE, &message[7..])?;
                receiver.post_receive(!round, rig.sge(2 * PAGE, 512))?;
                // Most sends are unsignalled, and their slots must still come back.
                let signaled = round % 4 == 3;
                post(
                    &sender,
                    Request::Send,
                    round,
                    signaled,
                    &[rig.sge(0, 7), rig.sge(PAGE, 293)],
                )?;
                let arrival = next_outcome(rig)?;
                assert_eq!(
                    (arrival.id, arrival.status, arrival.bytes, arrival.qp),
                    (!round, SUCCESS, 300, receiver.0 .0)
                );
                assert_eq!(rig.read(2 * PAGE)?, message);
                if signaled {
                    assert_eq!(next_outcome(rig)?.id, round);
                }
            }
            Ok(())
        })
    }

    #[test]
    fn inline_data_needs_no_region() -> Result {
        with_rig(|rig| {
            let (sender, receiver) = pair(rig, None)?;
            receiver.post_receive(1, rig.sge(0, 64))?;
            post(
                &sender,
                Request::SendInline(b"from the stack"),
                2,
                false,
                &[],
            )?;
            assert_eq!(next_outcome(rig)?.bytes, 14);
            assert_eq!(&rig.read(0)?, b"from the stack");
            assert_eq!(
                post(&sender, Request::SendInline(&[0; 257]), 3, false, &[]),
                Err(EINVAL)
            );
            Ok(())
        })
    }

    #[test]
    fn a_fast_registration_joins_scattered_pages() -> Result {
        with_rig(|rig| {
            let region = rig.fast_region([5, 3])?;
            let (qp, _peer) = pair(rig, None)?;
            let (start, key) = address_and_key(&region, 0x42);
            let seam = start + PAGE as u64;
            assert_eq!(
                perform(rig, &qp, Request::Register(&region, key), &[])?,
                (SUCCESS, c::IB_WC_REG_MR)
            );

            rig.write(0, b"left\x01\0\0\0\0\0\0\0")?;
            assert_eq!(
                perform(rig, &qp, Request::Write(seam - 4, key), &[rig.sge(0, 12)])?,
                (SUCCESS, c::IB_WC_RDMA_WRITE)
            );
            assert_eq!(&rig.read(6 * PAGE - 4)?, b"left");
            assert_eq!(
                perform(rig, &qp, Request::FetchAdd(seam, key, 2), &[rig.sge(64, 8)])?,
                (SUCCESS, c::IB_WC_FETCH_ADD)
            );
            assert_eq!(
                (rig.read(64)?, rig.read(3 * PAGE)?),
                (1u64.to_ne_bytes(), 3u64.to_ne_bytes())
            );
            assert_eq!(
                perform(rig, &qp, Request::Read(seam - 4, key), &[rig.sge(128, 5)])?,
                (SUCCESS, c::IB_WC_RDMA_READ)
            );
            assert_eq!(&rig.read(128)?, b"left\x03");

            assert_eq!(
                perform(rig, &qp, Request::Invalidate(key), &[])?,
                (SUCCESS, c::IB_WC_LOCAL_INV)
            );
            assert_eq!(
                perform(rig, &qp, Request::Read(start, key), &[rig.sge(0, 1)])?.0,
                c::IB_WC_REM_ACCESS_ERR
            );
            Ok(())
        })
    }

    #[test]
    fn a_key_works_only_with_its_latest_tag() -> Result {
        with_rig(|rig| {
            let region = rig.fast_region([2, 3])?;
            let (qp, _peer) = pair(rig, None)?;
            let [(start, old), (_, new)] = [0xff, 0].map(|tag| address_and_key(&region, tag));
            for request in [
                Request::Register(&region, old),
                Request::Invalidate(old),
                Request::Register(&region, new),
            ] {
                assert_eq!(perform(rig, &qp, request, &[])?.0, SUCCESS);
            }
            let last = start + 2 * PAGE as u64 - 1;
            let read = |key| perform(rig, &qp, Request::Read(last, key), &[rig.sge(0, 1)]);
            assert_eq!(
                (read(new)?.0, read(old)?.0),
                (SUCCESS, c::IB_WC_REM_ACCESS_ERR)
            );
            Ok(())
        })
    }

    #[test]
    fn a_send_invalidates_the_peers_key() -> Result {
        with_rig(|rig| {
            let region = rig.fast_region([2, 3])?;
            let (qp, peer) = pair(rig, None)?;
            let (start, key) = address_and_key(&region, 7);
            assert_eq!(
                perform(rig, &peer, Request::Register(&region, key), &[])?.0,
                SUCCESS
            );
            peer.post_receive(1, rig.sge(0, 8))?;
            post(&qp, Request::SendInvalidating(key), 2, false, &[])?;
            assert_eq!(next_outcome(rig)?.invalidated, Some(key));
            assert_eq!(
                perform(rig, &qp, Request::Write(start, key), &[rig.sge(0, 1)])?.0,
                c::IB_WC_REM_ACCESS_ERR
            );
            Ok(())
        })
    }

    #[test]
    fn a_datagram_names_its_sender() -> Result {
        with_rig(|rig| {
            let address = rig.address_handle()?;
            let (sender, receiver) = (datagram_qp(rig, &rig.cq)?, datagram_qp(rig, &rig.cq)?);
            rig.write(0, b"datagram")?;
            receiver.post_receive(1, rig.sge(PAGE, 48))?;
            post(
                &sender,
                Request::SendTo(&address, &receiver),
                2,
                false,
                &[rig.sge(0, 8)],
            )?;
            let arrival = next_outcome(rig)?;
            assert_eq!(
                (arrival.status, arrival.bytes, arrival.source_qpn),
                (SUCCESS, 48, sender.number())
            );
            assert_eq!(&rig.read(PAGE + 40)?, b"datagram");
            Ok(())
        })
    }

    #[test]
    fn an_armed_cq_notifies_once_and_reports_missed_completions() -> Result {
        with_rig(|rig| {
            let (qp, _peer) = pair(rig, None)?;
            assert!(!rig.arm()?);
            post(&qp, Request::Write(0, 0), 1, true, &[])?;
            eventually(|| Ok((rig.notifications.count() != 0).then_some(())))?;
            assert_eq!(next_outcome(rig)?.id, 1);
            assert_eq!(perform(rig, &qp, Request::Write(0, 0), &[])?.0, SUCCESS);
            assert_eq!(rig.notifications.count(), 1);

            post(&qp, Request::Write(0, 0), 3, true, &[])?;
            eventually(|| Ok(rig.arm()?.then_some(())))?;
            assert_eq!(
                rig.poll()?.map(|completion| completion.status),
                Some(SUCCESS)
            );
            Ok(())
        })
    }

    #[test]
    fn posts_are_refused_in_reset_and_past_the_depth() -> Result {
        with_rig(|rig| {
            let qp = rig.qp(c::IB_QPT_RC, &rig.cq, None)?;
            assert_eq!(qp.post_receive(0, rig.sge(0, 8)), Err(EINVAL));
            assert_eq!(post(&qp, Request::Send, 0, true, &[]), Err(EINVAL));
            connect(rig, &qp, &qp)?;
            for _ in 0..DEPTH {
                qp.post_receive(0, rig.sge(0, 8))?;
                post(&qp, Request::Write(0, 0), 0, false, &[])?;
            }
            assert_eq!(qp.post_receive(0, rig.sge(0, 8)), Err(ENOMEM));
            assert_eq!(post(&qp, Request::Write(0, 0), 0, true, &[]), Err(ENOMEM));
            Ok(())
        })
    }

    #[test]
    fn a_reset_takes_only_that_qps_completions_and_returns_srq_slots() -> Result {
        with_rig(|rig| {
            let srq = rig.srq()?;
            let (sender, receiver) = pair(rig, Some(&srq))?;
            for round in 0..3 {
                for id in 0..u64::from(DEPTH) {
                    receiver.post_receive(id, rig.sge(id as usize, 1))?;
                }
                assert_eq!(receiver.post_receive(0, rig.sge(0, 8)), Err(ENOMEM));
                let mark = [round as u8 + 1];
                for id in 0..u64::from(DEPTH) {
                    post(
                        &sender,
                        Request::SendInline(&mark),
                        100 * round + id,
                        true,
                        &[],
                    )?;
                }
                eventually(|| Ok((rig.read(DEPTH as usize - 1)? == mark).then_some(())))?;
                let mut attributes = c::ib_qp_attr::default();
                receiver.modify(c::IB_QPS_RESET, 0, &mut attributes)?;
                for id in 0..u64::from(DEPTH) {
                    let outcome = next_outcome(rig)?;
                    assert_eq!(
                        (outcome.id, outcome.status, outcome.qp),
                        (100 * round + id, SUCCESS, sender.0 .0)
                    );
                }
                assert!(rig.poll()?.is_none());
                sender.modify(c::IB_QPS_RESET, 0, &mut attributes)?;
                connect(rig, &sender, &receiver)?;
                connect(rig, &receiver, &sender)?;
            }
            Ok(())
        })
    }

    #[test]
    fn draining_flushes_everything_first() -> Result {
        with_rig(|rig| {
            let connected = rig.qp(c::IB_QPT_RC, &rig.managed_cq, None)?;
            connect(rig, &connected, &connected)?;
            for (done, qp) in [(0, connected), (5, datagram_qp(rig, &rig.managed_cq)?)] {
                for _ in 0..5 {
                    qp.post_receive(rig.flushes.id(), rig.sge(0, 64))?;
                }
                qp.drain();
                assert_eq!(rig.flushes.count(), done + 5);
            }
            Ok(())
        })
    }
}
