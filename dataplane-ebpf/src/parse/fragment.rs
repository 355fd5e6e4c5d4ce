//! Lets later fragments follow the first, which alone has the ports.

use tidegate_common::{FragmentKey, FragmentPorts, protocol};

use crate::kernel::maps::{FRAGMENTS, Table};
use crate::packet::{Kind, Packet, Part};

/// As long as Linux waits for the rest of an IPv4 packet.
const SECONDS: u32 = 30;

#[inline(never)]
pub fn share_ports(packet: &mut Packet) {
    let tuple = &packet.key.tuple;
    let key = FragmentKey {
        source: tuple.source,
        destination: tuple.destination,
        id: packet.fragment_id,
        protocol: packet.key.protocol,
        side: packet.key.side,
        _pad: [0; 2],
    };
    if packet.part == Part::FirstFragment {
        let (source_port, destination_port) = (tuple.source_port, tuple.destination_port);
        if !packet.is_dry_run {
            FRAGMENTS.put_recent(
                &key,
                &FragmentPorts { source_port, destination_port, deadline: packet.now + SECONDS },
            );
        }
        return;
    }
    if let Some(entry) = FRAGMENTS.entry(&key) {
        let ports = entry.read(|ports| *ports);
        if ports.deadline > packet.now {
            return packet.set_ports(ports.source_port.number, ports.destination_port.number);
        }
    }
    packet.kind = Kind::Loose;
    packet.key.protocol = protocol::UNKNOWN;
}
