//! The part of a kubelet that serves `exec`, over TLS and WebSocket.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::crypto::ring;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use socket2::SockRef;
use tungstenite::handshake::server::{Request, Response};
use tungstenite::{Message, WebSocket};

use crate::Netns;

const PORT: u16 = 10250;
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
/// One thread serves both directions, so it waits only this long for input.
const POLL_PERIOD: Duration = Duration::from_millis(10);

type Socket = WebSocket<StreamOwned<ServerConnection, TcpStream>>;

/// What the API server asks for.
#[derive(Default)]
pub struct Exec {
    pub pod: String,
    pub command: Vec<String>,
}

pub enum Reaction {
    Run(Command),
    /// Succeeds with this output, after a delay.
    Print(Duration, String),
}

/// Takes connections until it is dropped.
pub struct ExecServer {
    listener: TcpListener,
    running: Arc<AtomicUsize>,
}

impl ExecServer {
    /// `certificates` is the API server's folder. That server does not check a kubelet's, so its own will do.
    pub fn start(
        certificates: &Path,
        netns: &Netns,
        address: Ipv4Addr,
        react: impl Fn(Exec) -> Reaction + Send + Sync + 'static,
    ) -> Result<Self> {
        let certificate = CertificateDer::from_pem_file(certificates.join("server.crt"))?;
        let key = PrivateKeyDer::from_pem_file(certificates.join("server.key"))?;
        #[expect(deprecated, reason = "kube uses ring too, and a lab needs no post-quantum key exchange")]
        let tls = ServerConfig::builder_with_provider(ring::default_provider().into());
        let tls = Arc::new(
            tls.with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(vec![certificate], key)?,
        );
        let server =
            Self { listener: netns.run(|| TcpListener::bind((address, PORT)))?, running: Arc::default() };
        let (incoming, running, react) =
            (server.listener.try_clone()?, server.running.clone(), Arc::new(react));
        thread::spawn(move || {
            while let Ok((stream, _)) = incoming.accept() {
                let (tls, running, react) = (tls.clone(), running.clone(), react.clone());
                thread::spawn(move || {
                    running.fetch_add(1, Ordering::SeqCst);
                    // The client sees any failure, as a connection that closes with no status.
                    let _ = serve(stream, tls, &*react);
                    running.fetch_sub(1, Ordering::SeqCst);
                });
            }
        });
        Ok(server)
    }

    /// How many programs have not ended.
    pub fn running(&self) -> usize {
        self.running.load(Ordering::SeqCst)
    }
}

impl Drop for ExecServer {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

fn serve(stream: TcpStream, tls: Arc<ServerConfig>, react: &impl Fn(Exec) -> Reaction) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut exec = Exec::default();
    let accept = |request: &Request, mut response: Response| {
        // The path is /exec/NAMESPACE/POD/CONTAINER.
        exec.pod = request.uri().path().split('/').nth(3).unwrap_or_default().into();
        let query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        exec.command = query.filter(|(key, _)| key == "command").map(|(_, word)| word.into()).collect();
        let protocol = "v4.channel.k8s.io".parse().expect("it is a header's value");
        response.headers_mut().insert("Sec-WebSocket-Protocol", protocol);
        Ok(response)
    };
    let stream = StreamOwned::new(ServerConnection::new(tls)?, stream);
    let mut socket = tungstenite::accept_hdr(stream, accept).ok().context("the handshake failed")?;
    let status = match react(exec) {
        Reaction::Run(command) => run(command, &mut socket)?,
        Reaction::Print(delay, text) => {
            thread::sleep(delay);
            text.as_bytes().chunks(32 << 10).try_for_each(|part| send(&mut socket, STDOUT, part))?;
            json!({"status": "Success"})
        }
    };
    send(&mut socket, STATUS, status.to_string().as_bytes())?;
    socket.close(None)?;
    // Closing with input unread would reset the connection, and lose the status.
    socket.get_ref().sock.set_read_timeout(Some(crate::TIMEOUT))?;
    while socket.read().is_ok() {}
    Ok(())
}

/// As containerd does, it closes the input of a program whose client has left, and does not stop it.
fn run(mut command: Command, socket: &mut Socket) -> Result<Value> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let carried = carry(&mut child, socket);
    let status = child.wait()?;
    carried?;
    Ok(json!({"status": if status.success() { "Success" } else { "Failure" }, "message": status.to_string()}))
}

fn carry(child: &mut Child, socket: &mut Socket) -> Result<()> {
    let (sender, output) = mpsc::channel();
    drain(child.stdout.take().context("it has no output")?, STDOUT, sender.clone());
    drain(child.stderr.take().context("it has no error output")?, STDERR, sender);
    let mut stdin = child.stdin.take().context("it has no input")?;
    socket.get_ref().sock.set_read_timeout(Some(POLL_PERIOD))?;
    loop {
        match output.try_recv() {
            Ok((channel, bytes)) => send(socket, channel, &bytes)?,
            Err(TryRecvError::Disconnected) => return Ok(()),
            Err(TryRecvError::Empty) => match socket.read() {
                // The program may end without reading it.
                Ok(Message::Binary(frame)) if frame.first() == Some(&STDIN) => {
                    drop(stdin.write_all(&frame[1..]))
                }
                Err(tungstenite::Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => {}
                other => drop(other?),
            },
        }
    }
}

fn drain(mut stream: impl Read + Send + 'static, channel: u8, output: Sender<(u8, Vec<u8>)>) {
    thread::spawn(move || {
        let mut buffer = vec![0; 32 << 10];
        while let Ok(length @ 1..) = stream.read(&mut buffer) {
            // It reads on after the client has left.
            let _ = output.send((channel, buffer[..length].to_vec()));
        }
    });
}

fn send(socket: &mut Socket, channel: u8, bytes: &[u8]) -> Result<()> {
    Ok(socket.send(Message::binary([&[channel], bytes].concat()))?)
}
