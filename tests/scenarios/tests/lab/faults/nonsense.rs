//! Damaged input on the control socket, for the CNI plugin and on the HTTP ports.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};
use tidegate::agent::control::{Request, SOCKET};
use tidegate_lab::address::Node;
use tidegate_lab::objects::{self};
use tidegate_lab::{TIMEOUT, tidegate_binary};
use tidegate_scenarios::Lab;

use super::{traffic, web_lab};

/// `TIDEGATE_CASES=20` tries twenty times as many.
fn cases(usual: usize) -> Result<usize> {
    Ok(usual * env::var("TIDEGATE_CASES").map_or(Ok(1), |factor| factor.parse())?)
}

/// Mostly still JSON, with one value replaced, so that it gets past the parser.
fn damaged(rng: &mut Rng, sample: &Value) -> Vec<u8> {
    let mut value = sample.clone();
    let mut place = &mut value;
    while rng.u8(..8) > 0
        && place.as_array().map(Vec::len).or(place.as_object().map(|it| it.len())).unwrap_or(0) > 0
    {
        place = match place {
            Value::Array(items) => rng.choice(items.iter_mut()),
            Value::Object(fields) => rng.choice(fields.values_mut()),
            _ => None,
        }
        .expect("it is not empty");
    }
    let odd = json!([
        null,
        true,
        0,
        -1,
        65536,
        u64::MAX,
        1e300,
        "",
        "/",
        "a/b/c/d",
        "::",
        "::ffff:10.0.0.1",
        "0.0.0.0",
        "\u{0}\u{1b}",
        "x".repeat(9000),
        [],
        [[]],
        {}
    ]);
    *place = odd[rng.usize(..odd.as_array().map_or(0, Vec::len))].clone();
    let mut bytes = value.to_string().into_bytes();
    let at = rng.usize(..bytes.len());
    match rng.u8(..8) {
        0 => bytes.truncate(at),
        1 => bytes[at] = rng.u8(..),
        _ => {}
    }
    bytes
}

fn requests() -> Vec<Value> {
    let sandbox = json!({"command": "admit", "namespace": "default", "name": "absent", "uid": "u", "addresses": ["10.244.1.77"], "interfaces": ["veth"]});
    let things = json!([{"PodAt": "10.244.1.10"}, {"PodBehind": 3}, {"Service": ["10.96.0.14:80", "TCP"]}, {"Rule": 1}]);
    let question = json!({"from": "default/client", "to": "default/service/local", "port": "80/TCP"});
    let policy = objects::policy("new", json!({})).to_string();
    let change = json!({"files": [["new.yaml", policy]], "deletions": ["default/netpol/no-strangers"]});
    vec![
        sandbox,
        json!({"command": "names", "of": things}),
        json!({"command": "verdicts", "outcomes": ["deny"], "since": {"read": 1, "lost": 1}}),
        json!({"command": "whatif", "explain": question}),
        json!({"command": "whatif", "plan": change}),
    ]
}

#[test]
fn the_agent_outlives_nonsense_on_its_socket_and_its_ports() -> Result<()> {
    let lab = web_lab(&[])?;
    let traffic = traffic(&lab)?;
    control_socket(&lab)?;
    http_ports(&lab)?;
    let agent = lab.agent(Node::A);
    ensure!(!agent.log()?.contains("panicked"), "{}", agent.recent_log());
    assert_eq!(agent.health("/livez")?, 200);
    traffic.finish()
}

fn control_socket(lab: &Lab) -> Result<()> {
    let path = lab.agent(Node::A).state_dir.join(SOCKET);
    assert_eq!(fs::metadata(&path)?.permissions().mode() & 0o777, 0o600);
    let ask = |request: &[u8]| {
        let mut stream = UnixStream::connect(&path)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(request)?;
        stream.shutdown(Shutdown::Write)?;
        match stream.read_to_end(&mut Vec::new()) {
            Err(error) if error.kind() == ErrorKind::ConnectionReset => Ok(0),
            length => length,
        }
    };
    let mut rng = Rng::with_seed(1);
    for sample in requests() {
        serde_json::from_value::<Request>(sample.clone())
            .with_context(|| format!("{sample} is no request"))?;
        for _ in 0..cases(100)? {
            let request = damaged(&mut rng, &sample);
            ask(&request).with_context(|| String::from_utf8_lossy(&request).into_owned())?;
        }
        ensure!(ask(sample.to_string().as_bytes())? > 0, "{sample} gets no answer any more");
    }
    Ok(())
}

fn http_ports(lab: &Lab) -> Result<()> {
    let node = &lab.cluster.node(Node::A).netns;
    for (port, path) in [(10256, "/livez"), (10249, "/metrics")] {
        let connect = || {
            let stream = node.run(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port)))?;
            stream.set_read_timeout(Some(TIMEOUT)).map(|()| stream)
        };
        let status = |request: String| {
            let (mut stream, mut line) = (connect()?, [0; 12]);
            stream.write_all(request.as_bytes())?;
            stream.read_exact(&mut line)?;
            anyhow::Ok(String::from_utf8_lossy(&line[9..]).into_owned())
        };
        let mut idle = (0..200).map(|_| connect()).collect::<Result<Vec<_>, _>>()?;
        assert_eq!(status(format!("GET {path} HTTP/1.1\r\n\r\n"))?, "200", "idle clients lock out no probe");
        assert_eq!(idle[0].read(&mut [0])?, 0, "the oldest was closed");
        assert_eq!(status(format!("GET {path} HTTP/1.1\r\nCookie: {}", "x".repeat(17_000)))?, "431");
        let endless_body = format!("GET {path} HTTP/1.1\r\nContent-Length: 999999999999\r\n\r\n");
        assert_eq!(status(endless_body)?, "200", "no body is waited for");
    }
    Ok(())
}

#[test]
fn the_cni_plugin_answers_nonsense_with_a_proper_error() -> Result<()> {
    let sample = json!({"cniVersion": "1.0.0", "prevResult": {
        "interfaces": [{"name": "veth"}, {"name": "eth0", "sandbox": "pod"}], "ips": [{"address": "10.0.0.2/24"}],
    }});
    let (mut rng, no_agent) = (Rng::with_seed(1), tempfile::tempdir()?);
    for _ in 0..cases(150)? {
        let mut config = damaged(&mut rng, &sample);
        if config.starts_with(b"{\"") {
            config.splice(
                1..1,
                format!("\"timeoutSeconds\":0,\"stateDir\":{},", json!(no_agent.path())).bytes(),
            );
        }
        let mut plugin = Command::new(tidegate_binary()?);
        plugin.env("CNI_COMMAND", "ADD").env("CNI_ARGS", "K8S_POD_NAMESPACE=a;=;K8S_POD_NAME=b;;K8S_POD_UID");
        let mut child = plugin.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        child.stdin.take().expect("it is piped").write_all(&config)?;
        let (output, config) = (child.wait_with_output()?, String::from_utf8_lossy(&config));
        let failure: Value = serde_json::from_slice(&output.stdout).with_context(|| config.to_string())?;
        let is_proper =
            failure["code"].is_u64() && failure["msg"].is_string() && failure["cniVersion"].is_string();
        ensure!(output.status.code() == Some(1) && is_proper, "{config} gives {failure}");
    }
    Ok(())
}
