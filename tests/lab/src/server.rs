//! Servers that say who they are and whom they saw.
//!
//! A datagram or a line gets the line `NAME PORT PEER`. So does an HTTP request, for people with curl.
//! After the line `echo`, a TCP connection sends back whatever it receives.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use socket2::SockRef;

/// Every host answers on these, over TCP and UDP.
pub const PORTS: [u16; 4] = [53, 80, 81, 8080];

/// Serves one address and port until it is dropped.
pub struct Server(Arc<Sockets>);

struct Sockets {
    name: String,
    port: u16,
    listener: TcpListener,
    datagrams: UdpSocket,
    streams: Mutex<HashMap<SocketAddr, Arc<TcpStream>>>,
}

impl Server {
    /// Binds in the calling thread's namespace.
    pub fn start(name: &str, address: SocketAddr) -> io::Result<Self> {
        let sockets = Arc::new(Sockets {
            name: name.into(),
            port: address.port(),
            listener: TcpListener::bind(address)?,
            datagrams: UdpSocket::bind(address)?,
            streams: Mutex::default(),
        });
        let (tcp, udp) = (sockets.clone(), sockets.clone());
        thread::spawn(move || tcp.accept());
        thread::spawn(move || udp.answer_datagrams());
        Ok(Self(sockets))
    }

    /// Sends an answer that nobody asked for, if a TCP connection from `peer` is open here.
    pub fn speak_to(&self, peer: SocketAddr) -> Option<io::Result<()>> {
        let stream = self.0.streams().get(&peer)?.clone();
        Some((&*stream).write_all(self.0.answer(peer).as_bytes()))
    }

    /// The same in a datagram.
    pub(crate) fn send_to(&self, peer: SocketAddr) -> io::Result<()> {
        self.0.datagrams.send_to(self.0.answer(peer).as_bytes(), peer).map(drop)
    }

    /// Whether this server has that port, and the peer's family.
    pub(crate) fn serves(&self, port: u16, peer: SocketAddr) -> bool {
        self.0.datagrams.local_addr().is_ok_and(|own| own.port() == port && own.is_ipv4() == peer.is_ipv4())
    }
}

impl Drop for Server {
    /// Shutting a socket down wakes the thread that waits on it.
    fn drop(&mut self) {
        let _ = SockRef::from(&self.0.listener).shutdown(Shutdown::Both);
        let _ = SockRef::from(&self.0.datagrams).shutdown(Shutdown::Both);
        for stream in self.0.streams().values() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

impl Sockets {
    fn answer(&self, peer: SocketAddr) -> String {
        format!("{} {} {peer}\n", self.name, self.port)
    }

    fn streams(&self) -> MutexGuard<'_, HashMap<SocketAddr, Arc<TcpStream>>> {
        self.streams.lock().expect("nothing panics under the lock")
    }

    fn answer_datagrams(&self) {
        // After a shutdown the kernel gives no peer, which `UdpSocket::recv_from` does not expect.
        while SockRef::from(&self.datagrams).peek_sender().is_ok_and(|peer| peer.as_socket().is_some()) {
            if let Ok((_, peer)) = self.datagrams.recv_from(&mut [0; 64]) {
                let _ = self.datagrams.send_to(self.answer(peer).as_bytes(), peer);
            }
        }
    }

    fn accept(self: Arc<Self>) {
        while let Ok((stream, peer)) = self.listener.accept() {
            let (server, stream) = (self.clone(), Arc::new(stream));
            self.streams().insert(peer, stream.clone());
            thread::spawn(move || {
                let _ = server.converse(&stream, peer);
                server.streams().retain(|_, other| !Arc::ptr_eq(other, &stream));
            });
        }
    }

    fn converse(&self, mut stream: &TcpStream, peer: SocketAddr) -> io::Result<()> {
        let mut reader = BufReader::new(stream);
        while let Some(line) = (&mut reader).lines().next().transpose()? {
            if line == "echo" {
                return io::copy(&mut reader, &mut stream).map(drop);
            }
            if line.starts_with("GET ") {
                reader.lines().map_while(Result::ok).find(String::is_empty);
                return write!(stream, "HTTP/1.0 200 OK\r\n\r\n{}", self.answer(peer));
            }
            stream.write_all(self.answer(peer).as_bytes())?;
        }
        Ok(())
    }
}
