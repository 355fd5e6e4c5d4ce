//! A guest that sees this machine's files, read-only, and has emulated network cards on one switch.

use std::path::Path;

use anyhow::Result;
use tempfile::TempDir;

use crate::guest::console::{self, Transcript};
use crate::guest::initramfs::Root;
use crate::setup::Kernel;
use crate::{shell, suite};

const TIMEOUT_SECONDS: u32 = 3600;
/// What it takes to mount the root. The rest load from there.
const MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];
/// Nothing asks the kernel for these by name.
const PRELOADED: &str = "br_netfilter nf_conntrack tun";

const NO_OFFLOADS: &str =
    ",guest_csum=off,guest_tso4=off,guest_tso6=off,guest_ecn=off,guest_ufo=off,guest_uso4=off,guest_uso6=off";

/// Each card's PCI slot, by which the driver tests find it, its model and further options.
const CARDS: [(u8, &str, &str); 7] = [
    // The far end of all the others.
    (0x10, "virtio-net-pci", ""),
    (0x11, "virtio-net-pci", ""),
    (0x12, "virtio-net-pci", NO_OFFLOADS),
    (0x13, "virtio-net-pci,host_mtu=1500", NO_OFFLOADS),
    (0x14, "igb", ""),
    (0x15, "vmxnet3", ""),
    (0x16, "e1000e", ""),
];

/// Runs `script` there as root, with these variables.
pub fn run(kernel: &Kernel, paths: &[(&str, &Path)], script: &str) -> Result<Transcript> {
    let (files, scratch) = (kernel.files()?, TempDir::with_prefix("tidegate-guest-")?);
    let root = Root::new(scratch.path(), &files, &MODULES, include_str!("init.sh"))?;
    root.write("module-folder", &files.modules.to_string_lossy())?;
    root.write("job", &job(paths, script))?;
    let initramfs = root.pack(&files)?;

    eprintln!("Booting Linux {}", files.release);
    // The switch is in a network namespace that ends with QEMU.
    let mut qemu = shell::env_as_root();
    qemu.arg(format!("PATH={}", shell::search_path().display()));
    qemu.args(["unshare", "--net", "sh", "-ec", &format!("{}\nexec \"$@\"", switch()), "sh"]);
    qemu.args(console::qemu(&files, &initramfs, TIMEOUT_SECONDS)).args(["-machine", "q35"]);
    qemu.args(["-virtfs", "local,path=/,mount_tag=machine,security_model=none,readonly=on,multidevs=remap"]);
    for (slot, model, options) in CARDS {
        qemu.args([
            "-netdev",
            &format!("tap,id=tap{slot},ifname=tap{slot},script=no,downscript=no,vhost=off"),
        ]);
        // igb works only as a PCI Express endpoint.
        qemu.args(["-device", &format!("pcie-root-port,id=port{slot},chassis={slot},addr={slot:#x}")]);
        qemu.args(["-device", &format!("{model}{options},netdev=tap{slot},bus=port{slot},romfile=")]);
    }
    console::follow(qemu, kernel.series)
}

/// Taps, unlike QEMU's own hubs, carry the oversized frames of a card's offloads.
fn switch() -> String {
    let mut lines = vec![
        "echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6".to_owned(),
        "ip link add switch up type bridge mcast_snooping 0".to_owned(),
    ];
    for (slot, ..) in CARDS {
        lines.push(format!("ip tuntap add tap{slot} mode tap"));
        lines.push(format!("ip link set tap{slot} up mtu 9216 master switch"));
    }
    lines.join("\n")
}

fn job(paths: &[(&str, &Path)], script: &str) -> String {
    let own = [format!("PATH={}", shell::search_path().display()), "TMPDIR=/run/tmp".into()];
    let paths = paths.iter().map(|(name, path)| format!("{name}={}", path.display()));
    let variables = own.into_iter().chain(paths).chain(suite::inherited_variables());
    let variables: Vec<_> = variables.map(|it| quoted(&it)).collect();
    format!(
        "export {}\ncd {} && ip link set lo up && modprobe --all {PRELOADED} || exit\n{script}\n",
        variables.join(" "),
        quoted(&shell::checkout().to_string_lossy())
    )
}

/// As one word of a shell script.
pub fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
