// SPDX-License-Identifier: GPL-2.0

//! Controls for testing, in `/sys/kernel/debug/ferro-ADDRESS`.

use crate::hca::Hca;
use core::marker::PhantomData;
use ferro_abi::command::SetLink;
use kernel::{debugfs::Scope, prelude::*, str::CString, sync::Arc, uaccess::UserSliceReader};

/// Keeps the files in place. Dropping it waits for a write that has begun.
pub(crate) struct Files<'a> {
    _scope: Pin<KBox<Scope<Arc<Hca<'static>>>>>,
    _hca: PhantomData<Arc<Hca<'a>>>,
}

impl<'a> Files<'a> {
    /// # Safety
    ///
    /// The result must be dropped, not leaked.
    pub(crate) unsafe fn create(hca: &Arc<Hca<'a>>) -> Result<Self> {
        let name = CString::try_from_fmt(fmt!("ferro-{}", hca.control.device.as_ref().name()))?;
        // SAFETY: debugfs wants `'static` data, but uses it only until the scope is dropped, which
        // is within `'a`. The two functions below keep nothing from it.
        let hca = unsafe { core::mem::transmute::<Arc<Hca<'a>>, Arc<Hca<'static>>>(hca.clone()) };
        let scope = Scope::dir(Ok::<_, Error>(hca), &name, |hca, directory| {
            directory.write_only_callback_file(c"link", hca, &set_link);
            directory.write_only_callback_file(c"reset", hca, &reset);
        });
        Ok(Self {
            _scope: KBox::pin_init(scope, GFP_KERNEL)?,
            _hca: PhantomData,
        })
    }
}

fn read_text<'b>(input: &mut UserSliceReader, buffer: &'b mut [u8; 16]) -> Result<&'b str> {
    let text = buffer.get_mut(..input.len()).ok_or(EINVAL)?;
    input.read_slice(text)?;
    Ok(core::str::from_utf8(text)?.trim_ascii())
}

/// Takes `PORT up` or `PORT down`.
fn set_link(hca: &Arc<Hca<'static>>, input: &mut UserSliceReader) -> Result {
    let mut buffer = [0; 16];
    let (port, state) = read_text(input, &mut buffer)?
        .split_once(' ')
        .ok_or(EINVAL)?;
    let up = match state.trim_ascii() {
        "up" => 1,
        "down" => 0,
        _ => return Err(EINVAL),
    };
    let port = port.parse().map_err(|_| EINVAL)?;
    hca.control
        .run(SetLink {
            port,
            up,
            ..Default::default()
        })
        .map(drop)
}

/// Takes `1`, and resets the device under its users.
fn reset(hca: &Arc<Hca<'static>>, input: &mut UserSliceReader) -> Result {
    if read_text(input, &mut [0; 16])? != "1" {
        return Err(EINVAL);
    }
    hca.control.give_up(fmt!("it was reset through debugfs"));
    Ok(())
}
