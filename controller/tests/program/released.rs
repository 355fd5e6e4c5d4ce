//! Code as it was written against release 0.1.0. Its imports are the test that each path is still there.

#![allow(unused_imports)]

use tidegate::agent::apply::{Applied, remove_note, run as apply};
use tidegate::agent::control::{Call, Listener, MAX_REQUEST_BYTES, Request, SOCKET, ask};
use tidegate::agent::flows::{End, Named, Row, protocol_name};
use tidegate::agent::gate::{Sandbox, remove_notes};
use tidegate::agent::names::{BATCH, Thing};
use tidegate::agent::policies::{Policy, Report, Rule};
use tidegate::agent::probe::{Probe, ask as probe};
use tidegate::agent::view::{ApiStatus, Frontend, InterfaceStatus, MapStatus, Status};
use tidegate::agent::{
    DEFAULT_PIN_DIR, DEFAULT_STATE_DIR, Duty, Folders, News, Options, Poll, WriterLock, XdpMode,
    parse_duration, parse_switch, run, what_if,
};
use tidegate::bpf::{
    Capacity, Connection, Counters, DryRun, FlowCounts, FlowTable, Hook, Hooks, Judgement, KernelStore,
    LEASE, Lack, Outcome, Program, Programs, RawMap, Recipe, SHORTCUT_LIFE, SWEPT_MAPS, State, Verdicts,
    catch_up_flows, check_kernel, check_kernel_version, check_layout, check_pin_dir, check_privileges,
    finish_handover, map_names, prepare_pin_dir, remove_records, share_freed_memory, uptime,
};
use tidegate::cli::output::{Format, Output, Table, print, print_json, print_to_reader};
use tidegate::cli::{Cli, explain};
use tidegate::cni::{self, PLUGIN, is_called, is_still_wanted, keep};
use tidegate::source::cluster::{ApiOptions, Class, Servers, follow};
use tidegate::source::manifests::{self, LARGEST_FILE, Loaded, decode_text, documents, load};
use tidegate::source::snapshot::{self, Header, Record, Snapshot};
use tidegate::source::{
    Key, Kind, Placement, Problem, Scope, Target, Update, Wiring, check_label, parse_address, parse_network,
    printable,
};

const _: fn(&Connection) -> Outcome = Connection::outcome;
const _: fn(&Judgement) -> Outcome = Judgement::outcome;

#[tokio::test]
async fn the_released_listener_answers_the_released_client_and_the_current_one() {
    let folder = tempfile::tempdir().unwrap();
    let mut listener = Listener::bind(folder.path()).unwrap();
    tokio::spawn(async move {
        loop {
            let call = listener.next().await;
            match &call.request {
                Request::Names { of } => {
                    let names = Vec::from_iter(of.iter().map(|thing| Some(format!("{thing:?}"))));
                    call.answer(&names);
                }
                Request::WhatIf(what_if::Request::Explain(_) | what_if::Request::Plan(_)) => {
                    call.answer(&serde_json::json!({"done": 7}));
                }
                Request::Admit(_)
                | Request::Status
                | Request::Services
                | Request::Policies
                | Request::Verdicts(_) => {}
            }
        }
    });
    let clients = tokio::task::spawn_blocking(move || {
        let (of, expected) = (vec![Thing::Rule(1)], [Some("Rule(1)".to_owned())]);
        assert_eq!(
            ask::<Vec<Option<String>>>(folder.path(), Request::Names { of: of.clone() }).unwrap(),
            expected
        );
        let plan = serde_json::from_str(r#"{"plan": {"files": [], "deletions": []}}"#).unwrap();
        assert_eq!(what_if::ask::<u8>(folder.path(), plan).unwrap(), 7);
        let client = tidegate_api::Client::new(folder.path());
        assert_eq!(client.ask(&tidegate_api::command::Names { of }).unwrap(), expected);
        assert_eq!(client.version().unwrap(), 1);
    });
    clients.await.unwrap();
}
