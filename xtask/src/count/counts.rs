//! Instruction counts as text, and how they stand to earlier ones.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

const MOST_GROWTH_PERCENT: u64 = 5;
const HEADING: &str =
    "# By `cargo xtask count --record`: the median, and the mean of the middle half. Linux ";

#[derive(Default)]
pub struct Counts {
    kernel: String,
    rows: Vec<Row>,
}

struct Row {
    median: u64,
    /// Steadier than the median, so growth is judged by it.
    mean: u64,
    name: String,
}

impl Row {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let (median, mean) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        Some(Self { median, mean, name: Vec::from_iter(words).join(" ") })
    }
}

impl Counts {
    pub fn new<'a>(kernel: String, lines: impl Iterator<Item = &'a str>) -> Result<Self> {
        let row = |line| Row::parse(line).with_context(|| format!("`{line}` is not two counts and a name"));
        Ok(Self { kernel, rows: lines.map(row).collect::<Result<_>>()? })
    }

    fn mean_of(&self, name: &str) -> Option<u64> {
        self.rows.iter().find(|row| row.name == name).map(|row| row.mean)
    }

    pub fn beside(&self, recorded: &Self) -> String {
        let line = |Row { median, mean, name }: &Row| {
            let (before, change) = recorded.mean_of(name).map_or_else(Default::default, |before| {
                (before.to_string(), format!("{:+.1}%", (*mean as f64 / before as f64 - 1.0) * 100.0))
            });
            format!("{median:>6} {mean:>6} {before:>8} {change:>7}  {name}\n")
        };
        format!("Median   Mean Recorded  Change  Packet\n{}", self.rows.iter().map(line).collect::<String>())
    }

    pub fn check(&self, recorded: &Self) -> Result<()> {
        let fault = |Row { mean, name, .. }: &Row| match recorded.mean_of(name) {
            None => Some(format!("{name}: not on record")),
            Some(before) => (mean * 100 > before * (100 + MOST_GROWTH_PERCENT))
                .then(|| format!("{name}: {mean}, over {MOST_GROWTH_PERCENT}% more than {before}")),
        };
        let lost = recorded.rows.iter().filter(|row| self.mean_of(&row.name).is_none());
        let lost = lost.map(|row| format!("{}: on record, but not counted", row.name));
        let faults = Vec::from_iter(self.rows.iter().filter_map(fault).chain(lost));
        let other_kernel = (self.kernel != recorded.kernel).then(|| {
            format!(
                "\nThe record is from Linux {}, and this guest has {}. To see the kernel's share, run \
                 `cargo xtask count` without your change.",
                recorded.kernel, self.kernel
            )
        });
        ensure!(
            faults.is_empty(),
            "the instruction counts differ from the record:\n  {}\nIf that is meant, run `cargo xtask count \
             --record` and commit the file.{}",
            faults.join("\n  "),
            other_kernel.unwrap_or_default()
        );
        Ok(())
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{HEADING}{}", self.kernel)?;
        self.rows
            .iter()
            .try_for_each(|Row { median, mean, name }| writeln!(out, "{median:>6} {mean:>6}  {name}"))
    }
}

impl FromStr for Counts {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut lines = text.lines();
        let kernel = lines.next().and_then(|line| line.strip_prefix(HEADING));
        Self::new(kernel.context("its first line names no kernel")?.into(), lines)
    }
}

#[test]
fn growth_over_five_percent_fails_and_so_does_another_set_of_rows() -> Result<()> {
    let counts = |kernel: &str, rows: &str| Counts::new(kernel.into(), rows.lines());
    let recorded: Counts = counts("6.12.1", "390 400 XDP, busy\n900 900 XDP, first")?.to_string().parse()?;
    let fault = |kernel, rows| counts(kernel, rows)?.check(&recorded);
    fault("6.12.2", "430 420 XDP, busy\n10 10 XDP, first")?;

    let grown = fault("6.12.1", "390 421 XDP, busy\n10 10 XDP, first").unwrap_err().to_string();
    assert!(grown.contains("busy") && grown.contains("--record"), "{grown}");
    assert!(!grown.contains("first") && !grown.contains("Linux"), "{grown}");
    let other = fault("6.12.2", "390 400 XDP, busy\n1 1 XDP, new").unwrap_err().to_string();
    assert!(
        ["first: on record", "new: not on record", "6.12.2"].iter().all(|it| other.contains(it)),
        "{other}"
    );
    Ok(())
}
