//! The manual and `--help`, against the command line itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use clap::CommandFactory;
use tidegate::cli::Cli;

use crate::checkout;

fn pages() -> BTreeMap<PathBuf, String> {
    let docs = fs::read_dir(checkout().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let files = docs.filter(|page| page.is_file()).chain([checkout().join("README.md")]);
    files.map(|file| (file.clone(), fs::read_to_string(file).unwrap())).collect()
}

/// Hidden ones too, by command.
fn flags() -> BTreeMap<String, BTreeSet<String>> {
    let longs = |command: &clap::Command| {
        command.get_arguments().filter_map(|flag| Some(format!("--{}", flag.get_long()?))).collect()
    };
    Cli::command().get_subcommands().map(|command| (command.get_name().into(), longs(command))).collect()
}

fn flags_in(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '-');
    words.filter(|word| word.strip_prefix("--").is_some_and(|name| name.starts_with(char::is_alphabetic)))
}

/// Each span in backticks, and each line of a block.
fn code_in(page: &str) -> impl Iterator<Item = &str> {
    page.split('`')
        .skip(1)
        .step_by(2)
        .flat_map(str::lines)
        .flat_map(|line| line.split([';', '#']))
        .flat_map(|it| it.split(" | "))
}

#[test]
fn every_command_has_examples_that_it_accepts() {
    for command in Cli::command().get_subcommands() {
        let name = command.get_name();
        let output = std::process::Command::new(env!("CARGO_BIN_EXE_tidegate"))
            .args([name, "--help"])
            .output()
            .unwrap();
        let help = String::from_utf8(output.stdout).unwrap();
        let (_, examples) =
            help.split_once("\nExample").unwrap_or_else(|| panic!("{name} --help has no example"));
        let lines: Vec<_> =
            examples.lines().filter_map(|line| Some(line.split_once("tidegate ")?.1)).collect();
        assert!(lines.iter().any(|line| line.starts_with(name)), "{name}: {examples}");
        for line in lines {
            let words = line.split_whitespace().take_while(|word| ![">", "|", "#"].contains(word));
            let parsed = Cli::command().try_get_matches_from(["tidegate"].into_iter().chain(words));
            assert!(parsed.is_ok(), "{line}: {}", parsed.unwrap_err());
        }
    }
}

#[test]
fn the_reference_has_every_command_and_flag() {
    let page = fs::read_to_string(checkout().join("docs/configuration.md")).unwrap();
    let (of_agent, of_others) = page.split_once("## Other commands").unwrap();
    let flags = flags();
    for (command, own) in &flags {
        let mut rows = of_others.lines().filter_map(|line| line.strip_prefix("| ")?.split_once(" | "));
        let text = match rows.find(|(names, _)| names.contains(&format!("`{command}`"))) {
            Some((_, row)) => row,
            None if command == "agent" => of_agent,
            None => panic!("docs/configuration.md lacks the command {command}"),
        };
        let mut listed: BTreeSet<_> = flags_in(text).map(String::from).collect();
        if text.contains("the agent's flags") {
            listed.extend(flags["agent"].intersection(own).cloned());
        }
        let differing: Vec<_> = listed.symmetric_difference(own).collect();
        assert!(
            differing.is_empty(),
            "docs/configuration.md and `tidegate {command}` differ in {differing:?}"
        );
    }
}

#[test]
fn no_page_speaks_of_a_flag_that_does_not_exist() {
    let (flags, pages) = (flags(), pages());
    let command_in = |code: &str| {
        let words: Vec<_> = code.split_whitespace().collect();
        let is_ours =
            |pair: &[&str]| pair[0].rsplit('/').next() == Some("tidegate") && flags.contains_key(pair[1]);
        words.windows(2).position(is_ours).map(|place| (&flags[words[place + 1]], words[place..].join(" ")))
    };
    // A flag that stands alone may be another program's, if a command line shows that.
    let all_code = || pages.values().flat_map(|page| code_in(page));
    let foreign =
        all_code().filter(|code| !code.starts_with('-') && command_in(code).is_none()).flat_map(flags_in);
    let known: BTreeSet<_> = flags.values().flatten().map(String::as_str).chain(foreign).collect();
    let mut unknown = Vec::new();
    for (file, page) in &pages {
        for code in code_in(page) {
            let is_known = |flag: &str| match command_in(code) {
                Some((own, line)) if line.contains(flag) => own.contains(flag),
                _ => known.contains(flag),
            };
            let strays = flags_in(code).filter(|flag| *flag != "--help" && !is_known(flag));
            unknown.extend(strays.map(|flag| format!("{}: {flag} in `{code}`", file.display())));
        }
    }
    assert!(unknown.is_empty(), "{unknown:#?}");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let kept = heading.trim().chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let mut broken = Vec::new();
    for (file, page) in pages() {
        let links = page.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (path, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() { file.clone() } else { file.with_file_name(path) };
            let text = fs::read_to_string(&target).unwrap_or_default();
            let mut headings = text.lines().filter(|line| line.starts_with('#'));
            let has_heading =
                wanted.is_empty() || headings.any(|it| anchor(it.trim_start_matches('#')) == wanted);
            if !target.exists() || !has_heading {
                broken.push(format!("{}: {link}", file.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
