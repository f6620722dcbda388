// SPDX-License-Identifier: GPL-2.0

//! Files in debugfs that take writes, and that a program may keep open past the module's end.
//!
//! Closing one of the `kernel` crate's own reads its operations, which went with their module. The
//! short operations used here are read only while the file exists, and at its first open. As for C
//! modules, debugfs does not check for removal before that one read.

use crate::bindings;
use kernel::{
    prelude::*,
    uaccess::{UserSlice, UserSliceReader},
};

/// What is behind a directory of [`Controls`].
pub trait Control: Send + Sync {
    /// The files' names.
    const FILES: &'static [&'static CStr];

    /// Acts on all of one write to `file`, in a context that may sleep.
    fn write(&self, file: &CStr, input: &mut UserSliceReader) -> Result;
}

/// A directory at the top of debugfs. Dropping it waits for a write that has begun.
///
/// # Invariants
///
/// `directory` came from `debugfs_create_dir`. Each of its files has `control` as its data, and its
/// index in `T::FILES` as its auxiliary pointer.
pub struct Controls<T: Control> {
    directory: *mut bindings::dentry,
    /// A raw pointer from a box, as moving a box would claim that nothing else refers to it.
    control: *mut T,
}

// SAFETY: The control is `Send`, and any thread may remove the directory.
unsafe impl<T: Control> Send for Controls<T> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: Control> Sync for Controls<T> {}

impl<T: Control> Controls<T> {
    const OPERATIONS: &'static bindings::debugfs_short_fops = &bindings::debugfs_short_fops {
        read: None,
        write: Some(Self::write),
        llseek: None,
    };

    /// As is usual for debugfs, a file that cannot be made is missing, and no error.
    ///
    /// # Safety
    ///
    /// The result must be dropped, not leaked, before anything that `control` borrows goes away,
    /// and before its module is unloaded.
    pub unsafe fn create(name: &CStr, control: T) -> Result<Self> {
        let control = KBox::into_raw(KBox::new(control, GFP_KERNEL)?);
        let top = core::ptr::null_mut();
        // SAFETY: The name is a C string, which is copied.
        let directory = unsafe { bindings::debugfs_create_dir(name.as_char_ptr(), top) };
        for (index, file) in T::FILES.iter().enumerate() {
            // SAFETY: The directory is valid or an error, which is allowed. The control and the
            // operations last until `drop` has removed the file.
            unsafe {
                bindings::debugfs_create_file_short(
                    file.as_char_ptr(),
                    0o200,
                    directory,
                    control.cast(),
                    index as *const c_void,
                    Self::OPERATIONS,
                )
            };
        }
        Ok(Self { directory, control })
    }

    /// # Safety
    ///
    /// Only debugfs calls this, for a file that `create` made and that has not been removed.
    unsafe extern "C" fn write(
        file: *mut bindings::file,
        text: *const c_char,
        length: usize,
        _: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: Opening copied the file's data, which by the invariant is the control, to
        // `private_data`. Removing the file waits for us.
        let control = unsafe { &*(*file).private_data.cast::<T>() };
        // SAFETY: The file is open, and in debugfs.
        let index = unsafe { bindings::debugfs_get_aux(file) } as usize;
        let mut input = UserSlice::new(UserPtr::from_ptr(text.cast_mut().cast()), length).reader();
        match control.write(T::FILES[index], &mut input) {
            Ok(()) => length as isize,
            Err(error) => error.to_errno() as isize,
        }
    }
}

impl<T: Control> Drop for Controls<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant the directory is valid or an error, which is allowed.
        unsafe { bindings::debugfs_remove(self.directory) };
        // SAFETY: It came from a box, and no write uses it now or will.
        drop(unsafe { KBox::from_raw(self.control) });
    }
}
