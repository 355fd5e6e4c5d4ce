//! Work that runs several at a time.

use std::sync::Mutex;
use std::thread;

use anyhow::{Result, ensure};

/// A name, for a failure, and the work.
pub type Job<'a> = (String, Box<dyn FnOnce() -> Result<()> + Send + 'a>);

/// Starts them in order, `at_once` at a time. A failure stops no other.
pub fn run_all(jobs: Vec<Job>, at_once: usize) -> Result<()> {
    let queue = Mutex::new(jobs.into_iter());
    let next = || queue.lock().expect("nothing panics under the lock").next();
    let work = || {
        let failure = |(name, job): Job| job().err().map(|error| format!("{name}: {error:#}"));
        std::iter::from_fn(next).filter_map(failure).collect::<Vec<_>>()
    };
    let failures: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..at_once).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a job does not panic")).collect()
    });
    ensure!(failures.is_empty(), "tests failed in\n  {}", failures.join("\n  "));
    Ok(())
}
