//! Calls that aya does not offer, one ioctl, one socket option, and glibc's settings: all the `unsafe` of this crate.

use std::ffi::CStr;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use anyhow::{Context, Result};
use aya::maps::{MapData, MapType};
use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use tidegate_common::{Family, InterfaceIndex};

const LOOKUP: u32 = 1;
const UPDATE: u32 = 2;
const DELETE: u32 = 3;
const QUERY: u32 = 16;
const LOOKUP_BATCH: u32 = 24;
const UPDATE_BATCH: u32 = 26;

const BATCH_ENTRIES: usize = 2048;
const BATCH_BYTES: usize = 1 << 20;

/// The part of `union bpf_attr` for one element.
#[repr(C)]
struct ElementCall {
    map: u32,
    _pad: u32,
    key: u64,
    value: u64,
    flags: u64,
}

/// The part of `union bpf_attr` for a batch.
#[derive(Default)]
#[repr(C)]
struct BatchCall {
    resume_from: u64,
    stopped_at: u64,
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
    element_flags: u64,
    flags: u64,
}

/// The part of `union bpf_attr` that asks what is attached to a hook.
#[derive(Default)]
#[repr(C)]
struct QueryCall {
    interface: u32,
    hook: u32,
    _flags: [u32; 2],
    program_ids: u64,
    count: u32,
    _pad: u32,
    _program_flags: u64,
    link_ids: u64,
    _link_flags: u64,
    _revision: u64,
}

/// # Safety
/// Each address in `call` must lead to as many bytes as `command` reads or writes there.
unsafe fn bpf<T>(command: u32, call: &mut T) -> io::Result<()> {
    // Programs on other CPUs must see writes in the order of the plan, and on arm64 a system call does not see to that.
    fence(Ordering::SeqCst);
    // SAFETY: `call` is valid for its size, and the caller vouches for the addresses in it.
    let status = unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(call), size_of::<T>()) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Lets aya take a type that bytemuck vouches for.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Plain<T>(pub T);

// SAFETY: both traits ask the same of a type.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

/// The ids of a tcx hook's links, in the order in which they run; 0 for a program without one. aya's query goes on to
/// open each program, which takes CAP_SYS_ADMIN.
pub(crate) fn tcx_links(index: InterfaceIndex, is_egress: bool) -> io::Result<Vec<u32>> {
    const TCX_INGRESS: u32 = 46;
    const MOST_PROGRAMS: usize = 64;
    let (mut programs, mut links) = ([0_u32; MOST_PROGRAMS], vec![0_u32; MOST_PROGRAMS]);
    let mut call = QueryCall {
        interface: index.id,
        hook: TCX_INGRESS + u32::from(is_egress),
        program_ids: programs.as_mut_ptr() as u64,
        link_ids: links.as_mut_ptr() as u64,
        count: MOST_PROGRAMS as u32,
        ..QueryCall::default()
    };
    // SAFETY: both buffers hold `count` ids.
    unsafe { bpf(QUERY, &mut call) }?;
    links.truncate(call.count as usize);
    Ok(links)
}

/// By default glibc keeps what one thread frees from the others, and large blocks from the system. Objects are made
/// on one thread and end on another, so that costs a fifth of the peak. Call it before any thread starts.
pub fn share_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 128 << 10)] {
        // SAFETY: it takes two numbers, and holds the allocator's lock while it works.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// glibc keeps the pages of freed blocks that lie between blocks in use, until it is asked for them.
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes a number, and holds the allocator's lock while it works.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// A static glibc would load the machine's own name service modules, which were built for another glibc.
/// These two are built in.
#[cfg(target_env = "gnu")]
pub fn resolve_names_without_modules() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: as <nss.h> declares it. The strings are static, and there is no other thread yet.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

pub(crate) fn page_size() -> u32 {
    // SAFETY: it takes a number and returns one.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u32 }
}

/// As `ethtool -i` prints it. Netlink does not tell it, and sysfs may be another namespace's.
pub(crate) fn driver_name(index: InterfaceIndex) -> Result<String> {
    const ETHTOOL_GDRVINFO: u32 = 3;
    // `struct ethtool_drvinfo`: the command, 32 bytes of name, and more.
    let mut info = [0_u32; 49];
    info[0] = ETHTOOL_GDRVINFO;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    let name = nix::net::if_::if_indextoname(index.id)?;
    ifr_name.iter_mut().zip(name.as_bytes()).for_each(|(to, &from)| *to = from as libc::c_char);
    let mut request = libc::ifreq {
        ifr_name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: info.as_mut_ptr().cast() },
    };
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    // SAFETY: the request is valid, and points to as many bytes as this command writes.
    nix::errno::Errno::result(unsafe {
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request)
    })?;
    Ok(CStr::from_bytes_until_nul(bytemuck::cast_slice(&info[1..]))?.to_string_lossy().into())
}

/// The buffer names a table of legacy iptables, and gets the answer.
pub(crate) fn read_iptables_option(family: Family, option: i32, buffer: &mut [u8]) -> io::Result<()> {
    let (domain, level) = match family {
        Family::V4 => (AddressFamily::Inet, libc::SOL_IP),
        Family::V6 => (AddressFamily::Inet6, libc::SOL_IPV6),
    };
    // iptables itself takes a raw socket, which would need CAP_NET_RAW.
    let socket = socket(domain, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    let mut length = buffer.len() as libc::socklen_t;
    // SAFETY: the kernel reads and writes at most `length` bytes of the buffer.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &raw mut length)
    };
    Ok(nix::errno::Errno::result(status).map(drop)?)
}

fn is_absent(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
}

/// Some of an array's memory, which the programs use at the same time.
pub(crate) struct Mapping {
    start: NonNull<libc::c_void>,
    bytes: usize,
}

// SAFETY: it owns the range, which any thread may reach through atomics, or unmap.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the memory starts on a page, is mapped until the drop, and is reached only through atomics.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.bytes / size_of::<u64>()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is this mapping's own range, and nothing borrows from it any more.
        _ = unsafe { munmap(self.start, self.bytes) };
    }
}

/// A pinned map. A per-CPU map's value is the values of all CPUs in a row.
pub struct RawMap {
    map: MapData,
    key_size: usize,
    value_size: usize,
    id: u32,
    capacity: u32,
}

impl RawMap {
    pub fn open(pin: &Path) -> Result<Self> {
        let context = || format!("cannot open the map at {}", pin.display());
        let map = MapData::from_pin(pin).with_context(context)?;
        let info = map.info().with_context(context)?;
        let mut value_size = info.value_size() as usize;
        if matches!(info.map_type()?, MapType::PerCpuArray | MapType::PerCpuHash | MapType::LruPerCpuHash) {
            let cpus = aya::util::nr_cpus()
                .map_err(|(path, error)| anyhow::anyhow!("cannot read {path}: {error}"))?;
            value_size = value_size.next_multiple_of(8) * cpus;
        }
        Ok(Self {
            map,
            key_size: info.key_size() as usize,
            value_size,
            id: info.id(),
            capacity: info.max_entries(),
        })
    }

    /// The kernel's id of the map.
    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Reads the whole map.
    pub fn count(&self) -> io::Result<usize> {
        let mut entries = 0;
        self.visit(|_, _| entries += 1)?;
        Ok(entries)
    }

    pub fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let mut value = vec![0; self.value_size];
        let mut call = self.call(key, value.as_mut_ptr() as u64)?;
        // SAFETY: the key and the value have the map's sizes.
        match unsafe { bpf(LOOKUP, &mut call) } {
            Err(error) if is_absent(&error) => Ok(None),
            outcome => outcome.map(|()| Some(value)),
        }
    }

    pub fn put(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        check_size("value", value, self.value_size)?;
        let mut call = self.call(key, value.as_ptr() as u64)?;
        // SAFETY: the key and the value have the map's sizes.
        unsafe { bpf(UPDATE, &mut call) }
    }

    /// Returns whether the map had room.
    pub(crate) fn put_unless_full(&self, key: &[u8], value: &[u8]) -> io::Result<bool> {
        match self.put(key, value) {
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// One call for all of them, in order. It stops at the first that fails, and returns how many it wrote.
    pub fn put_many(&self, entries: &[(&[u8], &[u8])]) -> usize {
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        for (key, value) in entries {
            if (key.len(), value.len()) != (self.key_size, self.value_size) {
                return 0;
            }
            keys.extend_from_slice(key);
            values.extend_from_slice(value);
        }
        let mut call = BatchCall {
            keys: keys.as_ptr() as u64,
            values: values.as_ptr() as u64,
            count: entries.len() as u32,
            map: self.descriptor(),
            ..BatchCall::default()
        };
        // SAFETY: the buffers hold `count` keys and values.
        match unsafe { bpf(UPDATE_BATCH, &mut call) } {
            // A call that is refused outright leaves the count as it was.
            Err(_) if call.count as usize == entries.len() => 0,
            _ => call.count as usize,
        }
    }

    /// Deleting an absent key succeeds.
    pub fn delete(&self, key: &[u8]) -> io::Result<()> {
        let mut call = self.call(key, 0)?;
        // SAFETY: the key has the map's size.
        match unsafe { bpf(DELETE, &mut call) } {
            Err(error) if is_absent(&error) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn visit(&self, mut visitor: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        // A batch must have room for a whole bucket of a hash.
        let batch = (BATCH_BYTES / self.value_size.max(1)).clamp(64, BATCH_ENTRIES);
        let mut keys = vec![0; batch * self.key_size];
        let mut values = vec![0; batch * self.value_size];
        // A bucket's number for a hash, a key for other maps.
        let mut position = vec![0_u8; self.key_size.max(size_of::<u32>())];
        let stopped_at = position.as_mut_ptr() as u64;
        let mut resume_from = 0;
        loop {
            let mut call = BatchCall {
                resume_from,
                stopped_at,
                keys: keys.as_mut_ptr() as u64,
                values: values.as_mut_ptr() as u64,
                count: batch as u32,
                map: self.descriptor(),
                ..BatchCall::default()
            };
            // SAFETY: the buffers hold `count` keys and values, and one position.
            let is_last = match unsafe { bpf(LOOKUP_BATCH, &mut call) } {
                Ok(()) => false,
                Err(error) if is_absent(&error) => true,
                Err(error) => return Err(error),
            };
            let entries = keys.chunks(self.key_size).zip(values.chunks(self.value_size));
            entries.take(call.count as usize).for_each(|(key, value)| visitor(key, value));
            if is_last {
                return Ok(());
            }
            resume_from = stopped_at;
        }
    }

    /// Calls the visitor no more after its first failure.
    pub(crate) fn try_visit(
        &self,
        mut visitor: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut outcome = Ok(());
        self.visit(|key, value| {
            if outcome.is_ok() {
                outcome = visitor(key, value);
            }
        })?;
        outcome
    }

    /// The range must start on a page.
    pub(crate) fn map(&self, range: Range<usize>) -> io::Result<Mapping> {
        let length = range.len().try_into().map_err(io::Error::other)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, and refuses a range outside the map.
        let start = unsafe {
            mmap(
                None,
                length,
                access,
                MapFlags::MAP_SHARED | MapFlags::MAP_POPULATE,
                self.map.fd(),
                range.start as _,
            )
        }?;
        Ok(Mapping { start, bytes: range.len() })
    }

    fn descriptor(&self) -> u32 {
        self.map.fd().as_fd().as_raw_fd() as u32
    }

    fn call(&self, key: &[u8], value: u64) -> io::Result<ElementCall> {
        check_size("key", key, self.key_size)?;
        Ok(ElementCall { map: self.descriptor(), _pad: 0, key: key.as_ptr() as u64, value, flags: 0 })
    }
}

fn check_size(part: &str, bytes: &[u8], expected: usize) -> io::Result<()> {
    if bytes.len() == expected {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "the pinned map has {part}s of {expected} bytes, not {}: run `tidegate cleanup` and start again",
        bytes.len()
    )))
}
