//! A Unix socket in a directory, which reaches across network namespaces.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::SocketAddrUnix;

use super::socket::{NAME_PREFIX, Socket, name_of};

/// The file of a listening socket. Dropping this removes the file.
pub(crate) struct SocketFile(PathBuf);

pub(crate) fn name_in(directory: &str, worker: u128) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new(Path::new(directory).join(name_of(worker)))
}

impl SocketFile {
    pub(crate) fn listen(directory: &str, worker: u128) -> io::Result<(Socket, Self)> {
        let directory = std::path::absolute(directory)?;
        remove_orphans(&directory)?;
        // Bind under a temporary name. A socket refuses callers until it listens, so under its final name another
        // worker could remove it as an orphan.
        let mut file = Self(directory.join(format!(".{}", name_of(worker))));
        let socket = Socket::listen(&SocketAddrUnix::new(&file.0)?)?;
        // Containers run as different users. The directory's mode and the handshake decide who gets in.
        fs::set_permissions(&file.0, Permissions::from_mode(0o666))?;
        let path = directory.join(name_of(worker));
        fs::rename(&file.0, &path)?;
        file.0 = path;
        Ok((socket, file))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Removes the socket files of workers that were killed, which are those that refuse a connection.
fn remove_orphans(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)?.flatten() {
        let is_ours = entry.file_name().to_str().is_some_and(|name| {
            name.strip_prefix(NAME_PREFIX)
                .and_then(|id| u128::from_str_radix(id, 16).ok())
                .is_some_and(|id| name_of(id) == name)
        });
        if is_ours
            && entry.file_type().is_ok_and(|kind| kind.is_socket())
            && let Err(Errno::CONNREFUSED) =
                SocketAddrUnix::new(entry.path()).and_then(|name| Socket::dial(&name))
        {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}
