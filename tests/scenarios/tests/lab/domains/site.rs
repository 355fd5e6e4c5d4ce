//! Outside servers whose addresses rotate, dnsmasq behind the DNS Service and on the node, and clients to ask them.

use std::fs;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Shutdown, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
use tidegate_lab::address::{Node, OUTSIDE, Range, in_family, twins};
use tidegate_lab::dns::{Message, Record};
use tidegate_lab::{Daemon, Family, Upstream, eventually, output_of, start_dnsmasq};
use tidegate_scenarios::Lab;

const SERVERS: Range = Range(Ipv4Addr::new(198, 18, 0, 0), 16);
pub const PORT: u16 = 8443;
pub const NODE_CACHE: Ipv4Addr = Ipv4Addr::new(169, 254, 20, 10);

pub struct Site {
    _upstream: Upstream,
    _resolvers: [Daemon; 2],
    listener: Arc<TcpListener>,
    folder: PathBuf,
}

/// Every answer has new addresses, and lives for a second. A name's first label says what else is special about it.
fn answer(question: &Message, over_tcp: bool, next: &AtomicU32) -> Message {
    let (kind, _) = question.name.split_once('.').unwrap_or_default();
    let count = if matches!(kind, "long" | "wide") { 120 } else { 2 };
    if kind == "long" && !over_tcp {
        return Message { is_truncated: true, ..question.answer([]) };
    }
    let first = next.fetch_add(count, Ordering::Relaxed);
    let address = |number: u32| {
        in_family(question.family, (SERVERS.0.to_bits() + 256 + (first + number) % 60_000).into())
    };
    let mut owner = question.name.clone();
    let alias = (kind == "alias")
        .then(|| Record::alias(&std::mem::replace(&mut owner, "edge.cdn.test".into()), 1, "edge.cdn.test"));
    question
        .answer(alias.into_iter().chain((0..count).map(|number| Record::address(&owner, 1, address(number)))))
}

impl Site {
    /// The lab has a pod `kube-system/dns`, whose port 5353 the DNS Service leads to.
    pub fn start(lab: &Lab) -> Result<Self> {
        let (outside, folder) = (&lab.cluster.outside.netns, lab.cluster.folder());
        outside.ip_batch(
            &Family::ALL.map(|family| format!("route add local {} dev lo", SERVERS.cidr(family))),
        )?;
        let listener = Arc::new(outside.run(|| TcpListener::bind(("::", PORT)))?);
        let accepting = listener.clone();
        std::thread::spawn(move || accepting.incoming().map_while(Result::ok).for_each(serve));

        let next = AtomicU32::new(0);
        let upstream = Upstream::start(outside, (OUTSIDE, 5300).into(), move |it, over_tcp| {
            answer(it, over_tcp, &next)
        })?;
        let (pod, node) = (lab.host("kube-system/dns")?, lab.cluster.node(Node::A));
        node.netns.ip_batch(&twins(NODE_CACHE).map(|it| format!("address add {it} dev lo")))?;
        let flags = [format!("--server={OUTSIDE}#5300")];
        let resolvers = [
            start_dnsmasq(&pod.netns, (&twins(pod.address), 5353), &flags, &folder.join("dns.log"))?,
            start_dnsmasq(&node.netns, (&twins(NODE_CACHE), 53), &flags, &folder.join("cache.log"))?,
        ];
        for library in ["gnu", "musl"] {
            compile_dial(library, &folder.join(library))?;
        }
        fs::write(folder.join("nsswitch.conf"), "hosts: dns\n")?;
        Ok(Self { _upstream: upstream, _resolvers: resolvers, listener, folder: folder.into() })
    }

    /// A program in a pod, whose only resolver is `server`. `gnu` and `musl` are the lab's `dial`.
    pub fn command(&self, lab: &Lab, pod: &str, server: IpAddr, program: &str) -> Result<Command> {
        let settings = self.folder.join(format!("resolv-{server}.conf"));
        // Another client may be reading it.
        if !settings.exists() {
            fs::write(&settings, format!("nameserver {server}\noptions edns0 timeout:10\n"))?;
        }
        let script = r#"mount --bind "$1" /etc/resolv.conf && mount --bind "$2" /etc/nsswitch.conf && shift 2 && exec "$@""#;
        let mut command = lab.host(pod)?.netns.command("unshare");
        command
            .args(["--mount", "sh", "-c", script, "sh"])
            .arg(settings)
            .arg(self.folder.join("nsswitch.conf"));
        command.arg(Some(self.folder.join(program)).filter(|it| it.exists()).unwrap_or(program.into()));
        Ok(command)
    }

    /// Waits until a pod gets an answer, and returns its first address.
    pub fn look_up(&self, lab: &Lab, pod: &str, server: IpAddr, name: &str) -> Result<IpAddr> {
        let found =
            eventually(|| output_of(self.command(lab, pod, server, "getent")?.args(["hosts", name])))?;
        Ok(found.split_whitespace().next().context("getent printed nothing")?.parse()?)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = socket2::SockRef::from(&*self.listener).shutdown(Shutdown::Both);
    }
}

/// It speaks first, in words that curl takes, and stays until the client leaves.
fn serve(mut stream: std::net::TcpStream) {
    std::thread::spawn(move || {
        stream.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 3\r\n\r\nok\n")?;
        std::io::copy(&mut &stream, &mut &stream)
    });
}

fn compile_dial(library: &str, to: &Path) -> Result<()> {
    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    rustc
        .args([
            "--edition=2024",
            "--target",
            &format!("{}-unknown-linux-{library}", std::env::consts::ARCH),
            "-o",
        ])
        .arg(to);
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../lab/src/bin/dial.rs");
    output_of(rustc.arg(source)).map(drop).context("cannot compile a client: run `cargo xtask setup`")
}
