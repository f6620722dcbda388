// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Unix sockets whose paths may be of any length.

use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::{fs::File, io, os::fd::AsRawFd};

/// A socket's address has room for about 100 bytes. Through its directory's descriptor, any fits.
pub(crate) fn short_path(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}", directory.as_raw_fd()).into()
}

/// Connects to a socket whose path may be of any length.
pub fn connect(socket: &Path) -> io::Result<UnixStream> {
    through_parent(socket, UnixStream::connect)
}

fn through_parent<T>(
    socket: &Path,
    use_it: impl FnOnce(PathBuf) -> io::Result<T>,
) -> io::Result<T> {
    let socket = std::path::absolute(socket)?;
    let directory = File::open(socket.parent().unwrap_or(&socket))?;
    use_it(short_path(&directory).join(socket.file_name().unwrap_or_default()))
}

/// Whether nothing listens on a socket. A live stream socket refuses a datagram for its type, and
/// sees no connection; one to gdb's stub would stop the guest.
pub(crate) fn is_abandoned(socket: &Path) -> bool {
    let probed = through_parent(socket, |path| UnixDatagram::unbound()?.connect(path));
    probed.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}
