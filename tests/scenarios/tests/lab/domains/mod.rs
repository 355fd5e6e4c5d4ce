//! Egress by domain name, with dnsmasq as the resolver, and glibc, musl and curl as clients.

mod seeing;
mod site;

use std::io::{BufRead, BufReader, Write};
use std::net::IpAddr;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use anyhow::{Result, ensure};
use tidegate_lab::address::{Node, twins};
use tidegate_lab::{Family, Options, Xdp, eventually, output_of};
use tidegate_scenarios::Lab;

use self::site::{NODE_CACHE, PORT, Site};

const WORLD: &str = "
pods:
  client: {node: a}
  kube-system/dns: {node: b}
services:
  kube-system/kube-dns: {ports: ['53:5353'], backends: [kube-system/dns]}
";

const LOOKUPS: usize = 10_000;
const MOST_AHEAD: usize = 5;

fn allow_list(names: &str) -> String {
    format!(
        "{{apiVersion: policy.networking.k8s.io/v1alpha2, kind: ClusterNetworkPolicy, metadata: {{name: outward}}, spec: {{
          tier: Admin, priority: 1, subject: {{pods: {{podSelector: {{matchLabels: {{name: client}}}}}}}}, egress: [
            {{action: Accept, to: [namespaces: {{}}, networks: [169.254.0.0/16, 'fd00:a9::/32']]}},
            {{action: Accept, to: [domainNames: [{names}]], protocols: [tcp: {{destinationPort: {{number: {PORT}}}}}]}},
            {{action: Deny, to: [networks: [0.0.0.0/0, '::/0']]}}]}}}}"
    )
}

/// One test, since agents are slow to start.
#[test]
fn no_connection_after_a_lookup_fails_and_every_command_shows_the_name() -> Result<()> {
    // Without offloads, a long answer comes in several segments.
    let mut lab = Lab::with_manifests(Options { xdp: Xdp::Off, pod_offloads: false })?;
    lab.save("outward.yaml", &allow_list("'*.example.com'"))?;
    lab.play(WORLD)?;
    let site = Site::start(&lab)?;
    let service = Family::ALL.map(|family| lab.target("kube-system/kube-dns", 53, family).map(|it| it.ip()));
    let service = service.into_iter().collect::<Result<Vec<_>>>()?;

    // By default the DNS Service counts, and no other server.
    let curl = |lab: &Lab, server, name: &str, family: &str| {
        let mut curl = site.command(lab, "client", server, "curl")?;
        output_of(
            curl.args([
                "--disable",
                "--silent",
                "--show-error",
                "--noproxy",
                "*",
                "--connect-timeout",
                "2",
                family,
            ])
            .arg(format!("http://{name}:{PORT}/")),
        )
    };
    for (&server, family) in service.iter().zip(["--ipv6", "--ipv4"]) {
        assert_eq!(eventually(|| curl(&lab, server, "alias.example.com", family))?, "ok\n");
    }
    assert_eq!(drops(&lab)?, 0);
    assert!(curl(&lab, NODE_CACHE.into(), "www.example.com", "--ipv4").is_err() && drops(&lab)? > 0);

    let servers = [service, twins(NODE_CACHE).into()].concat();
    let agent = &mut lab.agents[Node::A as usize];
    agent.flags.extend(servers.iter().map(|it| format!("--dns-server={it}")));
    agent.start()?;
    agent.wait_ready()?;
    look_up_and_connect_through_kills(&mut lab, &site, &servers)?;
    seeing::check(&mut lab, &site, servers[0])
}

fn drops(lab: &Lab) -> Result<u64> {
    lab.agent(Node::A).metrics()?.sum("tidegate_drops_total")
}

/// A drop is a lost first SYN, though the client's second might get through.
fn look_up_and_connect_through_kills(lab: &mut Lab, site: &Site, servers: &[IpAddr]) -> Result<()> {
    let (before, done, may_stop) = (drops(lab)?, AtomicUsize::new(0), AtomicBool::new(false));
    let mut clients = Vec::new();
    for (&server, library) in servers.iter().flat_map(|it| [(it, "gnu"), (it, "musl")]) {
        clients.push((library, site.command(lab, "client", server, library)?));
    }
    let agent = &mut lab.agents[Node::A as usize];
    let turns = Vec::from_iter(clients.iter().map(|_| AtomicUsize::new(0)));
    let run = |number: usize, (library, mut command): (&str, std::process::Command)| {
        let mut client = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut input, mut output) =
            (client.stdin.take().unwrap(), BufReader::new(client.stdout.take().unwrap()));
        for turn in 0.. {
            // The pod's quota turns over in under a second, so no client may run far ahead of one that has stalled.
            turns[number].store(turn, Ordering::Relaxed);
            while turns.iter().any(|other| other.load(Ordering::Relaxed).saturating_add(MOST_AHEAD) < turn) {
                thread::sleep(std::time::Duration::from_millis(1));
            }
            // musl reads no more than 48 addresses, and no datagram above 512 bytes.
            let kind = match ((turn + 6 * number) % 50, library) {
                (0, _) => "long",
                (1, "gnu") => "wide",
                (2..10, _) => "alias",
                _ => "www",
            };
            let line = format!("{kind}.n{}.Example.com:{PORT}\n", turn % 300);
            input.write_all(line.as_bytes())?;
            let (mut count, expected) =
                (String::new(), if (kind, library) == ("long", "musl") { "2\n" } else { "4\n" });
            output.read_line(&mut count)?;
            ensure!(count == expected, "{library} made {count:?} connections to {line}");
            // The load lasts until the last agent has started, and leaves it some of the machine.
            if done.fetch_add(1, Ordering::Relaxed) >= LOOKUPS {
                thread::sleep(std::time::Duration::from_millis(20));
                if may_stop.load(Ordering::Relaxed) {
                    break;
                }
            }
        }
        drop(input);
        ensure!(client.wait()?.success(), "{library} failed");
        Ok(())
    };
    let run = &|number: usize, client| {
        let outcome = run(number, client);
        turns[number].store(usize::MAX, Ordering::Relaxed);
        outcome
    };
    let outcome = thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..).zip(clients).map(|(number, it)| scope.spawn(move || run(number, it))));
        let reach = |count| {
            while done.load(Ordering::Relaxed) < count && !threads.iter().any(|it| it.is_finished()) {
                thread::sleep(std::time::Duration::from_millis(10));
            }
        };
        let killed = [1000, 5000].into_iter().try_for_each(|count| {
            reach(count);
            agent.kill();
            reach(done.load(Ordering::Relaxed) + 1000);
            agent.start()?;
            agent.wait_ready()
        });
        may_stop.store(true, Ordering::Relaxed);
        threads.into_iter().try_for_each(|it| it.join().unwrap()).and(killed)
    });
    let answers = lab.agent(Node::A).metrics()?.by("outcome", "tidegate_dns_answers_total")?;
    println!("{} lookups: {answers:?}", done.load(Ordering::Relaxed));
    let metrics = lab.agent(Node::A).metrics()?;
    println!("drops: {:?}", metrics.by("reason", "tidegate_drops_total")?);
    outcome?;
    assert!(answers["learnt"] >= 2 * LOOKUPS as u64, "{answers:?}");
    assert_eq!((drops(lab)? - before, answers["lost"], answers["unasked"]), (0, 0, 0), "{answers:?}");
    Ok(())
}
