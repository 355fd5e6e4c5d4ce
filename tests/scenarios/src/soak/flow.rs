//! Both ends of one flow, as they go through its script.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use mio::net::UdpSocket;
use socket2::Socket;
use tidegate_lab::Transport;

use super::clock::Moment;
use super::load::{End, Kind, Step};

/// A step has waited for a retransmission's second if it took this long by both clocks.
const DELAY: Moment = Moment { real: Duration::from_millis(750), running: Duration::from_millis(100) };
/// In running time. TCP gets several retransmissions.
const TCP_TIMEOUT: Duration = Duration::from_secs(5);
const UDP_TIMEOUT: Duration = Duration::from_secs(1);

/// Every message of a flow is its name, so that the backend knows it behind any translation.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Name {
    /// Where the generator keeps it. A later flow gets the same place.
    pub place: usize,
    pub serial: usize,
}

pub enum BackendEnd {
    Stream(Socket),
    Datagrams { socket: Rc<UdpSocket>, peer: SocketAddr },
}

pub enum Progress {
    AwaitsPacket,
    /// Until this real time.
    Sleeps(Duration),
    Done,
}

pub struct Flow {
    pub name: Name,
    /// The number of its load.
    pub row: usize,
    pub client: Socket,
    pub target: SocketAddr,
    /// The first step that was.
    pub delayed: Option<usize>,
    pub step: usize,
    kind: Kind,
    pause: Duration,
    backend: Option<BackendEnd>,
    /// These three are of the current step.
    since: Moment,
    sent: u8,
    arrived: u8,
}

impl Flow {
    pub fn new(
        (name, row): (Name, usize),
        (kind, pause): (Kind, Duration),
        (client, target): (Socket, SocketAddr),
        since: Moment,
    ) -> Self {
        Self {
            name,
            row,
            client,
            target,
            delayed: None,
            step: 0,
            kind,
            pause,
            backend: None,
            since,
            sent: 0,
            arrived: 0,
        }
    }

    /// A message that the backend's shared sockets have received for it.
    pub fn arrive(&mut self, at: BackendEnd) -> io::Result<()> {
        match (&self.backend, &at) {
            (None, _) => self.backend = Some(at),
            (Some(BackendEnd::Datagrams { peer: first, .. }), BackendEnd::Datagrams { peer, .. })
                if first == peer => {}
            // The flow was forgotten. With several backends it could have gone to another.
            _ => return Err(io::Error::other("it came from another source port")),
        }
        self.arrived += 1;
        Ok(())
    }

    /// Goes on as far as it can without waiting. An error means that the flow is lost.
    pub fn advance(&mut self, now: Moment) -> io::Result<Progress> {
        while let Some(&step) = self.kind.script().get(self.step) {
            if let Some(end) = self.end_of_wait() {
                if now.real < end {
                    return Ok(Progress::Sleeps(end));
                }
            } else {
                match self.transfer(step) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Progress::AwaitsPacket),
                    outcome => outcome?,
                }
                if now.real - self.since.real >= DELAY.real
                    && now.running - self.since.running >= DELAY.running
                {
                    self.delayed.get_or_insert(self.step);
                }
            }
            (self.step, self.since, self.sent, self.arrived) = (self.step + 1, now, 0, 0);
        }
        Ok(Progress::Done)
    }

    pub fn is_overdue(&self, now: Moment) -> bool {
        let timeout = if self.kind.transport() == Transport::Tcp { TCP_TIMEOUT } else { UDP_TIMEOUT };
        self.end_of_wait().is_none() && now.running - self.since.running > timeout
    }

    /// The real time at which the current step ends, if it only waits.
    pub fn end_of_wait(&self) -> Option<Duration> {
        match self.kind.script().get(self.step)? {
            Step::Wait(time) => Some(self.since.real + *time),
            Step::Idle => Some(self.since.real + self.pause),
            Step::Send(..) | Step::Fin(_) => None,
        }
    }

    pub fn describe(&self, step: usize) -> String {
        let what = match self.kind.script()[step] {
            Step::Send(end, _) => format!("the {end}'s message"),
            Step::Fin(end) => format!("the {end}'s FIN"),
            Step::Wait(_) | Step::Idle => "a pause".into(),
        };
        format!("step {}, {what}", step + 1)
    }

    fn transfer(&mut self, step: Step) -> io::Result<()> {
        let name = self.name;
        let (from, count, message) = match step {
            Step::Send(from, count) => (from, count, bytemuck::bytes_of(&name)),
            Step::Fin(from) => (from, 1, &[][..]),
            Step::Wait(_) | Step::Idle => return Ok(()),
        };
        while self.sent < count {
            self.send(from, message)?;
            self.sent += 1;
        }
        while self.arrived < count {
            let mut receiver = match (from, &self.backend) {
                (End::Backend, _) => &self.client,
                (End::Client, Some(BackendEnd::Stream(stream))) => stream,
                (End::Client, _) => return Err(ErrorKind::WouldBlock.into()),
            };
            let mut buffer = [0; size_of::<Name>()];
            let length = receiver.read(&mut buffer)?;
            if buffer[..length] != *message {
                return Err(io::Error::other("something else arrived"));
            }
            self.arrived += 1;
        }
        Ok(())
    }

    /// An empty message is a FIN.
    fn send(&self, from: End, message: &[u8]) -> io::Result<()> {
        let mut sender = match (from, &self.backend) {
            (End::Client, _) => &self.client,
            (End::Backend, Some(BackendEnd::Stream(stream))) => stream,
            (End::Backend, Some(BackendEnd::Datagrams { socket, peer })) => {
                return socket.send_to(message, *peer).map(drop);
            }
            (End::Backend, None) => unreachable!("every script begins with the client's message"),
        };
        if message.is_empty() { sender.shutdown(Shutdown::Write) } else { sender.write_all(message) }
    }
}
