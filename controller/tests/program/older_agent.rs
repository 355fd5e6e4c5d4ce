//! `flows` against an agent with version 1 of the control API.

use std::process::Command;

use serde_json::json;
use tidegate::agent::control::{Listener, Request};

#[tokio::test]
async fn flows_works_as_before_and_warns_of_what_a_policy_filter_omits() {
    let folder = tempfile::tempdir().unwrap();
    let mut listener = Listener::bind(folder.path()).unwrap();
    let end = json!({"address": "10.0.0.1", "port": 80});
    let isolated = json!({
        "protocol": "TCP", "client": end, "server": end, "pod": {"id": 7}, "direction": "ingress",
        "verdict": "deny", "reason": "policy_ingress", "marks": 0, "exempt": false,
    });
    let mut by_rule = isolated.clone();
    by_rule["rule"] = json!({"id": 1});
    let news = json!({"Ok": {"rows": [isolated, by_rule], "lost": 0, "position": {"read": 0, "lost": 0}}});
    tokio::spawn(async move {
        loop {
            let call = listener.next().await;
            match &call.request {
                Request::Names { of } => {
                    let names = vec!["guard ingress[0]"; of.len()];
                    call.answer(&names);
                }
                _ => call.answer(&news),
            }
        }
    });
    let clients = tokio::task::spawn_blocking(move || {
        for (filter, why, warns) in [
            ("--port=80", "isolated, and no rule matches\n", false),
            ("--policy=guard", "guard ingress[0]\n", true),
        ] {
            let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
            command.args(["flows", "--follow", "--limit=1", filter, "--state-dir"]).arg(folder.path());
            let output = command.output().unwrap();
            assert!(output.status.success() && output.stdout.ends_with(why.as_bytes()), "{output:?}");
            assert_eq!(String::from_utf8_lossy(&output.stderr).contains("upgrade the agent"), warns);
        }
    });
    clients.await.unwrap();
}
