//! `tidegate cleanup`. It removes only what has one of our names, since the folders may be shared.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use tidegate_api::{Client, SOCKET, command};
use tidegate_datapath::WriterLock;
use tidegate_datapath::bpf::{self, Hooks};
use tidegate_datapath::host::{Role, ServiceRoutes, Switch, survey, untracked};
use tidegate_kube::in_force;

use super::output::print;
use crate::config::Folders;
use crate::snapshot;
use crate::{agent, history};

pub fn run(Folders { pin_dir, state_dir }: &Folders) -> Result<()> {
    bpf::check_privileges()?;
    if !pin_dir.exists() {
        let answer = Client::new(state_dir).ask(&command::Status {});
        ensure!(
            answer.is_err(),
            "an agent is running in {}: stop it, and pass its --pin-dir",
            state_dir.display()
        );
        // Unmounting bpffs takes the pins, and leaves the routes. A reboot leaves the snapshot.
        restore_stack()?;
        return match remove_state(state_dir)? {
            0 => print(format_args!("nothing to remove: {} does not exist\n", pin_dir.display())),
            files => print(format_args!("removed {files} files\n")),
        };
    }
    bpf::prepare_pin_dir(pin_dir)?;
    let _lock = WriterLock::try_take(pin_dir)?
        .with_context(|| format!("an agent is running on {}: stop it first", pin_dir.display()))?;

    // First, since without the hook on `lo` they lead nowhere.
    restore_stack()?;
    let hooks = Hooks::new(pin_dir);
    let attached = hooks.list()?;
    for &(index, hook) in &attached {
        hooks.detach(index, hook).with_context(|| format!("cannot unhook interface {}", index.id))?;
    }
    hooks.narrow_qdiscs().iter().try_for_each(|reason| print(format_args!("{reason}\n")))?;
    for (index, note) in hooks.added_qdiscs() {
        let removed = survey::remove_empty_clsact(index);
        removed.with_context(|| format!("cannot remove the clsact qdisc of interface {}", index.id))?;
        fs::remove_dir(note)?;
    }
    restore_sysctls(pin_dir)?;
    agent::remove_notes(pin_dir)?;
    let mut maps = 0;
    for name in bpf::map_names() {
        maps += usize::from(remove(&pin_dir.join(name))?);
    }
    bpf::remove_records(pin_dir).context("cannot remove the records about the maps")?;
    let files = remove_state(state_dir)?;
    for folder in [hooks.folder(), pin_dir] {
        // One that holds other files, or is a mount point, stays.
        let _ = fs::remove_dir(folder);
    }
    print(format_args!("removed {} hooks, {maps} maps and {files} files\n", attached.len()))
}

pub fn run_and_stay(folders: &Folders) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(super::until_stopped(async {
        run(folders)?;
        std::future::pending().await
    }))
}

fn restore_stack() -> Result<()> {
    ServiceRoutes::remove_all().context("cannot remove the routes of Service addresses")?;
    untracked::remove_rule().context("cannot remove the nftables table `inet tidegate`")
}

/// Pods need forwarding with or without Tidegate, and their CNI found it on.
fn restore_sysctls(pin_dir: &Path) -> Result<()> {
    let has_pods = survey::topology(&[])?.devices.values().any(|device| device.role == Role::Pod);
    for switch in Switch::ALL {
        let stays_on = has_pods && switch != Switch::ACCEPT_LOCAL;
        if switch.release(pin_dir, !stays_on)? && stays_on {
            print(format_args!("{} stays on, since this node has pods\n", switch.name))?;
        }
    }
    Ok(())
}

/// Returns how many files there were.
fn remove_state(state_dir: &Path) -> Result<usize> {
    let files = snapshot::file::files(state_dir).into_iter().chain([state_dir.join(SOCKET)]);
    let removed = files
        .chain(in_force::files(state_dir))
        .chain(history::file::files(state_dir))
        .map(|file| remove(&file).map(usize::from))
        .sum();
    // It stays if it holds other files, or is a mount point.
    let _ = fs::remove_dir(state_dir);
    removed
}

/// Returns whether the file was there.
fn remove(file: &Path) -> Result<bool> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|()| true).with_context(|| format!("cannot remove {}", file.display())),
    }
}
