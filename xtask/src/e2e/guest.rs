//! A QEMU guest on the lab's wire, and commands in it.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::{OUTSIDE, PODS, WIRE};
use tidegate_lab::{Cluster, Daemon, Family, Netns};

use crate::setup::NodeDisk;

/// Of `lab-shell.socket`.
const SHELL_PORT: u16 = 2323;
/// The guest is emulated, perhaps on a busy machine.
const DEADLINE: Duration = Duration::from_secs(480);

/// One of the two nodes.
#[derive(Clone, Copy)]
pub struct Place(u8);

impl Place {
    pub const FIRST: Self = Self(1);
    pub const SECOND: Self = Self(2);
    pub const BOTH: [Self; 2] = [Self::FIRST, Self::SECOND];

    pub fn name(self) -> String {
        format!("guest-{}", self.0)
    }

    /// After those of the lab's own nodes.
    pub fn address(self) -> Ipv4Addr {
        WIRE.host(2 + self.0)
    }

    pub fn pods(self) -> String {
        format!("10.244.{}.0/24", 2 + self.0)
    }

    pub fn index(self) -> usize {
        usize::from(self.0 - 1)
    }
}

pub struct Guest {
    pub place: Place,
    outside: Arc<Netns>,
    console: PathBuf,
    _qemu: Daemon,
}

impl Guest {
    /// What it writes to its disk lasts through a reboot, and never reaches the cache.
    pub fn start(cluster: &Cluster, disk: NodeDisk, place: Place) -> Result<Self> {
        let (name, peer) = (place.name(), Place::BOTH[1 - place.index()]);
        let variables = [
            format!("ADDRESS={}/{}", place.address(), WIRE.1),
            format!("GATEWAY={OUTSIDE}"),
            format!("PODS={}", PODS.cidr(Family::V4)),
            format!("PEER={}", peer.address()),
            format!("PEER_PODS={}", peer.pods()),
        ];
        let settings = format!(
            "root=/dev/nvme0n1 rw console=ttyS0 quiet mitigations=off systemd.hostname={name}{}",
            variables.map(|it| format!(" systemd.setenv=LAB_{it}")).concat()
        );
        let image = disk.image()?.display().to_string().replace(',', ",,");
        let card = format!("virtio-net-pci,netdev=wire,romfile=,mac=02:00:00:00:00:0{}", place.0);
        let mut qemu = cluster.add_tap(&name)?.command("qemu-system-x86_64");
        qemu.args("-accel tcg -smp 1 -m 2G -nodefaults -display none -serial stdio".split(' '))
            .args(["-drive", &format!("id=disk,if=none,format=raw,snapshot=on,file={image}")])
            .args(["-device", "nvme,drive=disk,serial=disk"])
            .args(["-netdev", &format!("tap,id=wire,ifname={name},script=no,downscript=no")])
            .args(["-device", &card, "-append", &settings, "-kernel"])
            .arg(disk.kernel.files()?.image);
        let console = cluster.folder().join(format!("{name}.log"));
        Ok(Self {
            place,
            outside: cluster.outside.netns.clone(),
            _qemu: Daemon::start(qemu, &console)?,
            console,
        })
    }

    pub fn reboot(&self) -> Result<()> {
        let boot_id = || self.run("cat /proc/sys/kernel/random/boot_id");
        let before = boot_id()?;
        // As a power cut would, but with the disk written. The command dies with the guest.
        self.run("sync; systemd-run --quiet --on-active=1 --timer-property=AccuracySec=1ms reboot --force")?;
        let has_rebooted = || {
            ensure!(boot_id()? != before, "the guest has not rebooted");
            Ok(())
        };
        patiently(has_rebooted).with_context(|| self.console())
    }

    /// Runs one line of shell as root, and returns what it printed.
    pub fn run(&self, line: &str) -> Result<String> {
        self.feed(line, &[])
    }

    /// The same, with a standard input.
    pub fn feed(&self, line: &str, input: &[u8]) -> Result<String> {
        let connect = || {
            TcpStream::connect_timeout(&(self.place.address(), SHELL_PORT).into(), Duration::from_secs(20))
        };
        let mut stream = self.outside.run(connect).context("cannot reach the guest")?;
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.set_write_timeout(Some(DEADLINE))?;
        // Input that is left unread would reset the connection.
        stream.write_all(&[b"trap 'cat > /dev/null' EXIT; ", line.as_bytes(), b"\n", input].concat())?;
        stream.shutdown(Shutdown::Write)?;
        let mut answer = Vec::new();
        let received = stream.read_to_end(&mut answer);
        let answer = String::from_utf8_lossy(&answer);
        received.with_context(|| format!("`{line}` broke off: {answer}"))?;
        let output = answer.strip_suffix("\n0").with_context(|| format!("`{line}` failed: {answer}"))?;
        Ok(output.trim().into())
    }

    pub fn feed_file(&self, line: &str, file: &Path) -> Result<String> {
        self.feed(line, &fs::read(file).with_context(|| format!("cannot read {}", file.display()))?)
    }

    pub fn write(&self, file: &str, text: &str) -> Result<()> {
        self.feed(&format!("mkdir -p $(dirname {file}); cat > {file}"), text.as_bytes()).map(drop)
    }

    pub fn console(&self) -> String {
        format!(
            "the guest's console:\n{}",
            String::from_utf8_lossy(&fs::read(&self.console).unwrap_or_default())
        )
    }
}

/// Like the lab's `eventually`, at the guest's pace.
pub fn patiently<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() > DEADLINE => return Err(error.context("gave up waiting")),
            Err(_) => thread::sleep(Duration::from_secs(1)),
        }
    }
}
