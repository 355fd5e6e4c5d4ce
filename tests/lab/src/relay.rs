//! Carries TCP connections from one namespace to the same address in another.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use socket2::SockRef;

use crate::Netns;

/// Takes connections until it is dropped.
pub(crate) struct Relay {
    listener: TcpListener,
    _entrance: Arc<Netns>,
}

impl Relay {
    pub fn start(entrance: Arc<Netns>, exit: Arc<Netns>, address: SocketAddr) -> io::Result<Self> {
        let listener = entrance.run(|| TcpListener::bind(address))?;
        let incoming = listener.try_clone()?;
        thread::spawn(move || {
            while let Ok((client, _)) = incoming.accept() {
                if let Ok(server) = exit.run(|| TcpStream::connect(address)) {
                    let (client, server) = (Arc::new(client), Arc::new(server));
                    pour(client.clone(), server.clone());
                    pour(server, client);
                }
            }
        });
        Ok(Self { listener, _entrance: entrance })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

fn pour(from: Arc<TcpStream>, to: Arc<TcpStream>) {
    thread::spawn(move || {
        let _ = to.set_nodelay(true);
        let _ = io::copy(&mut &*from, &mut &*to);
        let _ = to.shutdown(Shutdown::Both);
    });
}
