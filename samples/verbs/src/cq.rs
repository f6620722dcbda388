// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queues and channels.

use crate::{
    error::check,
    handle::{raw_or_null, Handle},
    process::readable,
    sys, Context, Element, Error, Opcode, Pd, Result, Status,
};
use std::{
    ptr,
    sync::{Arc, RwLock},
    time::Duration,
};

/// `struct ibv_wc`. After an error only `id`, `status` and `qp_num` mean anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub status: Status,
    pub opcode: Opcode,
    pub byte_len: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    /// In host order.
    pub immediate: Option<u32>,
    pub invalidated: Option<u32>,
    pub grh: bool,
    pub slid: u16,
    pub sl: u8,
    /// Only from an extended poll of a queue that asked for timestamps.
    pub timestamp: Option<u64>,
}

impl From<sys::ibv_wc> for Completion {
    fn from(wc: sys::ibv_wc) -> Self {
        // SAFETY: Both members of the union are a plain `u32`.
        let word = unsafe { wc.__bindgen_anon_1.imm_data };
        let has = |flag| wc.wc_flags & flag != 0;
        Self {
            id: wc.wr_id,
            status: Status(wc.status),
            opcode: Opcode(wc.opcode),
            byte_len: wc.byte_len,
            qp_num: wc.qp_num,
            src_qp: wc.src_qp,
            immediate: has(sys::IBV_WC_WITH_IMM).then_some(u32::from_be(word)),
            invalidated: has(sys::IBV_WC_WITH_INV).then_some(word),
            grh: has(sys::IBV_WC_GRH),
            slid: wc.slid,
            sl: wc.sl,
            timestamp: None,
        }
    }
}

/// A completion channel.
#[derive(Clone)]
pub struct Channel(pub(crate) Handle<sys::ibv_comp_channel>);

impl Channel {
    /// Gets and acknowledges a CQ event, and returns the CQ that it is for.
    pub fn wait(&self, timeout: Duration) -> Result<Option<Element>> {
        if !readable(field!(self.0, fd), timeout)? {
            return Ok(None);
        }
        let (mut cq, mut cq_context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: The handle keeps the channel live, and both outputs are locals.
        unsafe { call_errno!(ibv_get_cq_event(self.0.raw(), &mut cq, &mut cq_context)) }?;
        // SAFETY: `ibv_destroy_cq` waits for this acknowledgement, so the CQ still exists.
        unsafe { sys::ibv_ack_cq_events(cq, 1) };
        Ok(Some(Element::Object(cq as usize)))
    }
}

/// The parameters of a new CQ.
#[derive(Clone, Copy, Default)]
pub struct CqInit<'a> {
    pub entries: u32,
    pub channel: Option<&'a Channel>,
    pub vector: u32,
    /// Use `ibv_create_cq_ex`, which the remaining fields need.
    pub extended: bool,
    pub timestamps: bool,
    pub single_threaded: bool,
    pub parent: Option<&'a Pd>,
}

/// A completion queue.
#[derive(Clone)]
pub struct Cq {
    pub(crate) handle: Handle<sys::ibv_cq>,
    extended: bool,
    timestamps: bool,
    /// Guards `cqe`. Resizes take it shared, as the provider serializes them; a reader exclusively.
    resize_lock: Arc<RwLock<()>>,
}

impl Context {
    pub fn create_channel(&self) -> Result<Channel> {
        // SAFETY: The context is live, and the new channel holds it as a parent.
        let channel = unsafe {
            adopt!(
                ibv_create_comp_channel(self.0.raw()),
                sys::ibv_destroy_comp_channel
            )
        }?;
        Ok(Channel(channel.with_parent(self)))
    }

    pub fn create_cq(&self, entries: u32) -> Result<Cq> {
        self.create_cq_with(CqInit {
            entries,
            ..CqInit::default()
        })
    }

    pub fn create_cq_with(&self, init: CqInit<'_>) -> Result<Cq> {
        let channel = raw_or_null(init.channel.map(|channel| &channel.0));
        let cq = if init.extended {
            let timestamps = if init.timestamps {
                sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
            } else {
                0
            };
            let mut attr = sys::ibv_cq_init_attr_ex {
                cqe: init.entries,
                channel,
                comp_vector: init.vector,
                wc_flags: (sys::IBV_WC_STANDARD_FLAGS | timestamps).into(),
                comp_mask: init.parent.map_or(0, |_| sys::IBV_CQ_INIT_ATTR_MASK_PD),
                parent_domain: raw_or_null(init.parent.map(|pd| &pd.0)),
                ..Default::default()
            };
            if init.single_threaded {
                attr.comp_mask |= sys::IBV_CQ_INIT_ATTR_MASK_FLAGS;
                attr.flags = sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
            }
            // SAFETY: The context is live, and `attr` points only to the channel and PD that `init`
            // borrows.
            unsafe { sys::ibv_create_cq_ex(self.0.raw(), &mut attr) }.cast()
        } else {
            // SAFETY: The context is live, and `channel` is null or borrowed by `init`.
            unsafe {
                sys::ibv_create_cq(
                    self.0.raw(),
                    init.entries as i32,
                    ptr::null_mut(),
                    channel,
                    init.vector as i32,
                )
            }
        };
        // SAFETY: Nothing else owns the new CQ, and an `ibv_cq_ex` starts with an `ibv_cq`.
        let handle = unsafe { Handle::adopt("ibv_create_cq", cq, sys::ibv_destroy_cq) }?;
        let handle =
            handle.with_parent(&(init.channel.cloned(), init.parent.cloned(), self.clone()));
        Ok(Cq {
            extended: init.extended,
            timestamps: init.timestamps,
            ..Cq::plain(handle, Arc::default())
        })
    }
}

impl Cq {
    pub(crate) fn plain(handle: Handle<sys::ibv_cq>, resize_lock: Arc<RwLock<()>>) -> Self {
        Self {
            handle,
            extended: false,
            timestamps: false,
            resize_lock,
        }
    }

    pub fn element(&self) -> Element {
        Element::Object(self.handle.raw() as usize)
    }

    pub fn capacity(&self) -> u32 {
        let _no_resize = self.resize_lock.write();
        field!(self.handle, cqe) as u32
    }

    pub fn resize(&self, entries: u32) -> Result {
        let _resizing = self.resize_lock.read();
        // SAFETY: The handle keeps the CQ live, and the lock keeps `capacity` from reading `cqe`.
        unsafe { call!(ibv_resize_cq(self.handle.raw(), entries as i32)) }
    }

    /// Holds each event back for `count` completions or `period` microseconds.
    pub fn moderate(&self, count: u16, period: u16) -> Result {
        let mut attr = sys::ibv_modify_cq_attr {
            attr_mask: sys::IBV_CQ_ATTR_MODERATE,
            moderate: sys::ibv_moderate_cq {
                cq_count: count,
                cq_period: period,
            },
        };
        // SAFETY: The handle keeps the CQ live, and `attr` is a local.
        unsafe { call!(ibv_modify_cq(self.handle.raw(), &mut attr)) }
    }

    /// Arms the CQ for one event: on the next completion, or on the next solicited one.
    pub fn arm(&self, solicited_only: bool) -> Result {
        // SAFETY: The handle keeps the CQ live, and a single-threaded CQ is never leased.
        unsafe { call!(ibv_req_notify_cq(self.handle.raw(), solicited_only.into())) }
    }

    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut wc = [sys::ibv_wc::default()];
        Ok(self.poll_into(&mut wc)?.first().map(|&wc| wc.into()))
    }

    /// Polls up to `max` completions with one `ibv_poll_cq`.
    pub fn poll_many(&self, max: u16) -> Result<Vec<Completion>> {
        let mut wcs = vec![sys::ibv_wc::default(); max.into()];
        Ok(self
            .poll_into(&mut wcs)?
            .iter()
            .map(|&wc| wc.into())
            .collect())
    }

    fn poll_into<'a>(&self, wcs: &'a mut [sys::ibv_wc]) -> Result<&'a [sys::ibv_wc]> {
        // SAFETY: The handle keeps the CQ live, and the count is the length of `wcs`.
        let count =
            unsafe { sys::ibv_poll_cq(self.handle.raw(), wcs.len() as i32, wcs.as_mut_ptr()) };
        match usize::try_from(count) {
            Ok(count) => Ok(&wcs[..count]),
            Err(_) => Err(Error::new("ibv_poll_cq", -count)),
        }
    }

    /// Polls up to `max` completions, and at least one if there is any, in one extended batch.
    ///
    /// # Panics
    ///
    /// If the queue is not an extended one.
    pub fn poll_extended(&self, max: usize) -> Result<Vec<Completion>> {
        assert!(self.extended, "not an extended completion queue");
        let cq = self.handle.raw().cast::<sys::ibv_cq_ex>();
        let mut found = Vec::new();
        // SAFETY: The CQ is live, and extended as asserted. A CQE is read only after a start or
        // next that succeeded, and the batch is ended exactly if it was started.
        let code = unsafe {
            let mut code = sys::ibv_start_poll(cq, &mut sys::ibv_poll_cq_attr::default());
            if code == 0 {
                while code == 0 {
                    found.push(self.current_entry(cq));
                    if found.len() >= max {
                        break;
                    }
                    code = sys::ibv_next_poll(cq);
                }
                sys::ibv_end_poll(cq);
            }
            code
        };
        if code != libc::ENOENT {
            check("ibv_start_poll or ibv_next_poll", code)?;
        }
        Ok(found)
    }

    /// # Safety
    ///
    /// `cq` is this CQ, and an extended poll has a current CQE.
    unsafe fn current_entry(&self, cq: *mut sys::ibv_cq_ex) -> Completion {
        // SAFETY: There is a current CQE, and the CQ was created with each field that is read.
        unsafe {
            let mut wc = sys::ibv_wc {
                wr_id: (*cq).wr_id,
                status: (*cq).status,
                qp_num: sys::ibv_wc_read_qp_num(cq),
                ..Default::default()
            };
            if wc.status != sys::IBV_WC_SUCCESS {
                return wc.into();
            }
            wc.opcode = sys::ibv_wc_read_opcode(cq);
            wc.byte_len = sys::ibv_wc_read_byte_len(cq);
            wc.src_qp = sys::ibv_wc_read_src_qp(cq);
            wc.wc_flags = sys::ibv_wc_read_wc_flags(cq);
            wc.slid = sys::ibv_wc_read_slid(cq) as u16;
            wc.sl = sys::ibv_wc_read_sl(cq);
            wc.__bindgen_anon_1.imm_data = sys::ibv_wc_read_imm_data(cq);
            let timestamp = self.timestamps.then(|| sys::ibv_wc_read_completion_ts(cq));
            Completion {
                timestamp,
                ..wc.into()
            }
        }
    }
}
