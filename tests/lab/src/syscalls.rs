//! The system calls that have no safe wrapper. All of the lab's `unsafe` is here.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::libc;

/// A tun device in the calling thread's namespace. It lasts as long as the file.
pub(crate) fn open_tun(name: &str) -> Result<File> {
    ensure!(name.len() < libc::IFNAMSIZ, "{name} is too long for a device");
    let file = File::options().read(true).write(true).open("/dev/net/tun").context("cannot open tun")?;
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as u16;
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: `request` has the size of an `ifreq`, which is all that the kernel reads or writes.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) })?;
    Ok(file)
}

/// Loads an XDP program that passes every packet, and pins it.
pub(crate) fn pin_idle_xdp_program(pin: &Path) -> Result<()> {
    const PROG_LOAD: u32 = 5;
    const OBJ_PIN: u32 = 6;
    const TYPE_XDP: u64 = 6;
    // `r0 = XDP_PASS; exit`. Here and below, words are laid out for a little-endian machine.
    let code: [u64; 2] = [2 << 32 | 0xb7, 0x95];
    let load = [(code.len() as u64) << 32 | TYPE_XDP, code.as_ptr() as u64, c"GPL".as_ptr() as u64];
    // SAFETY: the pointers in `load` outlive the call, which returns a descriptor that nobody else owns.
    let program = unsafe {
        let fd = Errno::result(libc::syscall(libc::SYS_bpf, PROG_LOAD, load.as_ptr(), size_of_val(&load)))?;
        OwnedFd::from_raw_fd(fd as i32)
    };
    let path = CString::new(pin.as_os_str().as_bytes())?;
    let pin = [path.as_ptr() as u64, program.as_raw_fd() as u64];
    // SAFETY: `path` and `program` outlive the call.
    Errno::result(unsafe { libc::syscall(libc::SYS_bpf, OBJ_PIN, pin.as_ptr(), size_of_val(&pin)) })?;
    Ok(())
}
