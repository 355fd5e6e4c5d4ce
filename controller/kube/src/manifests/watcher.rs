//! Uses inotify to learn when to look again, and which files a writer has not closed yet.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};

use super::listing::{self, Listing, Observer, State};

const WATCHED: Flags =
    Flags::IN_ALL_EVENTS.difference(Flags::IN_ACCESS.union(Flags::IN_OPEN).union(Flags::IN_CLOSE_NOWRITE));

pub(super) struct Watcher {
    inotify: Inotify,
    /// These paths, and those in `being_written`, are canonical.
    folders: HashMap<WatchDescriptor, PathBuf>,
    in_use: HashSet<WatchDescriptor>,
    being_written: HashSet<PathBuf>,
    has_events: bool,
    warned: bool,
}

impl Watcher {
    pub(super) fn new() -> anyhow::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)
            .context("cannot watch the manifests; raise the sysctl fs.inotify.max_user_instances")?;
        Ok(Self {
            inotify,
            folders: HashMap::new(),
            in_use: HashSet::new(),
            being_written: HashSet::new(),
            has_events: false,
            warned: false,
        })
    }

    pub(super) fn list(&mut self, root: &Path) -> Listing {
        self.has_events = false;
        let mut listing = listing::list(root, self);
        self.drain();
        let in_use = std::mem::take(&mut self.in_use);
        for (watch, folder) in self.folders.extract_if(|watch, _| !in_use.contains(watch)) {
            // The kernel has already dropped the watch of a deleted folder.
            let _ = self.inotify.rm_watch(watch);
            self.being_written.retain(|file| file.parent() != Some(&folder));
        }
        if !self.being_written.is_empty() {
            for (path, state) in &mut listing {
                if path.canonicalize().is_ok_and(|real| self.being_written.contains(&real)) {
                    *state = State::BeingWritten;
                }
            }
        }
        listing
    }

    /// Returns early if something has happened since the last listing began.
    pub(super) fn wait(&mut self, longest: Duration) {
        let deadline = Instant::now() + longest;
        while !self.has_events
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            let mut ready = [PollFd::new(self.inotify.as_fd(), PollFlags::POLLIN)];
            if poll(&mut ready, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX)) == Ok(0) {
                return;
            }
            self.drain();
        }
    }

    fn drain(&mut self) {
        while let Ok(events) = self.inotify.read_events() {
            for event in events {
                self.has_events |= event.mask != Flags::IN_MODIFY;
                if event.mask.contains(Flags::IN_Q_OVERFLOW) {
                    self.being_written.clear();
                }
                let (Some(folder), Some(name)) = (self.folders.get(&event.wd), event.name) else { continue };
                let path = folder.join(name);
                if event.mask.intersects(Flags::IN_CLOSE_WRITE | Flags::IN_DELETE | Flags::IN_MOVE) {
                    self.being_written.remove(&path);
                } else if !self.being_written.contains(&path) && starts_a_write(event.mask, &path) {
                    self.being_written.insert(path);
                }
            }
        }
    }
}

/// Making a link and setting a file's time raise the same events, but no close follows them.
fn starts_a_write(event: Flags, path: &Path) -> bool {
    event.intersects(Flags::IN_CREATE | Flags::IN_MODIFY)
        && path.symlink_metadata().is_ok_and(|file| {
            let written_last = (file.mtime(), file.mtime_nsec()) == (file.ctime(), file.ctime_nsec());
            file.is_file() && (file.len() == 0 || (event == Flags::IN_MODIFY && written_last))
        })
}

impl Observer for Watcher {
    fn folder(&mut self, path: &Path) {
        let Ok(real) = path.canonicalize() else { return };
        match self.inotify.add_watch(&real, WATCHED) {
            Ok(watch) => {
                self.folders.insert(watch, real);
                self.in_use.insert(watch);
            }
            Err(nix::Error::ENOSPC) if !self.warned => {
                self.warned = true;
                tracing::warn!(
                    "manifest changes will be noticed late; raise the sysctl fs.inotify.max_user_watches"
                );
            }
            // The listing reports a folder that cannot be read.
            Err(_) => {}
        }
    }

    fn link(&mut self, path: &Path) {
        for end in [std::path::absolute(path), path.canonicalize()].into_iter().flatten() {
            if let Some(parent) = end.parent() {
                self.folder(parent);
            }
        }
    }
}
