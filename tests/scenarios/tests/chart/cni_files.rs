//! `install-cni` and `remove-cni`, on folders as nodes have them.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;
use tidegate_lab::{Daemon, Netns, eventually, output_of, tidegate_binary};

const LIST: &str = r#"{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp"}]}"#;
const SINGLE: &str = r#"{"cniVersion": "0.3.1", "name": "pods", "type": "bridge"}"#;

struct Folders(TempDir, Netns);

impl Folders {
    fn with(files: &[(&str, &str)]) -> Result<Self> {
        let folders = Self(tempfile::tempdir()?, Netns::new()?);
        ["conf", "bin"].iter().try_for_each(|name| fs::create_dir(folders.0.path().join(name)))?;
        files.iter().try_for_each(|(name, text)| fs::write(folders.file(name), text))?;
        Ok(folders)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join("conf").join(name)
    }

    fn command(&self, line: &str) -> Result<Command> {
        let mut command = self.1.command(tidegate_binary()?);
        command.args(line.split(' ')).args(["--conf-dir=conf", "--bin-dir=bin"]).current_dir(&self.0);
        Ok(command)
    }

    fn contents(&self) -> Result<BTreeMap<PathBuf, String>> {
        let files = fs::read_dir(self.file(""))?.flatten().map(|entry| entry.path());
        files.map(|file| Ok((file.clone(), fs::read_to_string(file)?))).collect()
    }

    /// The plugins of the file that a runtime would take.
    fn chain(&self) -> Result<String> {
        let first = self.contents()?.into_iter().find(|(file, _)| file.extension().is_some());
        let list: Value = serde_json::from_str(&first.unwrap_or_default().1)?;
        let plugins = list["plugins"].as_array().into_iter().flatten();
        Ok(plugins.filter_map(|plugin| plugin["type"].as_str()).collect::<Vec<_>>().join(" "))
    }
}

#[test]
fn the_first_configuration_is_gated_and_removal_leaves_no_trace() -> Result<()> {
    for (files, chain) in [
        ([("10-a.conflist", LIST), ("20-b.conflist", LIST)], "ptp tidegate"),
        ([("10-a.conf", SINGLE), ("20-b.conflist", LIST)], "bridge tidegate"),
        ([("10-a.json", SINGLE), ("20-tidegate.conflist", LIST)], "bridge tidegate"),
    ] {
        let folders = Folders::with(&files)?;
        fs::set_permissions(folders.file(files[0].0), Permissions::from_mode(0o600))?;
        let before = folders.contents()?;
        let reader = fs::File::open(folders.file(files[0].0))?;
        for _ in 0..2 {
            output_of(&mut folders.command("install-cni")?)?;
            assert_eq!(folders.chain()?, chain);
        }
        assert_eq!(std::io::read_to_string(reader)?, files[0].1, "it was written in place");
        let (first, _) = folders.contents()?.pop_first().unwrap_or_default();
        assert_eq!(fs::metadata(first)?.permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_to_string(folders.file(files[1].0))?, LIST);
        output_of(Command::new(folders.0.path().join("bin/tidegate")).arg("--version"))?;

        output_of(&mut folders.command("remove-cni")?)?;
        assert_eq!(folders.contents()?, before);
        assert_eq!(fs::read_dir(folders.0.path().join("bin"))?.count(), 0);
    }
    Ok(())
}

#[test]
fn a_broken_configuration_is_named_and_left_alone() -> Result<()> {
    let folders = Folders::with(&[("10-a.conflist", &LIST[..30]), ("20-b.conflist", LIST)])?;
    let before = folders.contents()?;
    let error = output_of(&mut folders.command("install-cni")?).unwrap_err().to_string();
    assert!(error.contains("10-a.conflist") && error.contains("line 1 column 30"), "{error}");
    assert_eq!(folders.contents()?, before);
    Ok(())
}

#[test]
fn the_keeper_follows_the_network_plugin_as_it_comes_and_changes() -> Result<()> {
    let folders = Folders::with(&[])?;
    let keeper = Daemon::start(folders.command("install-cni --keep")?, &folders.0.path().join("log"))?;
    let await_chain = |wanted: &str| {
        eventually(|| {
            anyhow::ensure!(folders.chain()? == wanted, "{:?}", folders.contents());
            Ok(())
        })
    };
    fs::write(folders.file("10-a.conf"), SINGLE)?;
    await_chain("bridge tidegate")?;
    fs::write(folders.file("10-a.conf"), SINGLE.replace("bridge", "other"))?;
    await_chain("other tidegate")?;

    fs::write(folders.0.path().join("elsewhere"), LIST)?;
    symlink("../elsewhere", folders.file("20-b.conflist"))?;
    fs::remove_file(folders.file("10-a.conf"))?;
    await_chain("ptp tidegate")?;
    assert!(folders.file("20-b.conflist").is_symlink());

    assert!(keeper.stop()?.success());
    assert_eq!(folders.chain()?, "ptp tidegate");
    Ok(())
}
