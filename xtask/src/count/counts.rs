//! Instruction counts as text, and how they stand to earlier ones.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

const MOST_GROWTH_PERCENT: u64 = 5;
const HEADING: &str = "# Instructions for one packet, by `cargo xtask count --record` on Linux ";

#[derive(Default)]
pub struct Counts {
    kernel: String,
    rows: Vec<(String, u64)>,
}

impl Counts {
    /// Each line is a count, and then its name.
    pub fn new<'a>(kernel: String, lines: impl Iterator<Item = &'a str>) -> Result<Self> {
        let row = |line: &str| {
            let row = line.trim().split_once(' ');
            row.and_then(|(count, name)| Some((name.trim().into(), count.parse().ok()?)))
                .with_context(|| format!("`{line}` is not a count and a name"))
        };
        Ok(Self { kernel, rows: lines.map(row).collect::<Result<_>>()? })
    }

    fn of(&self, name: &str) -> Option<u64> {
        self.rows.iter().find(|row| row.0 == name).map(|row| row.1)
    }

    pub fn beside(&self, recorded: &Self) -> String {
        let line = |(name, count): &(String, u64)| {
            let (before, change) = recorded.of(name).map_or_else(Default::default, |before| {
                (before.to_string(), format!("{:+.1}%", (*count as f64 / before as f64 - 1.0) * 100.0))
            });
            format!("{count:>6} {before:>8} {change:>7}  {name}\n")
        };
        format!("   Now Recorded  Change  Packet\n{}", self.rows.iter().map(line).collect::<String>())
    }

    pub fn check(&self, recorded: &Self) -> Result<()> {
        let fault = |(name, count): &(String, u64)| match recorded.of(name) {
            None => Some(format!("{name}: not on record")),
            Some(before) => (count * 100 > before * (100 + MOST_GROWTH_PERCENT))
                .then(|| format!("{name}: {count}, over {MOST_GROWTH_PERCENT}% more than {before}")),
        };
        let lost = recorded.rows.iter().filter(|(name, _)| self.of(name).is_none());
        let lost = lost.map(|(name, _)| format!("{name}: on record, but not counted"));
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
            "the instruction counts break their record:\n  {}\nIf that is meant, run `cargo xtask count \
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
        self.rows.iter().try_for_each(|(name, count)| writeln!(out, "{count:>6}  {name}"))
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
    let recorded: Counts = counts("6.12.1", "400 XDP, busy\n1000 XDP, first")?.to_string().parse()?;
    let fault = |kernel, rows| counts(kernel, rows)?.check(&recorded);
    fault("6.12.2", "420 XDP, busy\n10 XDP, first")?;

    let grown = fault("6.12.1", "421 XDP, busy\n10 XDP, first").unwrap_err().to_string();
    assert!(grown.contains("busy") && grown.contains("--record"), "{grown}");
    assert!(!grown.contains("first") && !grown.contains("Linux"), "{grown}");
    let other = fault("6.12.2", "400 XDP, busy\n1 XDP, new").unwrap_err().to_string();
    assert!(
        ["first: on record", "new: not on record", "6.12.2"].iter().all(|it| other.contains(it)),
        "{other}"
    );
    Ok(())
}
