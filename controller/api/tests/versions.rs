//! Clients and agents of different versions, over a real socket.

use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use serde_json::{Value, json};
use tidegate_api::command::{self, Call, Command};
use tidegate_api::flows::{Poll, Thing};
use tidegate_api::plan::Change;
use tidegate_api::question::Question;
use tidegate_api::sandbox::Sandbox;
use tidegate_api::server::Listener;
use tidegate_api::{Client, SOCKET, VERSION};
use tidegate_core::connection::Verdict;

/// Each request of version 1, in the order of [`ask_each`].
fn version_1() -> [Value; 8] {
    [
        json!({"command": "admit", "namespace": "a", "name": "b", "uid": null, "addresses": [], "interfaces": []}),
        json!({"command": "status"}),
        json!({"command": "services"}),
        json!({"command": "policies"}),
        json!({"command": "names", "of": [{"Rule": 7}]}),
        json!({"command": "verdicts", "outcomes": ["would-drop"], "since": null}),
        json!({"command": "whatif", "explain": {"from": "a/b", "to": "10.0.0.1", "port": "80/TCP"}}),
        json!({"command": "whatif", "plan": {"files": [], "deletions": ["a/pod/b"]}}),
    ]
}

fn ask_each(client: &Client) {
    let (namespace, name) = ("a".into(), "b".into());
    let (from, to, port) = ("a/b".parse().unwrap(), "10.0.0.1".parse().unwrap(), "80".parse().unwrap());
    let change = Change { files: vec![], deletions: vec!["a/pod/b".into()] };
    let _ = client.ask(&Sandbox { namespace, name, uid: None, addresses: vec![], interfaces: vec![] });
    let _ = client.ask(&command::Status {});
    let _ = client.ask(&command::Services {});
    let _ = client.ask(&command::Policies {});
    let _ = client.ask(&command::Names { of: vec![Thing::Rule(7)] });
    let _ = client.ask(&Poll { outcomes: vec![Verdict::WouldDrop], since: None });
    let _ = client.ask(&command::Explain { question: Question { from, to, port } });
    let _ = client.ask(&command::Plan { change });
}

/// As an agent of version 1 does with a request that it does not know: it reads a line, and closes.
fn silent_agent(state_dir: &Path) -> mpsc::Receiver<Value> {
    let (listener, (sender, requests)) =
        (UnixListener::bind(state_dir.join(SOCKET)).unwrap(), mpsc::channel());
    thread::spawn(move || {
        for stream in listener.incoming() {
            let (mut reader, mut line) = (BufReader::new(stream.unwrap()), String::new());
            reader.read_line(&mut line).unwrap();
            let _ = sender.send(serde_json::from_str(&line).unwrap());
        }
    });
    requests
}

/// Reports the kind of each call, and answers none.
fn current_agent(state_dir: &Path) -> mpsc::Receiver<&'static str> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut listener = runtime.block_on(async { Listener::bind(state_dir, Call::decode) }).unwrap();
    let (sender, kinds) = mpsc::channel();
    thread::spawn(move || {
        loop {
            let call = runtime.block_on(listener.next());
            let _ = sender.send(match &call {
                Call::Admit(..) => "admit",
                Call::Status(..) => "status",
                Call::Services(..) => "services",
                Call::Policies(..) => "policies",
                Call::Names(..) => "names",
                Call::Verdicts(..) => "verdicts",
                Call::Explain(..) => "explain",
                Call::Plan(..) => "plan",
                _ => "a later command",
            });
        }
    });
    kinds
}

#[test]
fn the_commands_of_version_1_are_sent_as_they_were() {
    let folder = tempfile::tempdir().unwrap();
    let requests = silent_agent(folder.path());
    ask_each(&Client::new(folder.path()));
    assert_eq!(Vec::from_iter(requests.try_iter()), version_1());
}

#[test]
fn the_agent_understands_each_request_of_version_1() {
    let folder = tempfile::tempdir().unwrap();
    let (kinds, client) = (current_agent(folder.path()), Client::new(folder.path()));
    for request in version_1().into_iter().chain([json!({"command": "novel"}), json!({"command": "whatif"})])
    {
        assert!(client.exchange::<Value>(&request).is_err(), "{request}");
    }
    let expected = ["admit", "status", "services", "policies", "names", "verdicts", "explain", "plan"];
    assert_eq!(Vec::from_iter(kinds.try_iter()), expected);
}

#[test]
fn a_command_that_is_too_new_is_not_sent_and_both_versions_are_named() {
    #[derive(serde::Serialize)]
    struct Novel {}
    impl Command for Novel {
        const NAME: &str = "status";
        const SINCE: u32 = VERSION + 1;
        type Answer = ();
    }
    let [old, current] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (requests, kinds) = (silent_agent(old.path()), current_agent(current.path()));
    for (folder, version) in [(&old, 1), (&current, VERSION)] {
        let error = Client::new(folder.path()).ask(&Novel {}).unwrap_err().to_string();
        let needed = VERSION + 1;
        assert!(
            error.contains(&format!("version {needed} of the control API, and the agent has {version}")),
            "{error}"
        );
    }
    assert_eq!(Vec::from_iter(requests.try_iter()), [json!({"command": "version"})]);
    assert_eq!(kinds.try_iter().count(), 0);
}
