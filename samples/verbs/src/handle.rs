// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shared ownership of one libibverbs object.

use crate::{Error, Result};
use std::{any::Any, cell::RefCell, ffi::c_int, mem, ptr, rc::Rc, thread};

pub(crate) type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// Invariant: the object is live until the last clone drops.
pub(crate) struct Handle<T>(Rc<Owner<T>>);

struct Owner<T> {
    object: *mut T,
    verb: &'static str,
    destroy: Destroy<T>,
    parents: RefCell<Vec<Box<dyn Any>>>,
}

impl<T> Handle<T> {
    /// Takes over what `verb` has just returned, which is null with `errno` set on failure.
    ///
    /// # Safety
    ///
    /// Unless null, `object` is live and nobody else frees it, and `destroy` is its destructor.
    pub(crate) unsafe fn adopt(
        verb: &'static str,
        object: *mut T,
        destroy: Destroy<T>,
    ) -> Result<Self> {
        if object.is_null() {
            return Err(Error::last(verb));
        }
        let parents = RefCell::default();
        Ok(Self(Rc::new(Owner {
            object,
            verb,
            destroy,
            parents,
        })))
    }

    /// Keeps `parent` alive until the object has been destroyed.
    pub(crate) fn keep<P: Clone + 'static>(&self, parent: &P) {
        self.0.parents.borrow_mut().push(Box::new(parent.clone()));
    }

    pub(crate) fn keeping<P: Clone + 'static>(self, parent: &P) -> Self {
        self.keep(parent);
        self
    }

    /// Destroys the object now, unless it is shared or the device refuses.
    pub(crate) fn destroy(mut self) -> std::result::Result<(), Self> {
        let Some(owner) = Rc::get_mut(&mut self.0) else {
            return Err(self);
        };
        // SAFETY: By `adopt`'s contract; this is the last reference.
        if unsafe { (owner.destroy)(owner.object) } != 0 {
            return Err(self);
        }
        owner.object = ptr::null_mut();
        Ok(())
    }

    pub(crate) fn raw(&self) -> *mut T {
        self.0.object
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        if self.object.is_null() {
            return;
        }
        // SAFETY: By `adopt`'s contract; this was the last reference.
        let code = unsafe { (self.destroy)(self.object) };
        if code != 0 {
            // The device may still use them.
            mem::forget(self.parents.take());
            assert!(
                thread::panicking(),
                "cannot destroy what {} made: error {code}",
                self.verb
            );
        }
    }
}

/// Copies a field out of the object behind a handle.
macro_rules! field {
    ($handle:expr, $field:ident) => {{
        let object = $handle.raw();
        // SAFETY: A handle's object is live, and only this thread's verbs write its public fields.
        unsafe { (*object).$field }
    }};
}
pub(crate) use field;

/// A pointer for an optional argument.
pub(crate) fn raw_or_null<T>(handle: Option<&Handle<T>>) -> *mut T {
    handle.map_or(ptr::null_mut(), Handle::raw)
}
