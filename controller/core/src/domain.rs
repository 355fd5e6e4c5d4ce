//! Domain names, and the patterns that rules match them by.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr as Text;
use tidegate_common::NetworkKey;
use tidegate_common::dns::{Name, Patterns};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {reason}")]
#[non_exhaustive]
pub struct BadDomainName {
    text: String,
    reason: String,
}

impl BadDomainName {
    fn new(text: &str, reason: impl Into<String>) -> Self {
        Self { text: text.chars().take(Name::LONGEST + 3).collect(), reason: reason.into() }
    }
}

/// One that a pod can ask for: printable ASCII in lower case, with no dot at its end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DomainName(Text);

impl DomainName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn patterns(&self) -> Patterns {
        Patterns::of(&Name::new(&self.0).expect("it was checked when it was made"))
    }

    /// The keys of the patterns that match it, from the most specific on.
    pub(crate) fn keys(&self) -> Vec<NetworkKey> {
        self.patterns().keys().collect()
    }
}

impl FromStr for DomainName {
    type Err = BadDomainName;

    fn from_str(text: &str) -> Result<Self, BadDomainName> {
        let reason = "is no domain name: that has at most 253 ASCII characters, in labels of 1 to 63";
        Ok(Self(Name::new(text).ok_or_else(|| BadDomainName::new(text, reason))?.as_str().into()))
    }
}

impl TryFrom<String> for DomainName {
    type Error = BadDomainName;

    fn try_from(text: String) -> Result<Self, BadDomainName> {
        text.parse()
    }
}

impl From<DomainName> for String {
    fn from(name: DomainName) -> Self {
        name.0.into()
    }
}

impl fmt::Display for DomainName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// An item of `domainNames`: a name, or `*.` and a name for all that lie below it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DomainPattern(DomainName);

impl DomainPattern {
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    pub(crate) fn matches(&self, name: &DomainName) -> bool {
        self.keys().first().is_some_and(|own| name.keys().contains(own))
    }

    /// Its own key, and then those of the wildcards that cover it.
    pub(crate) fn keys(&self) -> Vec<NetworkKey> {
        // The star counts as a label, so its parents are the wildcard itself and the wider ones.
        self.0.keys().into_iter().skip(self.as_str().starts_with('*').into()).collect()
    }
}

impl FromStr for DomainPattern {
    type Err = BadDomainName;

    fn from_str(text: &str) -> Result<Self, BadDomainName> {
        let name: DomainName = text.parse()?;
        let below = name.as_str().strip_prefix("*.");
        let labels = Vec::from_iter(below.unwrap_or(name.as_str()).split('.'));
        let is_plain = |label: &&str| {
            label.trim_end_matches(['-', '_']) == *label
                && !label.starts_with('-')
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
                || *label == "_"
        };
        let reason = match labels.iter().find(|label| !is_plain(label)) {
            Some(label) if label.contains('*') => "may have a `*` only as its whole first label".into(),
            Some(label) => format!(
                "has the label {label:?}, which is not letters and digits with `-` or `_` between them"
            ),
            None if labels.len() < 2 => "needs at least two labels, not counting a `*`".into(),
            None if below.is_some() && labels.len() > Patterns::DEEPEST => {
                format!("has more than {} labels after its `*`", Patterns::DEEPEST)
            }
            None => return Ok(Self(name)),
        };
        Err(BadDomainName::new(text, reason))
    }
}
