//! A real resolver, and the server behind it that a test's own answers come from.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use socket2::SockRef;

use crate::dns::Message;
use crate::{Daemon, Netns};

/// Runs dnsmasq on these addresses and this port, with none of the machine's settings. It has no cache, unless `flags` say so.
pub fn start_dnsmasq(
    netns: &Netns,
    (addresses, port): (&[IpAddr], u16),
    flags: &[String],
    log: &Path,
) -> Result<Daemon> {
    let mut command = netns.command("dnsmasq");
    command.args([
        "--keep-in-foreground",
        "--conf-file=/dev/null",
        "--no-resolv",
        "--no-hosts",
        "--pid-file=",
    ]);
    // A change of user would lift the promise that it ends with this process.
    command.args([
        "--user=root",
        "--group=",
        "--log-facility=-",
        "--bind-interfaces",
        "--edns-packet-max=4096",
    ]);
    command.arg(format!("--port={port}")).args(addresses.iter().map(|it| format!("--listen-address={it}")));
    command
        .args(flags)
        .args((!flags.iter().any(|it| it.starts_with("--cache-size"))).then_some("--cache-size=0"));
    let mut daemon = Daemon::start(command, log)?;
    let listens = |&address| netns.run(|| TcpStream::connect((address, port))).map(drop);
    daemon.wait_until(|| Ok(addresses.iter().try_for_each(listens)?)).context("dnsmasq did not start")?;
    Ok(daemon)
}

/// Answers over UDP and TCP until it is dropped.
pub struct Upstream(Arc<Sockets>);

/// It is told whether the question came over TCP.
type Answerer = dyn Fn(&Message, bool) -> Message + Send + Sync;

struct Sockets {
    datagrams: UdpSocket,
    listener: TcpListener,
    answer: Box<Answerer>,
}

impl Upstream {
    pub fn start(
        netns: &Netns,
        address: SocketAddr,
        answer: impl Fn(&Message, bool) -> Message + Send + Sync + 'static,
    ) -> Result<Self> {
        let (datagrams, listener) = netns.run(|| (UdpSocket::bind(address), TcpListener::bind(address)));
        let sockets =
            Arc::new(Sockets { datagrams: datagrams?, listener: listener?, answer: Box::new(answer) });
        let (udp, tcp) = (sockets.clone(), sockets.clone());
        thread::spawn(move || udp.answer_datagrams());
        thread::spawn(move || {
            while let Ok((stream, _)) = tcp.listener.accept() {
                let server = tcp.clone();
                thread::spawn(move || server.converse(stream));
            }
        });
        Ok(Self(sockets))
    }
}

impl Drop for Upstream {
    /// Shutting a socket down wakes the thread that waits on it.
    fn drop(&mut self) {
        let _ = SockRef::from(&self.0.listener).shutdown(Shutdown::Both);
        let _ = SockRef::from(&self.0.datagrams).shutdown(Shutdown::Both);
    }
}

impl Sockets {
    fn answer_datagrams(&self) {
        let mut bytes = [0; 512];
        // After a shutdown the kernel gives no peer, which `UdpSocket::recv_from` does not expect.
        while SockRef::from(&self.datagrams).peek_sender().is_ok_and(|peer| peer.as_socket().is_some()) {
            if let Ok((length, peer)) = self.datagrams.recv_from(&mut bytes)
                && let Some(question) = Message::read_question(&bytes[..length])
            {
                let _ = self.datagrams.send_to(&(self.answer)(&question, false).bytes(), peer);
            }
        }
    }

    fn converse(&self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let mut length = [0; 2];
            stream.read_exact(&mut length)?;
            let mut bytes = vec![0; u16::from_be_bytes(length).into()];
            stream.read_exact(&mut bytes)?;
            let question = Message::read_question(&bytes).ok_or(io::ErrorKind::InvalidData)?;
            stream.write_all(&(self.answer)(&question, true).for_tcp())?;
        }
    }
}
