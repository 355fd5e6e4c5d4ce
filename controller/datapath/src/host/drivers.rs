//! What an XDP program does to each driver's other traffic, from their sources in Linux 6.1 and 6.12.

#[derive(Debug)]
#[non_exhaustive]
pub struct Driver {
    /// As `ethtool -i` prints it.
    pub name: &'static str,
    /// Whether it goes on running while a program is attached or detached.
    pub keeps_link: bool,
    /// Whether a program switches off the card's merging of received segments.
    pub stops_coalescing: bool,
    /// It accepts a greater MTU under a single-buffer program, and then loses the frames. This is for pages of
    /// 4 KiB. The other drivers refuse the MTU.
    pub loses_frames_above: Option<u32>,
    /// Whether it redirects frames, and takes redirected ones. From Linux 6.3 on the kernel answers for itself.
    pub redirects: bool,
    /// Whatever the card's settings.
    pub cost: Option<&'static str>,
}

const RESETS: Option<&str> = Some("the driver would reset the card at every restart of the agent");

/// Most rebuild their rings to attach, and swap one program for another in place.
const fn usual(name: &'static str) -> Driver {
    Driver {
        name,
        keeps_link: false,
        stops_coalescing: false,
        loses_frames_above: None,
        redirects: true,
        cost: None,
    }
}

pub(super) const VIRTIO: &str = "virtio_net";

pub(super) const DRIVERS: &[Driver] = &[
    Driver { keeps_link: true, stops_coalescing: true, loses_frames_above: Some(3506), ..usual(VIRTIO) },
    Driver { stops_coalescing: true, loses_frames_above: Some(3046), ..usual("vmxnet3") },
    usual("igb"),
    usual("ixgbe"),
    Driver { redirects: false, ..usual("ixgbevf") },
    usual("i40e"),
    usual("ice"),
    usual("ena"),
    Driver { cost: RESETS, ..usual("igc") },
    Driver { cost: RESETS, ..usual("bnxt_en") },
    Driver { cost: RESETS, ..usual("gve") },
    Driver { cost: Some("the driver would stop passing on the card's full checksums"), ..usual("mlx5_core") },
    Driver {
        cost: Some(
            "the driver needs LRO off, and runs the program on a virtual function that it cannot forward from",
        ),
        ..usual("hv_netvsc")
    },
];

/// These have none before Linux 6.3, from which on the kernel answers for itself.
pub(super) const WITHOUT_XDP: &[&str] = &["e1000", "e1000e", "gve", "iavf", "igbvf", "vmxnet3"];
