//! One scrape of a Prometheus endpoint.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

#[derive(Clone, Debug)]
pub struct Metrics(Vec<Sample>);

#[derive(Clone, Debug)]
struct Sample {
    name: String,
    labels: BTreeMap<String, String>,
    value: f64,
}

impl Metrics {
    pub fn parse(text: &str) -> Result<Self> {
        let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        let samples = lines.map(|line| {
            let (series, value) = line.rsplit_once(' ').with_context(|| format!("{line:?} has no value"))?;
            let (name, labels) = split_series(series);
            Ok(Sample { name: name.into(), labels, value: value.parse()? })
        });
        samples.collect::<Result<_>>().map(Self)
    }

    /// Adds up the series that a selector such as `name` or `name{label="value"}` matches. There must be one.
    pub fn sum(&self, selector: &str) -> Result<u64> {
        Ok(self.select(selector)?.iter().map(|sample| sample.value as u64).sum())
    }

    /// Like [`Self::sum`], for each value of `label`.
    pub fn by(&self, label: &str, selector: &str) -> Result<BTreeMap<String, u64>> {
        let mut sums = BTreeMap::new();
        for sample in self.select(selector)? {
            let value = sample.labels.get(label).with_context(|| format!("{selector} has no {label}"))?;
            *sums.entry(value.clone()).or_default() += sample.value as u64;
        }
        Ok(sums)
    }

    fn select(&self, selector: &str) -> Result<Vec<&Sample>> {
        let (name, labels) = split_series(selector);
        let has_labels =
            |sample: &Sample| labels.iter().all(|(key, value)| sample.labels.get(key) == Some(value));
        let samples: Vec<_> =
            self.0.iter().filter(|sample| sample.name == name && has_labels(sample)).collect();
        ensure!(!samples.is_empty(), "no series matches {selector}");
        Ok(samples)
    }
}

fn split_series(series: &str) -> (&str, BTreeMap<String, String>) {
    let (name, labels) = series.split_once('{').unwrap_or((series, ""));
    let pairs = labels.trim_end_matches("\"}").split("\",").filter_map(|pair| pair.split_once("=\""));
    (name, pairs.map(|(key, value)| (key.into(), value.into())).collect())
}
