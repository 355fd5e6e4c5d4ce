//! `install-cni` and `remove-cni`, on folders as nodes have them.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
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

/// What thin Multus does at each start: its file gets a copy of the first one that has another name.
fn start_multus(folders: &Folders, name: &str) -> Result<()> {
    let is_other = |file: &PathBuf| {
        !file.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"00-multus.conf")
    };
    let (_, text) = folders.contents()?.into_iter().find(|(file, _)| is_other(file)).unwrap_or_default();
    let mut own = json!({"cniVersion": "0.3.1", "name": "multus", "type": "multus"});
    own["delegates"] = json!([serde_json::from_str::<Value>(&text)?]);
    if name.ends_with("list") {
        own = json!({"cniVersion": "1.0.0", "name": "multus", "plugins": [own]});
    }
    Ok(fs::write(folders.file(name), format!("{own:#}"))?)
}

#[test]
fn multus_and_the_gate_do_not_copy_each_other() -> Result<()> {
    for own in ["00-multus.conf", "00-multus.conflist"] {
        for (other, gate_is_first) in [
            (("10-a.conflist", LIST), false),
            (("10-a.conflist", LIST), true),
            (("10-a.conf", SINGLE), false),
            (("10-a.conf", SINGLE), true),
        ] {
            let folders = Folders::with(&[other])?;
            let count = |word: &str| anyhow::Ok(fs::read_to_string(folders.file(own))?.matches(word).count());
            if gate_is_first {
                output_of(&mut folders.command("install-cni")?)?;
            }
            for _ in 0..2 {
                start_multus(&folders, own)?;
                output_of(&mut folders.command("install-cni")?)?;
                assert_eq!((count("stateDir")?, count("delegates")?), (1, 1), "{:#?}", folders.contents());
            }
            output_of(&mut folders.command("remove-cni")?)?;
            assert!(!format!("{:?}", folders.contents()?.values()).to_lowercase().contains("tidegate"));
            assert_eq!(folders.contents()?.len(), 2);
        }
    }
    Ok(())
}

#[test]
fn what_the_first_release_nested_in_multus_is_undone() -> Result<()> {
    let folders = Folders::with(&[("10-a.conflist", LIST)])?;
    let (own, stand_in) = (folders.file("00-multus.conf"), folders.file("00-multus-tidegate.conflist"));
    let read = || anyhow::Ok(serde_json::from_slice::<Value>(&fs::read(&own)?)?);
    start_multus(&folders, "00-multus.conf")?;
    let clean = read()?;
    for _ in 0..3 {
        let plugins = json!([read()?, {"type": "tidegate"}]);
        fs::write(
            &stand_in,
            json!({"cniVersion": "0.3.1", "copiedByTidegate": true, "plugins": plugins}).to_string(),
        )?;
        start_multus(&folders, "00-multus.conf")?;
    }
    output_of(&mut folders.command("install-cni")?)?;
    assert_eq!(read()?["delegates"][0]["plugins"][0]["type"], "ptp");
    assert!(!stand_in.exists());
    output_of(&mut folders.command("remove-cni")?)?;
    assert_eq!(read()?, clean);
    Ok(())
}

#[test]
fn thick_multus_is_not_left_with_a_stand_in() -> Result<()> {
    let shim = |file| json!({"cniVersion": "0.3.1", "type": "multus-shim", "clusterNetwork": format!("/host/{file}")});
    for command in ["install-cni", "remove-cni"] {
        let folders = Folders::with(&[("10-a.conf", SINGLE)])?;
        output_of(&mut folders.command("install-cni")?)?;
        fs::write(folders.file("00-multus.conf"), shim("10-a-tidegate.conflist").to_string())?;
        output_of(&mut folders.command(command)?)?;
        assert_eq!(fs::read_to_string(folders.file("00-multus.conf"))?, shim("10-a.conf").to_string());
        assert!(!format!("{:?}", folders.contents()?).contains("10-a-tidegate"));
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
