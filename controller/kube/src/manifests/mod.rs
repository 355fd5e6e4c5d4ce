//! Reads and follows a file or a folder of Kubernetes YAML or JSON.

mod catalog;
mod file;
mod follower;
mod listing;
mod memory;
#[cfg(test)]
mod tests;
mod watcher;

use std::path::{Path, PathBuf};

use anyhow::Context;
use catalog::Catalog;
pub use catalog::Loaded;
use file::Contents;
pub use listing::LARGEST_FILE;
use listing::State;
use memory::Memory;
use tidegate_core::Problems;
use tidegate_core::text::printable;
use tokio::sync::{mpsc, oneshot};

pub use crate::released::follow_manifests as follow;
pub use crate::syntax::{decode_text, documents};
use crate::{Problem, Scope, Update};

/// Reads one file's bytes. `file_label` stands for the file in problems.
pub fn parse(file_label: &str, bytes: &[u8], node_name: &str) -> Loaded {
    parse_all([(file_label, bytes)], Scope::agent(node_name))
}

/// Reads several files, each given as its label and its bytes.
pub fn parse_all<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8])>, scope: Scope) -> Loaded {
    parse_all_in(files, scope, "")
}

/// As [`parse_all`], with a namespace for the objects that name none.
pub fn parse_all_in<'a>(
    files: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    scope: Scope,
    namespace: &str,
) -> Loaded {
    let mut catalog = Catalog::default();
    for (label, bytes) in files {
        catalog.replace(Path::new(label), Contents::parse(label, bytes, scope, namespace));
    }
    catalog.into_loaded()
}

/// Reads a file or a folder once. Fails only if `path` itself cannot be read.
pub fn load(path: &Path, scope: Scope) -> anyhow::Result<Loaded> {
    check_readable(path)?;
    let mut catalog = Catalog::default();
    for (file, state) in listing::list(path, &mut listing::Unwatched) {
        catalog.replace(&file, Contents::read(&file, &state, scope));
    }
    Ok(catalog.into_loaded())
}

/// [`load`] for a writer of the maps. It also fails if an object that the last writer had in force cannot be read.
pub fn load_noting(path: &Path, scope: Scope, state_dir: &Path) -> anyhow::Result<Loaded> {
    check_readable(path)?;
    let (mut memory, mut catalog) = (Memory::new(path, Some(state_dir)), Catalog::default());
    let mut listing = listing::list(path, &mut listing::Unwatched);
    for file in memory.recall(&mut catalog) {
        if listing::is_gone(&mut listing, path, &file) {
            catalog.replace(&file, Contents::default());
        }
    }
    for (file, state) in listing {
        catalog.replace(&file, Contents::read(&file, &state, scope));
    }
    let events = catalog.commit();
    let is_whole = memory.is_accounted_for(&catalog);
    if is_whole {
        memory.keep(&catalog);
    }
    let problems = Vec::from_iter(catalog.problems().into_iter().chain(memory.problem()));
    anyhow::ensure!(is_whole, Vec::from_iter(problems.iter().map(Problem::to_string)).join("\n"));
    Ok(Loaded { events, problems, ..Loaded::default() })
}

/// The label and the text of each file at `path`, for [`parse_all`] to read elsewhere.
pub fn read_texts(path: &Path) -> anyhow::Result<Vec<(String, String)>> {
    check_readable(path)?;
    let read = |(file, state): (PathBuf, State)| {
        let label = printable(&file.to_string_lossy());
        if let State::Unreadable(reason) = state {
            anyhow::bail!("cannot read {label}: {reason}");
        }
        let bytes = listing::read_bytes(&file).with_context(|| format!("cannot read {label}"))?;
        Ok((label, decode_text(&bytes).into_owned()))
    };
    listing::list(path, &mut listing::Unwatched).into_iter().map(read).collect()
}

/// Sends what is there now, then `Listed`, then one `Changes` for each save, until `updates` is closed. In
/// `state_dir` it records which objects are in force. `Listed` waits while one that the last agent recorded
/// cannot be read.
pub async fn follow_noting(
    path: PathBuf,
    node_name: String,
    state_dir: Option<PathBuf>,
    problems: Problems,
    updates: mpsc::Sender<Update>,
) -> anyhow::Result<()> {
    check_readable(&path)?;
    anyhow::ensure!(
        path.is_file() || path.is_dir(),
        "cannot follow {}: it is a pipe or a device; save the manifests to a file",
        path.display()
    );
    let follower = follower::Follower::new(path, node_name, state_dir.as_deref(), problems, updates.clone())?;
    // Parsing blocks, and the runtime's own blocking pool would wait for this loop at exit.
    let (alive, ended) = oneshot::channel::<()>();
    let thread = std::thread::Builder::new().name("manifests".into());
    thread
        .spawn(move || follower.run(|| alive.is_closed()))
        .context("cannot start a thread for the manifests")?;
    tokio::select! {
        biased;
        () = updates.closed() => Ok(()),
        _ = ended => anyhow::bail!("the thread that follows the manifests has failed"),
    }
}

fn check_readable(path: &Path) -> anyhow::Result<()> {
    // Opening a pipe just to test it would disturb its writer.
    let opened = if path.is_file() || path.is_dir() {
        std::fs::File::open(path).map(drop)
    } else {
        std::fs::metadata(path).map(drop)
    };
    opened.with_context(|| {
        let path = printable(&path.to_string_lossy());
        format!("cannot read the manifests at {path}; give a YAML or JSON file, or a folder of them")
    })
}
