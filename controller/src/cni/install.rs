//! The gate's files on a node: the plugin itself, and its entry in the runtime's configuration.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::conflist::{self, PLUGIN};
use super::multus;

/// A single plugin's file cannot hold a chain. It gets a list beside it, whose name sorts just ahead.
const STAND_IN: &str = "-tidegate.conflist";
/// No runtime reads a file with this ending.
const DRAFT: &str = ".tidegate-draft";

#[derive(clap::Args)]
pub struct Folders {
    /// The runtime's folder of network configurations
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    pub conf_dir: PathBuf,

    /// The runtime's folder of plugins
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    pub bin_dir: PathBuf,
}

impl Folders {
    pub fn plugin(&self) -> PathBuf {
        self.bin_dir.join(PLUGIN)
    }

    pub fn copy_plugin(&self) -> Result<()> {
        let copy = || {
            let mut own = File::open("/proc/self/exe")?;
            replace(&self.plugin(), Permissions::from_mode(0o755), |draft| {
                Ok(io::copy(&mut own, draft).map(drop)?)
            })
        };
        copy().with_context(|| format!("cannot write {}: root must own that folder", self.plugin().display()))
    }

    /// Chains `gate` to the configuration that the runtime uses, which is the first by name, and returns its file.
    pub fn add_gate(&self, gate: &Value) -> Result<PathBuf> {
        let (stand_ins, theirs): (Vec<_>, Vec<_>) = self.files()?.into_iter().partition(|it| is_stand_in(it));
        stand_ins.iter().try_for_each(|stand_in| disown(stand_in, &theirs))?;
        let gated =
            theirs.first().map(|first| add_to(first, gate).with_context(|| first.display().to_string()));
        let gated = gated.transpose()?;
        stand_ins.iter().filter(|&file| Some(file) != gated.as_ref()).try_for_each(fs::remove_file)?;
        gated.with_context(|| self.no_configuration())
    }

    /// The file that the runtime uses, if it has a gate.
    pub(super) fn find_gate(&self) -> Result<PathBuf> {
        let first = self.files()?.into_iter().next().with_context(|| self.no_configuration())?;
        let text = fs::read_to_string(&first).with_context(|| first.display().to_string())?;
        ensure!(text.contains(&format!("{PLUGIN:?}")), "{} has no gate yet", first.display());
        Ok(first)
    }

    fn no_configuration(&self) -> String {
        format!(
            "{} has no network configuration yet. If the runtime reads another folder, as on k3s and MicroK8s, \
             name it with --conf-dir, or with the chart's `platform`",
            self.conf_dir.display()
        )
    }

    /// From every file, since the first may once have been another. One that fails does not stop the others.
    pub fn remove_gate(&self) -> Result<()> {
        let files = self.files()?;
        let remove = |file: &PathBuf| match fs::read(file) {
            _ if is_stand_in(file) => disown(file, &files).and_then(|()| Ok(fs::remove_file(file)?)),
            Ok(bytes) if String::from_utf8_lossy(&bytes).contains(PLUGIN) => edit(file, |text| {
                let text = multus::without_gate(text)?;
                if is_list(file) { conflist::without_gate(&text) } else { Ok(text) }
            }),
            _ => Ok(()),
        };
        let outcomes = files.iter().map(|file| remove(file).with_context(|| file.display().to_string()));
        outcomes.collect::<Vec<_>>().into_iter().collect()
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        let entries = match fs::read_dir(&self.conf_dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot list {}", self.conf_dir.display()))?,
        };
        let is_read = |file: &PathBuf| {
            !file.is_dir()
                && file.extension().is_some_and(|it| it == "conflist" || it == "conf" || it == "json")
        };
        let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_read).collect();
        files.sort();
        Ok(files)
    }
}

fn is_list(file: &Path) -> bool {
    file.extension().is_some_and(|ending| ending == "conflist")
}

fn is_stand_in(file: &Path) -> bool {
    let text = file.to_string_lossy();
    // The single plugin's file may have gone, so the content tells ours from a namesake.
    text.ends_with(STAND_IN) && fs::read_to_string(file).is_ok_and(|text| text.contains(conflist::COPY_MARK))
}

/// Thick Multus names the file that was first when it started, and reads it for each pod. If that is a stand-in,
/// which may go, it gets the plugin's own file.
fn disown(stand_in: &Path, files: &[PathBuf]) -> Result<()> {
    let stem = stand_in.to_string_lossy().replace(STAND_IN, "");
    let Some(own) = files.iter().find(|file| !is_list(file) && file.with_extension("") == Path::new(&stem))
    else {
        return Ok(());
    };
    let [old, new] =
        [stand_in, own].map(|file| format!("/{}\"", file.file_name().unwrap_or_default().display()));
    let names_it = |file: &&PathBuf| fs::read_to_string(file).is_ok_and(|text| text.contains(&old));
    files.iter().filter(names_it).try_for_each(|file| edit(file, |text| Ok(text.replace(&old, &new))))
}

fn add_to(file: &Path, gate: &Value) -> Result<PathBuf> {
    if is_list(file) {
        // Multus may have copied a gate along with its delegate.
        return edit(file, |text| conflist::with_gate(&multus::without_gate(text)?, gate))
            .map(|()| file.into());
    }
    if file.ends_with(multus::FILE) && multus::has_copy(&fs::read_to_string(file)?) {
        return edit(file, |text| multus::with_gate(text, gate)).map(|()| file.into());
    }
    let mut stand_in = file.with_extension("").into_os_string();
    stand_in.push(STAND_IN);
    let old = fs::read_to_string(&stand_in).ok();
    let list =
        conflist::with_gate(&conflist::stand_in_for(&fs::read_to_string(file)?, old.as_deref())?, gate)?;
    if old.as_ref() != Some(&list) {
        let permissions = fs::metadata(file)?.permissions();
        replace(stand_in.as_ref(), permissions, |draft| Ok(draft.write_all(list.as_bytes())?))?;
    }
    Ok(stand_in.into())
}

fn edit(file: &Path, change: impl FnOnce(&str) -> Result<String>) -> Result<()> {
    let file = file.canonicalize()?;
    let old = fs::read_to_string(&file)?;
    let new = change(&old)?;
    if new == old {
        return Ok(());
    }
    replace(&file, fs::metadata(&file)?.permissions(), |draft| {
        draft.write_all(new.as_bytes())?;
        draft.sync_all()?;
        ensure!(fs::read_to_string(&file)? == old, "its owner is writing it");
        Ok(())
    })
}

/// A reader, or a power cut, finds the old file or the new one.
fn replace(file: &Path, permissions: Permissions, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let path = file.with_file_name(DRAFT);
    let write = || {
        let mut draft = File::create(&path)?;
        draft.set_permissions(permissions)?;
        fill(&mut draft)?;
        draft.sync_all()?;
        // A program that is open for writing cannot be run.
        drop(draft);
        Ok(fs::rename(&path, file)?)
    };
    write().inspect_err(|_: &anyhow::Error| drop(fs::remove_file(&path)))
}
