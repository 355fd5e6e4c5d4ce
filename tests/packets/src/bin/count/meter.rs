//! Plays the same steps on many connections, checks each packet, and counts each step.

use std::array;
use std::cell::Cell;

use anyhow::{Result, ensure};
use etherparse::IpSlice;
use tidegate_packets::conversation::{Conversation, Segment, Speaker, Transport};
use tidegate_packets::craft::ETHERNET;
use tidegate_packets::inspect::ends;
use tidegate_packets::{Action, Family, Hook, Host, Rig, Yardsticks};

use crate::Step;
use crate::count::Count;

/// Above the node ports, where a client's ports usually are.
const FIRST_PORT: u16 = 32768;

#[derive(Clone, Copy)]
pub struct Path {
    pub client: Host,
    pub server: (Host, u16),
    /// Without any, packets must keep their ends.
    pub backends: &'static [Host],
    /// Where the client's packets arrive, and where the server's do.
    pub hooks: [Hook; 2],
    pub action: Action,
}

pub struct Connections {
    path: Path,
    family: Family,
    all: Vec<Conversation>,
    are_open: bool,
}

pub struct Meter<'a, 'netns> {
    pub rig: &'a mut Rig<'netns>,
    connections: u16,
    /// How many sets of connections there have been.
    sets: Cell<u16>,
    /// What an empty program costs in XDP, and in tc.
    empty: [u64; 2],
}

impl<'a, 'netns> Meter<'a, 'netns> {
    pub fn new(rig: &'a mut Rig<'netns>, connections: u16) -> Result<Self> {
        let mut yardsticks = Yardsticks::load()?;
        let mut empty = |hook| {
            let runs = (0..connections).map(|_| Ok(yardsticks.time_idle(hook)?.as_nanos() as u64));
            runs.collect::<Result<_>>().map(|runs| Count::of(runs).median)
        };
        let empty = [empty(Hook::Xdp)?, empty(Hook::UplinkIngress)?];
        Ok(Self { rig, connections, sets: Cell::new(0), empty })
    }

    /// Sets that are made one after another have other ports.
    pub fn connections(&self, path: Path, transport: Transport, family: Family) -> Connections {
        let first = self.sets.replace(self.sets.get() + 1).wrapping_mul(self.connections);
        let server = path.server.0.at(family, path.server.1);
        let connection = |number| {
            let port = FIRST_PORT | first.wrapping_add(number);
            Conversation::new(transport, path.client.at(family, port), server)
        };
        Connections { path, family, all: (0..self.connections).map(connection).collect(), are_open: false }
    }

    /// The cost of the client's packets, if all that is known of them is that they are sent to a backend.
    pub fn send<const N: usize>(
        &mut self,
        set: &mut Connections,
        segments: [Segment; N],
    ) -> Result<[Count; N]> {
        let mut counts: [Vec<u64>; N] = array::from_fn(|_| Vec::new());
        for connection in &mut set.all {
            for (segment, counts) in segments.into_iter().zip(&mut counts) {
                let run = self.rig.run(Hook::Xdp, &connection.say(Speaker::Client, segment))?;
                let sent_to = IpSlice::from_slice(&run.frame[ETHERNET..])?.destination_addr();
                let is_balanced = set.path.backends.iter().any(|it| it.ip(set.family) == sent_to);
                ensure!(
                    run.action == Action::Sent && is_balanced,
                    "{segment:?} went to {sent_to}: {:?}",
                    run.action
                );
                counts.push((run.duration.as_nanos() as u64).saturating_sub(self.empty[0]));
            }
        }
        Ok(counts.map(Count::of))
    }

    /// Each connection takes all the steps before the next one begins.
    pub fn play<const N: usize>(&mut self, set: &mut Connections, steps: &[Step; N]) -> Result<[Count; N]> {
        let (Path { hooks, action, backends, .. }, family) = (set.path, set.family);
        let mut counts: [Vec<u64>; N] = array::from_fn(|_| Vec::new());
        for connection in &mut set.all {
            for (number, &(speaker, segment)) in steps.iter().enumerate() {
                let hook = hooks[speaker as usize];
                let run = self.rig.run(hook, &connection.say(speaker, segment))?;
                let what = || format!("{segment:?} at {hook:?} of {connection:?}");
                ensure!(run.action == action, "{}: {:?}, drops {:?}", what(), run.action, self.rig.drops());
                let left_as = ends(&run.frame);
                if number == 0 && !set.are_open && !backends.is_empty() {
                    let is_balanced = backends.iter().any(|backend| backend.ip(family) == left_as.1.ip());
                    ensure!(is_balanced, "{} went to {}", what(), left_as.1);
                    connection.arrives_as(left_as);
                } else {
                    ensure!(left_as == connection.delivered(speaker), "{} left as {left_as:?}", what());
                }
                let empty = self.empty[usize::from(hook != Hook::Xdp)];
                counts[number].push((run.duration.as_nanos() as u64).saturating_sub(empty));
            }
        }
        set.are_open = true;
        Ok(counts.map(Count::of))
    }
}
