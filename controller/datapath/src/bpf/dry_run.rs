//! Asks a loaded program what it would do with a new connection. Nothing is sent, stored or counted.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use aya::programs::{TestRun, TestRunOptions};
use tidegate_common::{InterfaceIndex, Record};
use tidegate_core::model::{Direction, Protocol};

use super::{Program, Programs, VerdictEvent};

/// The first packet of a connection, at one pod's veth. The veth itself need not exist.
#[derive(Clone, Copy, Debug)]
pub struct DryRun {
    pub veth: InterfaceIndex,
    /// `Egress` runs `from_pod`, which also picks a Service's backend. `Ingress` runs `to_pod`.
    pub direction: Direction,
    pub source: IpAddr,
    pub destination: SocketAddr,
    pub protocol: Protocol,
    /// For `Ingress`: the node's own stack sends it.
    pub from_node: bool,
}

/// In words of `struct __sk_buff`. Its `ifindex` stays 0, which means `lo` and so marks a dry run.
const INGRESS_IFINDEX: usize = 9;
const CONTROL_BLOCK: usize = 12;

const TC_ACT_SHOT: u32 = 2;

impl Programs {
    pub fn dry_run(&mut self, question: &DryRun) -> Result<VerdictEvent> {
        let mut context = [0_u32; CONTROL_BLOCK + 1];
        context[INGRESS_IFINDEX] = u32::from(!question.from_node);
        context[CONTROL_BLOCK] = question.veth.id;
        let (frame, mut answer) = (question.frame()?, [0; size_of::<Record>()]);
        let program = if question.direction == Direction::Egress { Program::FromPod } else { Program::ToPod };
        let options = TestRunOptions {
            data_in: Some(&frame),
            data_out: Some(&mut answer),
            ctx_in: Some(bytemuck::cast_slice(&context)),
            ..TestRunOptions::new()
        };
        let result = self.tc(program)?.test_run(options).context("the kernel refused the test run")?;
        let event = VerdictEvent::read(&answer).filter(|event| {
            let connection = event.connection;
            (connection.client.ip(), connection.destination) == (question.source, question.destination)
        });
        let event = event.with_context(|| format!("{} did not judge the packet", program.name()))?;
        ensure!(
            (result.return_value == TC_ACT_SHOT) == event.dropped.is_some(),
            "{} returned {}, against its own report",
            program.name(),
            result.return_value
        );
        Ok(event)
    }
}

impl DryRun {
    /// Padded to hold the answer. It comes from port 0, so that it is taken for no real connection.
    fn frame(&self) -> Result<Vec<u8>> {
        const MACS: [u8; 12] = [0; 12];
        const TTL: u8 = 64;
        const LENGTH: u8 = 20;
        let protocol = self.protocol as u8;
        let mut frame = match (self.source, self.destination.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let header = [0x45, 0, 0, 20 + LENGTH, 0, 0, 0, 0, TTL, protocol, 0, 0];
                [&MACS[..], &[0x08, 0x00], &header, &from.octets(), &to.octets()].concat()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                ensure!(
                    from.to_ipv4_mapped().or(to.to_ipv4_mapped()).is_none(),
                    "no packet has an IPv4-mapped address"
                );
                let header = [0x60, 0, 0, 0, 0, LENGTH, protocol, TTL];
                [&MACS[..], &[0x86, 0xdd], &header, &from.octets(), &to.octets()].concat()
            }
            (from, to) => bail!("{from} and {to} are of different address families"),
        };
        let mut transport = [0; LENGTH as usize];
        transport[2..4].copy_from_slice(&self.destination.port().to_be_bytes());
        match self.protocol {
            // The header's length, and SYN.
            Protocol::Tcp => [transport[12], transport[13]] = [5 << 4, 0x02],
            Protocol::Udp => transport[5] = LENGTH,
            // An INIT chunk.
            Protocol::Sctp => transport[12] = 1,
        }
        frame.extend(transport);
        frame.resize(size_of::<Record>(), 0);
        Ok(frame)
    }
}
