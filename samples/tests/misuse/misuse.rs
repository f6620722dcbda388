// SPDX-License-Identifier: GPL-2.0

//! Misuses of the `rdma` crate that must not compile. The suite `misuse` turns on one at a time, and
//! expects the error in its comment. With none on, the file compiles.

#![no_std]
#![allow(dead_code, unused_imports, unused_variables)]

pub mod driver;

use kernel::{
    device::{Bound, Device},
    prelude::*,
};
use rdma::{
    event::{CqEvents, QpEvents},
    kernel_verbs::*,
    mmap::{IoPages, Mappings},
    mr::Access,
    qp::QpInit,
    srq::{HasSrq, SrqRef},
    udata::Udata,
    umem::Umem,
    Config, Driver, DriverId, Registration, Verbs,
};

type LocalModule = Module;

pub struct Module;

impl kernel::ModuleMetadata for Module {
    const NAME: &'static CStr = c"misuse";
    // SAFETY: A null module stands for the kernel itself.
    const THIS_MODULE: ThisModule = unsafe { ThisModule::from_ptr(core::ptr::null_mut()) };
}

fn keep<T: 'static>(_: T) {}
fn send<T: Send>(_: T) {}

fn work_ids(id: WorkId, out: &mut Completions<'_>, qp: &QpEvents, completion: &Completion) {
    #[cfg(misuse = "forge-a-work-id")] // E0423
    let id = WorkId(1);
    #[cfg(misuse = "read-a-work-id")] // E0616
    let _ = id.0;
    #[cfg(misuse = "complete-twice")] // E0382
    let _ = out.push(id, qp, completion);
    let _ = out.push(id, qp, completion);
}

fn completions(out: &mut Completions<'_>, other: &mut Completions<'_>) {
    #[cfg(misuse = "keep-the-array-of-a-poll")] // lifetime may not live long enough
    core::mem::swap(out, other);
}

fn requests<T: KernelVerbs>(sends: &mut SendRequests<'_, T>, receives: &mut ReceiveRequests<'_>) {
    let (request, buffers) = (sends.peek(), receives.peek());
    #[cfg(misuse = "read-a-send-once-accepted")] // E0502
    sends.accept();
    #[cfg(misuse = "read-a-receive-once-accepted")] // E0502
    receives.accept();
    let _ = (request.is_some(), buffers.is_some());
}

fn inline_data<'a, T: KernelVerbs>(request: &mut SendRequest<'a, T>, sges: &'a [Sge]) {
    request.sges = sges;
    #[cfg(misuse = "point-inline-data-elsewhere")] // E0616
    let _ = request.inline.insert(sges);
}

fn objects<T: HasSrq + 'static>(init: QpInit<'_, T>) {
    #[cfg(misuse = "keep-a-pd")] // E0521
    keep(init.pd);
    #[cfg(misuse = "keep-an-srq")] // E0521
    keep(init.srq);
    keep(init.events);
}

fn optional_objects<T: Driver>(srq: SrqRef<'_, T>) {
    #[cfg(misuse = "use-a-kind-of-object-that-the-driver-lacks")] // E0614
    let _ = &*srq;
    #[cfg(misuse = "offer-a-kind-of-object-that-the-driver-lacks")] // E0277
    let _ = Verbs::<T>::BASIC.with_srq();
    #[cfg(misuse = "serve-the-kernel-without-its-contract")] // E0277
    let _ = Verbs::<T>::BASIC.with_kernel_verbs();
}

fn system_calls<T: Driver + 'static>(udata: &Udata<'_, T>, mappings: &Mappings) {
    #[cfg(misuse = "use-a-system-call-from-another-task")] // E0277
    send(udata);
    #[cfg(misuse = "keep-a-context")] // E0521
    keep(udata.context());
    #[cfg(misuse = "keep-the-mappings-of-a-new-context")] // E0521
    keep(mappings);
}

fn pinned_memory<T: Driver>(udata: &Udata<'_, T>, parent: &Device<Bound>) {
    let memory = udata.pin(parent, 0, 1, Access::default());
    #[cfg(misuse = "keep-pinned-memory-past-unbinding")] // E0521
    keep(memory);
}

fn mapped_pages(pages: &mut IoPages<'_>) {
    #[cfg(misuse = "map-any-frame")] // E0616
    let _ = &mut pages.first_frame;
}

fn events(cq: CqEvents) {
    #[cfg(misuse = "reach-the-core-through-an-event-handle")] // E0616
    let _ = cq.0;
}

fn registration<T: Driver>(parent: &Device<Bound>, config: Config, driver: Result<T>) {
    #[cfg(misuse = "register-a-leakable-borrower-safely")] // E0133
    let _ = Registration::new(parent, config, |_| driver);
    #[cfg(misuse = "give-a-borrower-to-devres")] // E0310
    let _ = rdma::register(parent, config, |_| driver);
    #[cfg(misuse = "take-another-drivers-id-safely")] // E0133
    let _ = DriverId::new(1);
}

/// A driver may have lifetimes, and its objects may be written through.
mod variance {
    use super::*;

    fn verbs<'a>(verbs: Verbs<&'static ()>) {
        #[cfg(misuse = "use-the-verbs-of-a-supertype")] // lifetime may not live long enough
        let _: Verbs<&'a ()> = verbs;
    }

    fn udata<'a>(udata: Udata<'a, &'static ()>) {
        #[cfg(misuse = "shorten-the-driver-of-a-system-call")] // lifetime may not live long enough
        let _: Udata<'a, &'a ()> = udata;
    }

    fn srq<'a>(srq: SrqRef<'a, &'static ()>) {
        #[cfg(misuse = "shorten-the-driver-of-an-object")] // lifetime may not live long enough
        let _: SrqRef<'a, &'a ()> = srq;
    }
}
