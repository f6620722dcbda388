// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shared ownership of one libibverbs object.

use crate::{Error, Result};
use std::{
    any::Any,
    cell::RefCell,
    ffi::c_int,
    mem, ptr,
    rc::Rc,
    sync::atomic::{AtomicPtr, Ordering},
    thread,
};

pub(crate) type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// Invariant: the object is live until the last clone drops, and so are its parents.
pub(crate) struct Handle<T>(Rc<Owner<T>>);

struct Owner<T> {
    object: *mut T,
    verb: &'static str,
    destroy: Destroy<T>,
    /// Whether the object belongs to a handle on another thread, which destroys it.
    is_borrowed: bool,
    parents: RefCell<Vec<Box<dyn Any>>>,
}

impl<T> Handle<T> {
    /// Takes ownership of what `verb` has just returned, which is null with `errno` set on failure.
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
            is_borrowed: false,
            parents,
        })))
    }

    /// Returns a function that makes non-owning handles to the object, on whichever thread calls
    /// it.
    ///
    /// # Safety
    ///
    /// The object outlives them, and what is done through them is thread-safe.
    pub(crate) unsafe fn borrow_on_any_thread(&self) -> impl Fn() -> Self + Send + Sync + use<T> {
        let (verb, destroy) = (self.0.verb, self.0.destroy);
        let object = AtomicPtr::new(self.raw());
        move || {
            Self(Rc::new(Owner {
                object: object.load(Ordering::Relaxed),
                verb,
                destroy,
                is_borrowed: true,
                parents: RefCell::default(),
            }))
        }
    }

    /// Keeps `parent` alive until the object has been destroyed.
    pub(crate) fn add_parent<P: Clone + 'static>(&self, parent: &P) {
        self.0.parents.borrow_mut().push(Box::new(parent.clone()));
    }

    pub(crate) fn with_parent<P: Clone + 'static>(self, parent: &P) -> Self {
        self.add_parent(parent);
        self
    }

    /// Destroys the object now, unless it is shared or the verb fails.
    pub(crate) fn destroy(mut self) -> std::result::Result<(), Self> {
        let Some(owner) = Rc::get_mut(&mut self.0) else {
            return Err(self);
        };
        // SAFETY: `adopt` was given this destructor for this object, and `get_mut` shows that no
        // other handle is left to use it.
        if unsafe { (owner.destroy)(owner.object) } != 0 {
            return Err(self);
        }
        owner.object = ptr::null_mut();
        Ok(())
    }

    /// Calls the destructor `verb`, which must fail, and returns its error number.
    pub(crate) fn destroy_expecting_error(&self, verb: &str) -> c_int {
        // SAFETY: The destructor is the object's own. If it does free it, we abort before any other
        // use.
        let code = unsafe { (self.0.destroy)(self.0.object) };
        if code == 0 {
            eprintln!("{verb} destroyed an object that is in use");
            std::process::abort();
        }
        code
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
        if self.object.is_null() || self.is_borrowed {
            return;
        }
        // SAFETY: The last handle is gone, and the object is neither borrowed nor destroyed
        // already.
        let code = unsafe { (self.destroy)(self.object) };
        if code != 0 {
            // The object still exists, so its parents must too.
            mem::forget(self.parents.take());
            assert!(
                thread::panicking(),
                "cannot destroy what {} made: error {code}",
                self.verb
            );
        }
    }
}

/// A pointer for an optional argument.
pub(crate) fn raw_or_null<T>(handle: Option<&Handle<T>>) -> *mut T {
    handle.map_or(ptr::null_mut(), Handle::raw)
}
