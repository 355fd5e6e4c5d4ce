//! A stand-in for the API server. A real one takes a few hundred writes a second, which is no load for the
//! agent; this one sends changes as fast as the agent reads them.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidegate_lab::Netns;

const KINDS: [(&str, &str); 4] = [
    ("Service", "services"),
    ("EndpointSlice", "endpointslices"),
    ("Pod", "pods"),
    ("NetworkPolicy", "networkpolicies"),
];
/// The kernel's default lets a stream run megabytes ahead of its reader, which would be timed as the agent's.
const SOCKET_BUFFERS: &str = "4096 65536 65536";

enum Order {
    Send(String),
    /// Whenever there is nothing else to send, the next of these, round and round.
    Repeat(Vec<String>),
}

/// Every list is empty. Objects arrive by watches, and each kind can be watched once.
pub struct Server {
    pub address: SocketAddr,
    watches: BTreeMap<&'static str, Sender<Order>>,
}

type Unclaimed = Mutex<BTreeMap<&'static str, Receiver<Order>>>;

impl Server {
    pub fn start(netns: &Netns) -> Result<Self> {
        netns.sysctl("net.ipv4.tcp_rmem", SOCKET_BUFFERS)?;
        netns.sysctl("net.ipv4.tcp_wmem", SOCKET_BUFFERS)?;
        // With the usual one, such a buffer holds a single segment.
        netns.ip("link set lo mtu 9000")?;
        let listener = netns.run(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let (mut watches, mut unclaimed) = (BTreeMap::new(), BTreeMap::new());
        for (kind, resource) in KINDS {
            let (sender, receiver) = mpsc::channel();
            watches.insert(kind, sender);
            unclaimed.insert(resource, receiver);
        }
        let (address, unclaimed) = (listener.local_addr()?, Arc::new(Mutex::new(unclaimed)));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let unclaimed = unclaimed.clone();
                thread::spawn(move || serve(&client, &unclaimed));
            }
        });
        Ok(Self { address, watches })
    }

    pub fn send(&self, object: &Value) -> Result<()> {
        self.order(object["kind"].as_str().unwrap_or_default(), Order::Send(line(object)))
    }

    /// No objects end it.
    pub fn repeat(&self, kind: &str, objects: &[Value]) -> Result<()> {
        self.order(kind, Order::Repeat(objects.iter().map(line).collect()))
    }

    fn order(&self, kind: &str, order: Order) -> Result<()> {
        let sent = self.watches.get(kind).and_then(|watch| watch.send(order).ok());
        sent.with_context(|| format!("the agent does not watch {kind}"))
    }
}

fn line(object: &Value) -> String {
    format!("{}\n", json!({"type": "MODIFIED", "object": object}))
}

fn serve(mut client: &TcpStream, unclaimed: &Unclaimed) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut lines = BufReader::new(client).lines().map_while(Result::ok);
    let head: String = lines.by_ref().take_while(|line| !line.is_empty()).collect();
    client.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")?;
    if !head.contains("watch=true") {
        return client.write_all(br#"{"metadata": {"resourceVersion": "1"}, "items": []}"#);
    }
    let resource = head.split('?').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    let Some(orders) = unclaimed.lock().expect("no holder panics").remove(resource) else {
        // Silent until the agent goes.
        lines.for_each(drop);
        return Ok(());
    };
    let (mut repeated, mut next) = (Vec::<String>::new(), 0);
    loop {
        let order = match repeated.is_empty() {
            true => orders.recv().map_err(TryRecvError::from),
            false => orders.try_recv(),
        };
        match order {
            Ok(Order::Send(line)) => client.write_all(line.as_bytes())?,
            Ok(Order::Repeat(lines)) => repeated = lines,
            Err(TryRecvError::Empty) => {
                next = (next + 1) % repeated.len();
                client.write_all(repeated[next].as_bytes())?;
            }
            Err(TryRecvError::Disconnected) => return Ok(()),
        }
    }
}
