// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Host directories that the guests mount.

use crate::root;
use anyhow::{ensure, Result};
use std::path::{Path, PathBuf};

/// A share must not be mounted over any of these.
const GUEST_SYSTEM: &str = "/dev/pts /dev/infiniband /etc /opt/ferro/ferro.ko /proc /sys \
    /usr/bin /usr/lib/x86_64-linux-gnu /usr/local/sbin /usr/sbin";

/// A host directory that the guests see, read-write, at the same path.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Share {
    /// The absolute path as the user named it.
    pub(crate) mount_point: PathBuf,
    /// Where QEMU finds it.
    pub(crate) source: PathBuf,
}

impl Share {
    /// Checks that `directory` can be shared. It may be relative to the user's directory.
    pub fn new(directory: impl AsRef<Path>) -> Result<Self> {
        let path = root::realpath(directory.as_ref(), "--no-symlinks")?;
        let source = root::host_path(directory.as_ref())?;
        ensure!(source.is_dir(), "cannot share {path:?}: not a directory");
        let is_hidden = |system| Path::new(system).starts_with(&path);
        ensure!(
            !GUEST_SYSTEM.split(' ').any(is_hidden),
            "cannot share {path:?}: it would hide the guest's own; use another directory"
        );
        let mount_point = path;
        Ok(Self {
            mount_point,
            source,
        })
    }
}
