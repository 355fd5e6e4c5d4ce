//! Runs test executables as root, several at a time. Cargo runs as the user, so what it builds stays theirs.

use std::io::{self, Seek, Write};
use std::path::Path;
use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use crate::cargo::Executable;
use crate::queue::{self, Job};
use crate::shell;

/// They go first, so that none of them is left to run alone at the end.
const LONGEST: [&str; 5] = [LAB, "cases", "layouts", "kernel", "tasks"];
/// It has most of the work, so it goes on alone after the others.
const LAB: &str = "lab";

pub struct Suite<'a> {
    /// Variables for the tests.
    pub paths: &'a [(&'a str, &'a Path)],
    /// How many executables run at once.
    pub jobs: usize,
}

impl Suite<'_> {
    /// Runs them all, even after a failure. The output of each is printed whole when it ends.
    pub fn run(&self, tests: Vec<&Executable>, arguments: &[&str]) -> Result<()> {
        self.run_each(tests.into_iter().map(|test| (test, arguments)).collect())
    }

    /// The same, with arguments for each.
    pub fn run_each(&self, mut tests: Vec<(&Executable, &[&str])>) -> Result<()> {
        ensure!(!tests.is_empty(), "cargo built no tests");
        tests.sort_by_key(|(test, _)| {
            LONGEST.iter().position(|name| *name == test.target).unwrap_or(usize::MAX)
        });
        let jobs = tests.iter().map(|&(test, arguments)| -> Job {
            (test.name(), Box::new(move || self.run_one(test, arguments)))
        });
        queue::run_all(jobs.collect(), self.jobs)
    }

    fn run_one(&self, test: &Executable, arguments: &[&str]) -> Result<()> {
        eprintln!("Running {}", test.name());
        // A pipe would stay open for as long as anything that the test has left behind.
        let mut output = tempfile::tempfile()?;
        let mut command = self.command(test);
        command.args(arguments).stdout(output.try_clone()?).stderr(output.try_clone()?);
        let status = command.status().context("cannot start it")?;
        output.rewind()?;
        let mut terminal = io::stdout().lock();
        writeln!(terminal, "\n--- {} ---", test.name())?;
        io::copy(&mut output, &mut terminal)?;
        ensure!(status.success(), "{status}");
        Ok(())
    }

    /// sudo passes on no variable by itself.
    fn command(&self, test: &Executable) -> Command {
        let mut command = shell::env_as_root();
        command.current_dir(test.folder()).arg(format!("PATH={}", shell::search_path().display()));
        // A test in the lab waits about as long as it works.
        let threads = if test.target == LAB { (3 * cores()).min(24) } else { (2 * cores()).min(8) };
        command.arg(format!("RUST_TEST_THREADS={threads}"));
        command.args(inherited_variables());
        command.args(self.paths.iter().map(|(name, path)| format!("{name}={}", path.display())));
        command.arg(&test.path);
        command
    }
}

/// Those of this process that are meant for tests, as `NAME=value`.
pub fn inherited_variables() -> impl Iterator<Item = String> {
    let all = env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    all.filter(|it| it.starts_with("TIDEGATE_") || it.starts_with("RUST_"))
}

/// Some executables keep a core busy while others mostly wait.
pub fn default_jobs() -> usize {
    cores().min(4)
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_named_and_stops_no_other_executable() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let executable = |program: &str| Executable {
            path: program.into(),
            manifest: folder.path().join("Cargo.toml"),
            target: program.into(),
            is_test: true,
        };
        let (failing, passing, suite) =
            (executable("false"), executable("touch"), Suite { paths: &[], jobs: 1 });
        let error = suite.run(vec![&failing, &passing], &["ran"]).unwrap_err().to_string();
        assert!(error.contains("false") && !error.contains("touch"), "{error}");
        assert!(folder.path().join("ran").exists());
        suite.run(vec![&passing], &["ran"])
    }
}
