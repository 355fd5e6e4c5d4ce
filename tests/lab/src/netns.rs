//! Anonymous network namespaces.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{AddressFamily, LinkAddr, SockFlag, SockProtocol, SockType, bind, socket};
use socket2::Socket;

use crate::process::{on_own_thread, output_for, output_of, shared_path};

/// A network namespace with `lo` up. Only a file descriptor holds it, so it cannot outlive the process.
#[derive(Debug)]
pub struct Netns(File);

impl Netns {
    pub fn new() -> Result<Self> {
        let namespace = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)
                .context("cannot make a network namespace: the lab needs root, so run this with sudo")?;
            anyhow::Ok(Self(File::open("/proc/thread-self/ns/net")?))
        })?;
        namespace.ip("link set lo up")?;
        Ok(namespace)
    }

    /// Runs `work` on a thread inside the namespace. Sockets, threads and processes that it makes stay there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET).expect("whoever made a namespace may enter it");
            work()
        })
    }

    /// A command that runs inside the namespace, and is killed if the thread that starts it ends first.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", "nsenter"]);
        command.arg(format!("--net={}", self.path().display())).arg(program);
        command
    }

    /// Runs `ip` with these space-separated arguments, and returns what it printed.
    pub fn ip(&self, arguments: &str) -> Result<String> {
        self.run(|| output_of(Command::new("ip").args(arguments.split_whitespace())))
    }

    /// Runs one `ip` command for each line.
    pub fn ip_batch(&self, lines: &[String]) -> Result<()> {
        let script = lines.join("\n");
        self.run(|| output_for(Command::new("ip").args(["-batch", "-"]), &script)).map(drop).context(script)
    }

    /// A device's index and MAC address, which a packet socket can be bound to.
    pub fn link_address(&self, device: &str) -> Result<LinkAddr> {
        let find = || {
            let mut own = nix::ifaddrs::getifaddrs().ok()?.filter(|found| found.interface_name == device);
            own.find_map(|found| found.address?.as_link_addr().copied())
        };
        self.run(find).with_context(|| format!("there is no device {device}"))
    }

    /// It sends whole frames by the device, and receives all of the device's.
    pub fn packet_socket(&self, device: &str) -> Result<Socket> {
        let open =
            || socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::EthAll);
        let socket = Socket::from(self.run(open)?);
        bind(socket.as_raw_fd(), &self.link_address(device)?)?;
        socket.set_read_timeout(Some(crate::TIMEOUT))?;
        Ok(socket)
    }

    /// Switches a device's features, such as `gro on tx off`.
    pub fn offloads(&self, device: &str, settings: &str) -> Result<()> {
        self.run(|| output_of(Command::new("ethtool").args(["--offload", device]).args(settings.split(' '))))
            .map(drop)
    }

    /// Sets a key under `net.`, such as `net.ipv4.ip_forward`.
    pub fn sysctl(&self, key: &str, value: &str) -> Result<()> {
        let name = key.strip_prefix("net.").with_context(|| format!("{key} is not local to a namespace"))?;
        self.run(|| fs::write(format!("/proc/sys/net/{}", name.replace('.', "/")), value))
            .with_context(|| format!("cannot set {key} to {value}"))
    }

    /// For `ip link set DEVICE netns PATH` and `nsenter --net=PATH`.
    pub fn path(&self) -> PathBuf {
        shared_path(self.0.as_fd())
    }
}
