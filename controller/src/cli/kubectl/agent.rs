//! Asks one node's agent, by running `tidegate` in its pod.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use tidegate_api::client::encode;
use tidegate_api::command::{Attempt, Command};
use tidegate_kube::cluster::user::{Output, Pod, Process, User};

pub(super) const CONTAINER: &str = "agent";
const PROGRAM: &str = "/usr/bin/tidegate";
const BUSY_RETRY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(super) struct Agent {
    user: User,
    pods: Vec<Pod>,
}

#[derive(Debug, thiserror::Error)]
#[error("the agent is too old for this: upgrade it")]
pub(super) struct TooOld;

impl Agent {
    pub(super) fn new(user: User, mut pods: Vec<Pod>) -> Self {
        // In a rollout the older pod is the writer until it is told to stop, and the newer one is a standby.
        pods.sort_by_key(|pod| (pod.is_terminating, pod.created.clone()));
        Self { user, pods }
    }

    /// Runs a command that prints JSON. Released agents have these too.
    pub(super) async fn run<T: DeserializeOwned>(&self, arguments: &[&str]) -> Result<T> {
        Ok(self.run_with_remarks(arguments).await?.0)
    }

    /// Also returns what the command said on standard error.
    pub(super) async fn run_with_remarks<T: DeserializeOwned>(
        &self,
        arguments: &[&str],
    ) -> Result<(T, String)> {
        self.answer(&[arguments, &["--output=json"]].concat(), "").await
    }

    pub(super) async fn ask<C: Command>(&self, request: &C) -> Result<C::Answer> {
        Ok(self.answer(&["ask"], &encode(request)?).await?.0)
    }

    /// As [`Self::ask`], and asks again while the agent is busy.
    pub(super) async fn ask_in_turn<T>(&self, request: &impl Command<Answer = Attempt<T>>) -> Result<T> {
        loop {
            match self.ask(request).await? {
                Attempt::Done(answer) => return Ok(answer),
                Attempt::Failed(reason) => bail!(reason),
                _ => tokio::time::sleep(BUSY_RETRY).await,
            }
        }
    }

    async fn answer<T: DeserializeOwned>(&self, arguments: &[&str], input: &str) -> Result<(T, String)> {
        let mut failures = Vec::new();
        for pod in self.running()? {
            let attempt = async { parse(self.start(pod, arguments).await?.output(input.as_bytes()).await?) };
            match attempt.await {
                Ok(answer) => return Ok(answer),
                Err(error) => failures.push(error),
            }
        }
        Err(failures.swap_remove(0))
    }

    /// At least one, and the likeliest writer first.
    pub(super) fn running(&self) -> Result<Vec<&Pod>> {
        let first = self.pods.first().context("no agent pod is on this node")?;
        let running = Vec::from_iter(self.pods.iter().filter(|pod| pod.is_running()));
        if running.is_empty() {
            bail!("the agent's pod {} is {}", first.full_name(), first.phase);
        }
        Ok(running)
    }

    pub(super) async fn start(&self, pod: &Pod, arguments: &[&str]) -> Result<Process> {
        let command = [PROGRAM].iter().chain(arguments).map(|word| word.to_string()).collect();
        self.user.exec(pod, CONTAINER, command).await.context("cannot exec in the agent's pod")
    }
}

/// `doctor` and `explain` print their answer and then fail, if it is bad news.
fn parse<T: DeserializeOwned>(Output { stdout, stderr, failure }: Output) -> Result<(T, String)> {
    match (serde_json::from_slice(&stdout), failure) {
        (Ok(answer), _) => Ok((answer, stderr)),
        (Err(error), None) => Err(error).context("the agent gave no answer that this version understands"),
        (Err(_), Some(failure)) => Err(complaint(stderr.lines().next().unwrap_or(&failure))),
    }
}

/// From a line that `tidegate` wrote to standard error.
pub(super) fn complaint(line: &str) -> Error {
    if ["error: unrecognized subcommand", "error: unexpected argument"].iter().any(|it| line.starts_with(it))
    {
        return TooOld.into();
    }
    anyhow!("{}", remark(line))
}

pub(super) fn remark(line: &str) -> &str {
    line.strip_prefix("tidegate: ").unwrap_or(line)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::cli::Cli;

    fn failure(stderr: String) -> Error {
        parse::<()>(Output { stdout: Vec::new(), stderr, failure: Some("exit code 2".into()) }).unwrap_err()
    }

    #[test]
    fn a_program_that_lacks_the_command_or_a_flag_is_too_old() {
        for line in ["tidegate later", "tidegate flows --later"] {
            let error = Cli::try_parse_from(line.split(' ')).err().unwrap();
            assert!(failure(error.to_string()).is::<TooOld>(), "{error}");
        }
        assert_eq!(failure("tidegate: no agent answers\n".into()).to_string(), "no agent answers");
        assert_eq!(failure(String::new()).to_string(), "exit code 2");
    }
}
