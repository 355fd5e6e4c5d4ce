//! Folds many failing cases into a few lines.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use crate::case::Case;

const MOST_LINES: usize = 40;

pub struct Failure {
    pub case: Case,
    pub what: String,
}

/// Fails with a list in which each line stands for every combination of its words.
pub fn ensure_none(failures: impl IntoIterator<Item = Failure>, tried: usize) -> Result<()> {
    let failures: Vec<_> = failures.into_iter().collect();
    let Some(Failure { case: first, .. }) = failures.first() else { return Ok(()) };
    let row = |failure: &Failure| [&failure.case.words()[..], std::slice::from_ref(&failure.what)].concat();
    let rows = [4, 2, 1, 3, 0].into_iter().fold(failures.iter().map(row).collect(), merge_column);
    let line = |row: &Vec<String>| format!("\n    {}: {}", row[..5].join(" "), row[5]);
    let mut lines: String = rows.iter().take(MOST_LINES).map(line).collect();
    if rows.len() > MOST_LINES {
        lines += &format!("\n    and {} more lines", rows.len() - MOST_LINES);
    }
    bail!(
        "{} of {tried} cases fail, such as {} to {}{lines}",
        failures.len(),
        first.client.name,
        first.target
    )
}

/// Joins the rows that differ in this column alone.
fn merge_column(rows: Vec<Vec<String>>, column: usize) -> Vec<Vec<String>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for mut row in rows {
        let word = std::mem::take(&mut row[column]);
        groups.entry(row).or_default().push(word);
    }
    let join = |(mut row, mut words): (Vec<String>, Vec<String>)| {
        words.sort();
        row[column] = words.join("|");
        row
    };
    groups.into_iter().map(join).collect()
}
