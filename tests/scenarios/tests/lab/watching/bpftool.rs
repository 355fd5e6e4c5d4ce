//! docs/bpftool.md, against node `a`.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use tidegate_common::DropReason;
use tidegate_lab::address::Node;
use tidegate_lab::output_of;
use tidegate_scenarios::Lab;

use super::read;

const PAGE: &str = "docs/bpftool.md";

pub fn the_page_has_each_map(lab: &Lab) -> Result<()> {
    let page = read(PAGE)?;
    let section = page.split("\n## ").find(|it| it.starts_with("The maps")).context("no table of maps")?;
    let first_cells = section.lines().filter_map(|line| line.strip_prefix("| `")?.split_once('`'));
    let listed: BTreeSet<String> = first_cells.map(|(name, _)| name.into()).collect();
    let entries = fs::read_dir(&lab.agent(Node::A).pin_dir)?.flatten();
    let pins = entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_file()));
    let pinned = pins.map(|entry| entry.file_name().to_string_lossy().into_owned());
    // A map may be pinned only under some flag.
    let known: BTreeSet<String> = pinned.chain(tidegate::bpf::map_names().map(String::from)).collect();
    let differing: Vec<_> = listed.symmetric_difference(&known).collect();
    ensure!(differing.is_empty(), "{PAGE} and the pins differ in {differing:?}");

    for &reason in DropReason::ALL {
        let row = format!("| {} | `{}` |", reason as u8, reason.label());
        ensure!(page.contains(&row), "{PAGE} lacks {row}");
    }
    Ok(())
}

/// The first block defines what the others use. Each of those is followed by one with its output, in which `N`
/// stands for a number above 0.
pub fn each_recipe_prints_what_the_page_shows(lab: &Lab) -> Result<()> {
    let page = read(PAGE)?.replace("/sys/fs/bpf/tidegate", &lab.agent(Node::A).pin_dir.to_string_lossy());
    let blocks: Vec<_> =
        page.split("```").skip(1).step_by(2).filter_map(|it| Some(it.split_once('\n')?.1)).collect();
    let (preamble, recipes) = blocks.split_first().context("no recipes")?;
    let (recipes, rest) = recipes.as_chunks();
    ensure!(!recipes.is_empty() && rest.is_empty(), "each recipe needs its output");
    let mut faults = Vec::new();
    for [recipe, shown] in recipes {
        let mut shell = lab.cluster.node(Node::A).netns.command("bash");
        let printed = output_of(shell.args(["-euo", "pipefail", "-c", &format!("{preamble}{recipe}")]))?;
        let (found, wanted) = (printed.split_whitespace(), shown.split_whitespace());
        let fits = |(found, wanted): (&str, &str)| {
            found == wanted || wanted == "N" && found.parse().is_ok_and(|it: u64| it > 0)
        };
        if found.clone().count() != wanted.clone().count() || !found.zip(wanted).all(fits) {
            faults.push(format!("{recipe}printed\n{printed}"));
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
