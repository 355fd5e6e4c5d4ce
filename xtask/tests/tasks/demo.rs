//! The demo shows what it claims, and leaves nothing behind however it ends.

use std::fs;
use std::io::{BufRead, BufReader, read_to_string};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tempfile::TempDir;
use tidegate_lab::{output_of, tidegate_binary};

/// A temporary folder of its own, by which a demo's files and processes can be told from any others.
struct Sandbox(TempDir);

impl Sandbox {
    fn new() -> Result<Self> {
        Ok(Self(TempDir::new()?))
    }

    fn demo(&self, flags: &[&str]) -> Result<Command> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
        command.arg("demo").args(flags).env("TMPDIR", self.0.path()).env("TIDEGATE_BIN", tidegate_binary()?);
        command.env_remove("SUDO_USER");
        Ok(command)
    }

    /// Namespaces and pins are anonymous, so they last only as long as these do.
    fn processes(&self) -> Result<Vec<String>> {
        let lines = fs::read_dir("/proc")?
            .flatten()
            .flat_map(|entry| fs::read_to_string(entry.path().join("cmdline")));
        Ok(lines.filter(|line| line.contains(&*self.0.path().to_string_lossy())).collect())
    }

    fn assert_nothing_is_left(&self) -> Result<()> {
        assert_eq!(self.processes()?, [""; 0]);
        assert_eq!(fs::read_dir(self.0.path())?.count(), 0);
        Ok(())
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _ = self.demo(&["--clean"]).map(|mut clean| clean.output());
    }
}

#[test]
fn the_demo_runs_to_its_end() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let text = output_of(&mut sandbox.demo(&[])?)?;
    for shown in
        ["-> web-3", "in XDP", "stranger -> dropped", "tidegate_last_sync_written_entries", "-> web-4"]
    {
        assert!(text.contains(shown), "no `{shown}` in:\n{text}");
    }
    sandbox.assert_nothing_is_left()
}

#[test]
fn a_demo_whose_agent_fails_says_so() -> Result<()> {
    for flags in [&[][..], &["--keep"]] {
        let sandbox = Sandbox::new()?;
        let failure = output_of(sandbox.demo(flags)?.env("TIDEGATE_BIN", "/bin/false")).unwrap_err();
        assert!(failure.to_string().contains("did not get ready"), "{failure}");
        sandbox.assert_nothing_is_left()?;
    }
    Ok(())
}

#[test]
fn ctrl_c_cleans_up() -> Result<()> {
    for flags in [&[][..], &["--keep"]] {
        let sandbox = Sandbox::new()?;
        let mut demo =
            sandbox.demo(flags)?.process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(demo.stdout.take().context("no pipe")?).lines().map_while(Result::ok);
        lines.find(|line| line.contains("Both are ready")).context("the agents did not start")?;
        killpg(Pid::from_raw(demo.id().try_into()?), Signal::SIGINT)?;

        let errors = read_to_string(demo.stderr.take().context("no pipe")?)?;
        assert!(!demo.wait()?.success() && errors.contains("interrupted"), "{errors}");
        sandbox.assert_nothing_is_left()?;
    }
    Ok(())
}

#[test]
fn a_kept_demo_answers_its_own_suggestions_until_it_is_cleaned() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let text = output_of(&mut sandbox.demo(&["--keep"])?)?;
    assert_eq!(sandbox.processes()?.len(), 3, "two agents and their holder");

    let suggestions = text.split_once("still running").context("no suggestions")?.1.lines().map(str::trim);
    let mut commands: Vec<_> =
        suggestions.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    assert_eq!(commands.pop(), Some("cargo xtask demo --clean"));
    let printed = output_of(Command::new("sh").arg("-ec").arg(commands.join("\n")))?;
    for shown in
        ["node-a", "10.96.0.10", "\"count\": 4", "tidegate_map_entries", " 8080 10.244.1.10:", "policy.yaml"]
    {
        assert!(printed.contains(shown), "no `{shown}` in:\n{printed}");
    }

    assert!(
        output_of(&mut sandbox.demo(&["--keep"])?).is_err_and(|error| error.to_string().contains("--clean"))
    );
    output_of(&mut sandbox.demo(&["--clean"])?)?;
    sandbox.assert_nothing_is_left()
}
