//! Carries TCP connections from one address and namespace to another, and fails on request.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use socket2::SockRef;

use crate::Netns;

/// Takes connections until it is dropped, which also ends those that it carries.
pub struct Relay {
    listener: TcpListener,
    is_silent: Arc<AtomicBool>,
    clients: Arc<Mutex<Vec<Weak<TcpStream>>>>,
    _entrance: Arc<Netns>,
}

impl Relay {
    pub(crate) fn start(
        entrance: Arc<Netns>,
        from: SocketAddr,
        exit: Arc<Netns>,
        to: SocketAddr,
    ) -> io::Result<Self> {
        let listener = entrance.run(|| TcpListener::bind(from))?;
        let relay =
            Self { listener, is_silent: Arc::default(), clients: Arc::default(), _entrance: entrance };
        let (incoming, is_silent, clients) =
            (relay.listener.try_clone()?, relay.is_silent.clone(), relay.clients.clone());
        thread::spawn(move || {
            while let Ok((client, _)) = incoming.accept() {
                let client = Arc::new(client);
                clients.lock().expect("no holder panics").push(Arc::downgrade(&client));
                if let Ok(server) = exit.run(|| TcpStream::connect(to)) {
                    let server = Arc::new(server);
                    pour(client.clone(), server.clone(), is_silent.clone());
                    pour(server, client, is_silent.clone());
                }
            }
        });
        Ok(relay)
    }

    /// From here on it swallows everything, the end of a connection included.
    pub fn silence(&self) {
        self.is_silent.store(true, Ordering::Relaxed);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
        for client in self.clients.lock().expect("no holder panics").iter().filter_map(Weak::upgrade) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }
}

fn pour(from: Arc<TcpStream>, to: Arc<TcpStream>, is_silent: Arc<AtomicBool>) {
    thread::spawn(move || {
        let _ = to.set_nodelay(true);
        let mut buffer = [0; 1 << 14];
        while let Ok(length @ 1..) = (&*from).read(&mut buffer) {
            if !is_silent.load(Ordering::Relaxed) && (&*to).write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        if !is_silent.load(Ordering::Relaxed) {
            let _ = to.shutdown(Shutdown::Both);
        }
    });
}
