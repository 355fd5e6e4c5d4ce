//! Plays every file in `cases/` in memory, in the lab with XDP, and in the lab with tc alone.

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow};
use libtest_mimic::{Arguments, Trial};
use tidegate_lab::Xdp;
use tidegate_scenarios::{Lab, Story, memory};

/// Starts at its first story, and serves one at a time.
struct SharedLab {
    xdp: Xdp,
    lab: Mutex<Option<Result<Lab>>>,
}

impl SharedLab {
    fn tell(&self, story: &Story) -> Result<()> {
        let mut lab = self.lab.lock().map_err(|_| anyhow!("an earlier test panicked in this lab"))?;
        match lab.get_or_insert_with(|| Lab::with_api_server(self.xdp)) {
            Ok(lab) => lab.tell(story),
            Err(error) => Err(anyhow!("the lab did not start: {error:#}")),
        }
    }
}

fn trial(name: String, file: &Path, tell: impl FnOnce(&Story) -> Result<()> + Send + 'static) -> Trial {
    let file = file.to_owned();
    let run = move || tell(&Story::parse(&fs::read_to_string(file)?)?);
    Trial::test(name, || run().map_err(|error| format!("{error:#}").into()))
}

fn main() -> Result<ExitCode> {
    let folder = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("cases"))?;
    let mut files = folder.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();

    let labs = [("xdp", Xdp::Native), ("tc", Xdp::Off)];
    let labs = labs.map(|(mode, xdp)| (mode, Arc::new(SharedLab { xdp, lab: Mutex::default() })));
    let mut trials = Vec::new();
    for file in &files {
        let name = file.file_stem().context("a case has no name")?.display();
        trials.push(trial(format!("memory::{name}"), file, memory::tell));
        for (mode, lab) in labs.clone() {
            trials.push(trial(format!("{mode}::{name}"), file, move |story| lab.tell(story)));
        }
    }
    Ok(libtest_mimic::run(&Arguments::from_args(), trials).exit_code())
}
