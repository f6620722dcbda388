// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Host directories that the guests mount. Each node has a virtiofsd for each.

use crate::{guest::Guest, machine::SHARE_BRIDGE, process::Process, resources::Resources};
use crate::{runtime, spawn::Priority};
use anyhow::{ensure, Result};
use rustix::process::{getegid, geteuid};
use serde_json::json;
use std::os::fd::OwnedFd;
use std::path::{self, Component, Path, PathBuf};

/// The slots of a PCI bridge.
const MAX_SHARES: usize = 32;

/// A share must not be mounted over any of these.
const GUEST_SYSTEM: &str = "/dev/pts /dev/infiniband /etc /opt/ferro/ferro.ko /proc /sys \
    /usr/bin /usr/lib/x86_64-linux-gnu /usr/local/sbin /usr/sbin /bin /lib/x86_64-linux-gnu \
    /lib64 /sbin";

/// A host directory that the guests see, read-write, at the same path.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Share {
    /// The absolute path as the user named it.
    mount_point: PathBuf,
    /// The same without symbolic links.
    source: PathBuf,
    /// Its device and inode, which tell a directory from another that has taken its place.
    inode: (u64, u64),
}

impl Share {
    /// Checks that `directory` can be shared. It may be relative to the user's directory.
    pub fn new(directory: impl AsRef<Path>) -> Result<Self> {
        let mut path = PathBuf::new();
        for component in path::absolute(&directory)?.components() {
            match component {
                Component::ParentDir => _ = path.pop(),
                other => path.push(other),
            }
        }
        ensure!(
            directory.as_ref().is_dir(),
            "cannot share {path:?}: not a directory"
        );
        let is_hidden = |system| Path::new(system).starts_with(&path);
        ensure!(
            !GUEST_SYSTEM.split(' ').any(is_hidden),
            "cannot share {path:?}: it would hide the guest's own; use another directory"
        );
        let source = directory.as_ref().canonicalize()?;
        Ok(Self {
            mount_point: path,
            inode: inode(&source)?,
            source,
        })
    }

    /// Where the guests see it.
    pub fn path(&self) -> &Path {
        &self.mount_point
    }

    /// Whether mounting `self` already shows `other` in the right place.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let inside = other.mount_point.strip_prefix(&self.mount_point);
        inside.is_ok_and(|inside| self.source.join(inside) == other.source)
            && inode(&self.source).is_ok_and(|now| now == self.inode)
    }

    /// Makes it cover nothing. Its slot stays taken.
    pub(crate) fn mark_failed(&mut self) {
        self.inode = (0, 0);
    }

    /// Starts the server, and plugs its device in. The guest then finds the share by `tag`.
    pub(crate) fn plug(
        &self,
        guest: &Guest,
        node: &str,
        slot: usize,
        resources: &Resources,
    ) -> Result<Process> {
        let (tag, socket) = (tag(slot), format!("{node}.{}", tag(slot)));
        let mut server = runtime::program("debian/usr/libexec/virtiofsd")?;
        server.arg("--shared-dir").arg(&self.source);
        server
            .arg("--fd=0")
            .stdin(OwnedFd::from(resources.directory.listen(&socket)?));
        // Uncached, so that the host and the other nodes see each write at once. Its sandboxes and
        // file handles need privilege.
        server.args("--cache=never --allow-mmap --sandbox=none --inode-file-handles=never --log-level=error".split(' '));
        if !geteuid().is_root() {
            // The user's files belong to the guest's root, and whatever a guest makes is the user's.
            for (kind, id) in [("uid", geteuid().as_raw()), ("gid", getegid().as_raw())] {
                server.arg(format!(
                    "--translate-{kind}=squash-guest:0:{id}:{}",
                    u32::MAX
                ));
                server.arg(format!("--translate-{kind}=host:{id}:0:1"));
            }
        }
        let (name, log) = (
            format!("{node}'s virtiofsd"),
            resources.file(&format!("{socket}.log")),
        );
        let (server, _) = Process::start(
            &name,
            server,
            Priority::Normal,
            log,
            resources.config.verbose,
        )?;

        let address = json!({ "type": "unix", "data": { "path": socket } });
        let backend = json!({ "type": "socket", "data": { "addr": address, "server": false } });
        let device = json!({
            "driver": "vhost-user-fs-pci",
            "bus": SHARE_BRIDGE,
            "addr": format!("{slot:x}"),
            "chardev": tag,
            "tag": tag,
        });
        let plugged = (guest
            .monitor
            .execute("chardev-add", json!({ "id": tag, "backend": backend })))
        .and_then(|_| guest.monitor.execute("device_add", device));
        server.check_running().and(plugged).map(|_| server)
    }
}

/// Returns the share's slot, unless it is within one that is already there.
pub fn add_share(shares: &mut Vec<Share>, share: &Share) -> Result<Option<usize>> {
    // The last mount over a path is the one that shows.
    let visible = shares
        .iter()
        .rfind(|known| share.path().starts_with(known.path()));
    if visible.is_some_and(|known| known.covers(share)) {
        return Ok(None);
    }
    ensure!(
        shares.len() < MAX_SHARES,
        "cannot share {:?}: a cluster has at most {MAX_SHARES} shares; share a common parent",
        share.path()
    );
    shares.push(share.clone());
    Ok(Some(shares.len() - 1))
}

/// What the guest calls the share in this slot.
pub fn tag(slot: usize) -> String {
    format!("share{slot}")
}

fn inode(path: &Path) -> Result<(u64, u64)> {
    let found = rustix::fs::stat(path)?;
    Ok((found.st_dev, found.st_ino))
}
