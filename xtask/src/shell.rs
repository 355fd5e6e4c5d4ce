//! Finding and running other programs.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the checkout")
}

/// `PATH` plus the `sbin` folders, which Debian leaves out for ordinary users.
pub fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/local/sbin:/usr/sbin:/sbin");
    path
}

pub fn is_executable(file: &Path) -> bool {
    fs::metadata(file).is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
}

pub fn find(program: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|folder| folder.join(program)).find(|file| is_executable(file))
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", search_path());
    command
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// Asks for the password now, not in the middle of a long step.
pub fn require_root(purpose: &str) -> Result<()> {
    if is_root() {
        return Ok(());
    }
    ensure!(find("sudo").is_some(), "{purpose} needs root: run this as root, or install sudo");
    command("sudo").arg("true").run().with_context(|| format!("{purpose} needs root"))
}

/// Runs this command again through sudo if need be, with these variables. What was built stays the user's.
pub fn become_root(purpose: &str, paths: &[(&str, &Path)]) -> Result<()> {
    if is_root() {
        return Ok(());
    }
    require_root(purpose)?;
    let mut again = env_as_root();
    again.arg(format!("PATH={}", search_path().display()));
    again.args(paths.iter().map(|(name, path)| format!("{name}={}", path.display())));
    Err(again.arg(env::current_exe()?).args(env::args_os().skip(1)).exec()).context("cannot run sudo")
}

/// `env`, as root: takes `NAME=value` arguments, then a program and its own.
pub fn env_as_root() -> Command {
    if is_root() {
        return command("env");
    }
    let mut sudo = command("sudo");
    sudo.arg("env");
    sudo
}

/// The shared libraries that a program loads. `ldd` fails on a static program, which has none.
pub fn libraries(program: &Path) -> Vec<PathBuf> {
    let listed = command("ldd").arg(program).probe().unwrap_or_default();
    listed.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect()
}

pub trait Run {
    /// Runs to the end with its output on the terminal, and fails if the program does.
    fn run(&mut self) -> Result<()>;

    /// The same, but returns the standard output.
    fn read(&mut self) -> Result<String>;

    /// The standard output if the program exists and succeeds. It prints nothing.
    fn probe(&mut self) -> Option<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
        let output =
            self.stderr(Stdio::inherit()).output().with_context(|| format!("cannot start `{line}`"))?;
        ensure!(output.status.success(), "`{line}` failed ({})", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn probe(&mut self) -> Option<String> {
        let output = self.output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
