//! Direct server return: the rig as the balancing node, and as the backend's.

mod receiving;
mod sending;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use tidegate_common::protocol;
use tidegate_lab::objects::Edit;
use tidegate_packets::craft::{Datagram, ETHERNET};
use tidegate_packets::manifest::{edited_service, pods};
use tidegate_packets::{Family, Host, Rig};

const BALANCER: Host = Host(Ipv4Addr::new(203, 0, 113, 10));
const OTHER_NODE: Host = Host(Ipv4Addr::new(192, 0, 2, 2));

fn direct(algorithm: &str, spec: &str, backends: &[Host]) -> String {
    pods()
        + &edited_service(spec, backends, |it| {
            it.load_balancer(BALANCER.ips(), "VIP")
                .annotation("tidegate.io/forwarding", "dsr")
                .annotation("tidegate.io/algorithm", algorithm)
        })
}

/// Runs the test for each family, on one node.
fn with_dsr(manifests: &str, test: impl Fn(&mut Rig, Family) + Sync) {
    let run = |rig: &mut Rig| {
        rig.turn_dsr_on(&OTHER_NODE.ips())?;
        for family in Family::ALL {
            rig.apply(manifests)?;
            test(rig, family);
        }
        Ok(())
    };
    Rig::with(run).unwrap();
}

fn wrapped(from: IpAddr, backend: SocketAddr, inside: &Datagram) -> Datagram {
    let frame = inside.frame();
    let body =
        [&[0x20, 0][..], &frame[12..ETHERNET], b"tg", &backend.port().to_be_bytes(), &frame[ETHERNET..]];
    Datagram::new(from, backend.ip(), protocol::GRE, body.concat())
}
