//! The files that the benchmark writes, after each of its steps.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::report::{Report, Section};

const END: &str = "<!-- end -->";

#[derive(clap::Args)]
pub struct Output {
    /// Also write the figures to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the tables into DIR/performance.md, at its marks, and the charts to DIR/charts
    #[arg(long, value_name = "DIR")]
    publish: Option<PathBuf>,
}

impl Output {
    pub fn save(&self, report: &Report) -> Result<()> {
        if let Some(file) = &self.json {
            write(file, &(serde_json::to_string_pretty(report)? + "\n"))?;
        }
        let Some(folder) = &self.publish else { return Ok(()) };
        let (page, charts) = (folder.join("performance.md"), folder.join("charts"));
        fs::create_dir_all(&charts).with_context(|| format!("cannot create {}", charts.display()))?;
        let old = if page.exists() { fs::read_to_string(&page)? } else { String::new() };
        write(&page, &report.sections().iter().fold(old, insert))?;
        report.comparison.charts().iter().try_for_each(|(name, svg)| write(&charts.join(name), svg))
    }
}

fn write(file: &Path, text: &str) -> Result<()> {
    fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))
}

/// A section that has no mark yet goes at the end.
fn insert(page: String, Section { name, text }: &Section) -> String {
    let mark = format!("<!-- bench: {name} -->");
    match page.split_once(&mark).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1))) {
        Some((before, after)) => format!("{before}{mark}\n{text}\n{END}{after}"),
        None => format!("{page}\n{mark}\n{text}\n{END}\n"),
    }
}

#[test]
fn a_section_replaces_only_its_own_last_text() {
    let section = |name, text: &str| Section::new(name, text.into());
    let page = [section("a", "old\n"), section("b", "kept\n")].iter().fold("Prose\n".into(), insert);
    assert_eq!(insert(page.clone(), &section("a", "new\n")), page.replace("old", "new"));
}
