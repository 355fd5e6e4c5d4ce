//! The chained CNI plugin, which holds a pod's sandbox until its policy is in force.

mod call;
mod conflist;
mod install;
mod keep;
mod multus;

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use call::{Code, Config, Failure, LATEST_VERSION, VERSIONS};
pub use conflist::PLUGIN;
pub use install::Folders;
pub(crate) use keep::{REPORT_VARIABLE, check_report, keep_and_report};
pub use keep::{is_still_wanted, keep};
use serde_json::{Value, json};
use tidegate_api::sandbox::Sandbox;
use tidegate_api::{Client, command};
use tidegate_core::Backoff;

const MAX_CONFIG_BYTES: u64 = 1 << 20;
/// A runtime that hears of a failure makes the node unready, which a rollout's takeover should not.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(100));

/// A runtime passes no arguments.
pub fn is_called() -> bool {
    env::args_os().len() == 1 && env::var_os("CNI_COMMAND").is_some()
}

/// Results and errors alike go to standard output, as JSON.
pub fn run() -> ExitCode {
    let config = read_config();
    let version = config.as_ref().ok().and_then(|config| config["cniVersion"].as_str());
    let version = version.unwrap_or(LATEST_VERSION).to_owned();
    let (output, code) = match obey(config, &version) {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(result)) => (result, ExitCode::SUCCESS),
        Err(Failure(code, message)) => {
            (json!({"cniVersion": version, "code": code as u8, "msg": message}), ExitCode::FAILURE)
        }
    };
    writeln!(io::stdout(), "{output}").map_or(ExitCode::FAILURE, |()| code)
}

fn read_config() -> Result<Value, Failure> {
    let mut text = Vec::new();
    let read = io::stdin().take(MAX_CONFIG_BYTES).read_to_end(&mut text);
    read.map_err(|error| Failure(Code::Io, format!("cannot read the configuration: {error}")))?;
    serde_json::from_slice(&text).map_err(|error| {
        Failure(Code::Undecodable, format!("the configuration is not JSON of at most 1 MiB: {error}"))
    })
}

fn obey(config: Result<Value, Failure>, version: &str) -> Result<Option<Value>, Failure> {
    let variable = |name| env::var(name).unwrap_or_default();
    match variable("CNI_COMMAND").as_str() {
        "VERSION" => Ok(Some(json!({"cniVersion": version, "supportedVersions": VERSIONS}))),
        // The agent forgets a sandbox when its veth goes, and an `ADD` waits for an agent that is away.
        "DEL" | "GC" => Ok(None),
        "STATUS" => wait_for_agent(Config::read(&config?)?.state_dir).map(|()| None),
        command @ ("ADD" | "CHECK") => {
            let mut json = config?;
            let config = Config::read(&json)?;
            if let Some(sandbox) = config.sandbox(&variable("CNI_ARGS"))? {
                wait_for_policy(
                    sandbox,
                    config.state_dir,
                    Duration::from_secs(config.timeout_seconds.into()),
                )?;
            }
            Ok((command == "ADD").then(|| json["prevResult"].take()))
        }
        other => Err(Failure(Code::Environment, format!("CNI_COMMAND: {other:?} is not a command"))),
    }
}

fn wait_for_policy(sandbox: Sandbox, state_dir: PathBuf, timeout: Duration) -> Result<(), Failure> {
    let (pod, seconds) = (sandbox.pod(), timeout.as_secs());
    let ask = move || Client::new(&state_dir).ask(&sandbox);
    ask_until_yes(ask, timeout).map_err(|missing| {
        let message = format!("the network policy of Pod {pod} is not in force after {seconds} s: {missing}");
        Failure(Code::TryAgain, message)
    })
}

fn wait_for_agent(state_dir: PathBuf) -> Result<(), Failure> {
    let ask = move || {
        let status = Client::new(&state_dir).ask(&command::Status {})?.status;
        Ok(status.listed.then_some(()).ok_or("the agent has not read the cluster yet".into()))
    };
    ask_until_yes(ask, STATUS_TIMEOUT).map_err(|missing| {
        Failure(Code::Unavailable, format!("no pod can get its network policy: {missing}"))
    })
}

/// Returns the last reason against. Asks on another thread, so that an agent which never answers cannot outlast the
/// timeout.
fn ask_until_yes(
    ask: impl Fn() -> anyhow::Result<Result<(), String>> + Send + 'static,
    timeout: Duration,
) -> Result<(), String> {
    let (deadline, (sender, answers)) = (Instant::now() + timeout, mpsc::channel());
    thread::spawn(move || {
        let mut backoff = BACKOFF;
        while sender.send(ask().unwrap_or_else(|error| Err(format!("{error:#}")))).is_ok() {
            thread::sleep(backoff.advance());
        }
    });
    let mut missing = "the agent does not answer".to_owned();
    while let Ok(answer) = answers.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
        match answer {
            Ok(()) => return Ok(()),
            Err(reason) => missing = reason,
        }
    }
    Err(missing)
}
