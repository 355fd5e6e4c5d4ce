//! What both ends know of the control socket.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

/// Its name in the agent's state folder.
pub const SOCKET: &str = "control.sock";
/// `plan` sends the manifests of a change.
pub const MAX_REQUEST_BYTES: u64 = 16 << 20;
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

/// A socket's address holds only 108 bytes, and the folder's own path may be longer.
pub(crate) fn short_path(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into()
}
