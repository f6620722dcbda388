// SPDX-License-Identifier: GPL-2.0

//! Controls for testing, in `/sys/kernel/debug/ferro-ADDRESS`.

use crate::hca::Hca;
use ferro_abi::command::SetLink;
use kernel::{prelude::*, str::CString, sync::Arc, uaccess::UserSliceReader};
use rdma::support::{Control, Controls};

pub(crate) struct Files<'a>(Arc<Hca<'a>>);

impl<'a> Files<'a> {
    /// # Safety
    ///
    /// The result must be dropped, not leaked.
    pub(crate) unsafe fn create(hca: &Arc<Hca<'a>>) -> Result<Controls<Self>> {
        let name = CString::try_from_fmt(fmt!("ferro-{}", hca.control.device.as_ref().name()))?;
        // SAFETY: The caller drops the result, and its type makes that within `'a`.
        unsafe { Controls::create(&name, Self(hca.clone())) }
    }
}

impl Control for Files<'_> {
    const FILES: &'static [&'static CStr] = &[c"link", c"reset"];

    fn write(&self, file: &CStr, input: &mut UserSliceReader) -> Result {
        let mut buffer = [0; 16];
        let text = buffer.get_mut(..input.len()).ok_or(EINVAL)?;
        input.read_slice(text)?;
        match (file.to_bytes(), core::str::from_utf8(text)?.trim_ascii()) {
            (b"link", text) => set_link(&self.0, text),
            (b"reset", "1") => {
                self.0.control.give_up(fmt!("it was reset through debugfs"));
                Ok(())
            }
            _ => Err(EINVAL),
        }
    }
}

/// Takes `PORT up` or `PORT down`.
fn set_link(hca: &Hca<'_>, text: &str) -> Result {
    let (port, state) = text.split_once(' ').ok_or(EINVAL)?;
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
