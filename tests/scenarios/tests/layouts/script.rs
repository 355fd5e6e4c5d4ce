//! Runs a step's lines in one namespace, with as few processes as it can.

use std::path::Path;

use anyhow::{Context, Result};
use tidegate_lab::address::{Range, in_family};
use tidegate_lab::{Family, Netns, output_for};

pub struct Shell<'a> {
    pub netns: &'a Netns,
    pub families: &'a [Family],
    /// The working folder.
    pub folder: &'a Path,
}

struct Line<'a> {
    tool: &'a str,
    families: &'static [Family],
    arguments: &'a str,
}

impl<'a> Line<'a> {
    fn parse(text: &'a str) -> Self {
        let (word, arguments) = text.split_once(' ').unwrap_or((text, ""));
        let (tool, families): (_, &[_]) = match word {
            "ip+" | "iptables+" => (word.trim_end_matches('+'), &Family::ALL),
            "ip6" => ("ip", &[Family::V6]),
            "ip6tables" => ("iptables", &[Family::V6]),
            _ => (word, &[Family::V4]),
        };
        Self { tool, families, arguments }
    }
}

impl Shell<'_> {
    pub fn run(&self, script: &str) -> Result<()> {
        let lines = script.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        let lines: Vec<_> = lines.map(Line::parse).collect();
        for batch in lines.chunk_by(|a, b| a.tool == b.tool) {
            for &family in self.families {
                let lines = batch.iter().filter(|line| line.families.contains(&family));
                let lines: Vec<_> = lines.map(|line| translate(line.arguments, family)).collect();
                if !lines.is_empty() {
                    self.run_batch(batch[0].tool, family, &lines).with_context(|| lines.join("\n"))?;
                }
            }
        }
        Ok(())
    }

    fn run_batch(&self, tool: &str, family: Family, lines: &[String]) -> Result<()> {
        match (tool, family) {
            ("ip", Family::V4) => self.feed("ip", &["-batch", "-"], &lines.join("\n")),
            ("ip", Family::V6) => {
                // Otherwise an address is tentative until a kernel worker has run, and no route can name it.
                let at_once = |line: &String| match line.starts_with("address add ") {
                    true => format!("{line} nodad\n"),
                    false => format!("{line}\n"),
                };
                self.feed("ip", &["-6", "-batch", "-"], &lines.iter().map(at_once).collect::<String>())
            }
            ("iptables", Family::V4) => self.feed("iptables-legacy-restore", &["-n"], &tables(lines)),
            ("iptables", Family::V6) => self.feed("ip6tables-legacy-restore", &["-n"], &tables(lines)),
            ("sysctl", _) => lines.iter().try_for_each(|line| {
                let (key, value) = line.split_once('=').context("a setting has no value")?;
                self.netns.sysctl(key, value)
            }),
            _ => self.feed(
                "sh",
                &["-e"],
                &lines.iter().map(|line| format!("{tool} {line}\n")).collect::<String>(),
            ),
        }
    }

    fn feed(&self, program: &str, arguments: &[&str], input: &str) -> Result<()> {
        let mut command = self.netns.command(program);
        command.args(arguments).current_dir(self.folder).env("XTABLES_LOCKFILE", "xtables.lock");
        output_for(&mut command, &format!("{input}\n")).map(drop)
    }
}

/// What `iptables-restore` reads.
fn tables(lines: &[String]) -> String {
    let table = |line: &String| {
        let named = line.strip_prefix("-t ").and_then(|rest| rest.split_once(' '));
        let (table, rule) = named.unwrap_or(("filter", line));
        format!("*{table}\n{rule}\nCOMMIT\n")
    };
    lines.iter().map(table).collect()
}

/// Replaces each IPv4 address and range with its twin.
fn translate(line: &str, family: Family) -> String {
    let twin = |word: &str| match word.split_once('/') {
        Some((network, length)) => Some(Range(network.parse().ok()?, length.parse().ok()?).cidr(family)),
        None => Some(in_family(family, word.parse().ok()?).to_string()),
    };
    line.split(' ').map(|word| twin(word).unwrap_or_else(|| word.into())).collect::<Vec<_>>().join(" ")
}
