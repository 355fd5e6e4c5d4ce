//! Real kube-proxy and Tidegate on one API server must look the same to every client.

mod controller_manager;
mod exceptions;
mod health;
mod moving;
mod older;
mod older_ports;
mod random;
mod traffic;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tidegate_lab::Xdp;
use tidegate_scenarios::{Story, Twins};

#[test]
fn stories_end_alike() -> Result<()> {
    let mut twins = Twins::new(Xdp::Off)?;
    let (mut told, mut failures) = (0, String::new());
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("cases"))? {
        let file = entry?.path();
        let story = Story::parse(&fs::read_to_string(&file)?).with_context(|| file.display().to_string())?;
        if story.suits_kube_proxy() {
            told += 1;
            if let Err(error) = twins.tell(&story, traffic::compare) {
                failures += &format!("\n{}: {error:#}", file.display());
            }
        }
    }
    ensure!(told > 0, "there is no story that suits kube-proxy");
    ensure!(failures.is_empty(), "{failures}");
    Ok(())
}
