//! Clients that tell an answer from a refusal from silence.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use socket2::{Domain, Socket, Type};

/// How long to wait for a reply that should come. Only a failing test waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for a reply that should not come.
pub const SILENCE: Duration = Duration::from_millis(300);
const BIND_ATTEMPTS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    Tcp,
    Udp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered(Answer),
    /// A TCP reset, or ICMP port unreachable.
    Refused,
    Silence,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub server: String,
    pub port: u16,
    /// The client, as the server saw it.
    pub peer: SocketAddr,
}

impl Outcome {
    pub fn answer(self) -> Result<Answer> {
        match self {
            Self::Answered(answer) => Ok(answer),
            other => bail!("expected an answer, got {other:?}"),
        }
    }

    fn of_error(error: io::Error) -> Result<Self> {
        match error.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => Ok(Self::Refused),
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Ok(Self::Silence),
            _ => Err(error.into()),
        }
    }
}

/// A socket that connects at its first question, and stays open until it is dropped.
pub struct Connection {
    socket: Socket,
    server: SocketAddr,
}

impl Connection {
    /// Binds in the calling thread's namespace. Several connections may share a port that is given.
    pub fn new(transport: Transport, source: IpAddr, port: Option<u16>, server: SocketAddr) -> Result<Self> {
        let kind = if transport == Transport::Tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(server), kind, None)?;
        // The ports come round again in a long test, and one that is still open must then be passed over.
        socket.set_reuse_address(port.is_some())?;
        let bind = || socket.bind(&SocketAddr::new(source, port.unwrap_or_else(unused_port)).into());
        // On a node, the port may be that of one of the agent's own connections.
        let is_taken = |outcome: &io::Result<()>| {
            outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
        };
        let bound = (0..BIND_ATTEMPTS).map(|_| bind()).find(|outcome| !is_taken(outcome));
        bound.unwrap_or_else(bind).with_context(|| format!("cannot bind a port of {source}"))?;
        socket.set_reuse_address(true)?;
        Ok(Self { socket, server })
    }

    /// Sends one request. Over UDP it is never repeated, so a lost packet shows.
    pub fn ask(&self, wait: Duration) -> Result<Outcome> {
        match self.connect(wait).and_then(|()| (&self.socket).write_all(b"who\n")) {
            Ok(()) => self.listen(wait),
            Err(error) => Outcome::of_error(error),
        }
    }

    /// Waits for one answer.
    pub fn listen(&self, wait: Duration) -> Result<Outcome> {
        self.socket.set_read_timeout(Some(wait))?;
        let mut buffer = [0; 256];
        let line = match (&self.socket).read(&mut buffer) {
            Ok(length) => str::from_utf8(&buffer[..length])?,
            Err(error) if error.kind() == ErrorKind::Interrupted => return self.listen(wait),
            Err(error) => return Outcome::of_error(error),
        };
        let [server, port, peer] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("{line:?} is not an answer");
        };
        Ok(Outcome::Answered(Answer { server: server.into(), port: port.parse()?, peer: peer.parse()? }))
    }

    /// Sends `data` over TCP and returns what the server sent back.
    pub fn echo(self, data: &[u8]) -> Result<Vec<u8>> {
        self.connect(TIMEOUT)?;
        self.socket.set_read_timeout(Some(TIMEOUT))?;
        self.socket.set_write_timeout(Some(TIMEOUT))?;
        thread::scope(|scope| {
            let sender = scope.spawn(|| {
                io::copy(&mut b"echo\n".chain(data), &mut &self.socket)?;
                self.socket.shutdown(Shutdown::Write)
            });
            let mut echoed = Vec::new();
            let received = (&self.socket).read_to_end(&mut echoed);
            received.with_context(|| format!("stalled after {} of {} bytes", echoed.len(), data.len()))?;
            sender.join().expect("the sender does not panic")?;
            Ok(echoed)
        })
    }

    fn connect(&self, wait: Duration) -> io::Result<()> {
        if self.socket.peer_addr().is_ok() {
            return Ok(());
        }
        self.socket.connect_timeout(&self.server.into(), wait)
    }
}

/// The kernel's random choice would now and then meet the flow entry of an earlier test.
fn unused_port() -> u16 {
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    33_000 + (TAKEN.fetch_add(1, Ordering::Relaxed) % 32_000) as u16
}
