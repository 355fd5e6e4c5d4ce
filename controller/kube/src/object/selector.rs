//! Label selectors.

use std::collections::BTreeMap;

use serde::Deserialize;
use tidegate_core::model::{Operator, Requirement, Selector, Text};

use super::decode::Fault;
use super::field::is_dns_name;
use super::scope::Origin;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct LabelSelector {
    match_labels: BTreeMap<String, String>,
    match_expressions: Vec<Expression>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Expression {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl LabelSelector {
    pub(super) fn convert(&self, field: &str, origin: Origin) -> Result<Selector, Fault> {
        // Servers still hold selectors from before they checked the spelling of labels.
        let check =
            |key, values| if origin == Origin::Manifest { check_spelling(key, values) } else { Ok(()) };
        let mut requirements = Vec::with_capacity(self.match_labels.len() + self.match_expressions.len());
        for (key, value) in &self.match_labels {
            check(key, std::slice::from_ref(value))
                .map_err(|reason| Fault::new(format!("{field}.matchLabels"), reason))?;
            requirements.push(Requirement { key: key.into(), operator: Operator::In(vec![value.into()]) });
        }
        for (index, Expression { key, operator, values }) in self.match_expressions.iter().enumerate() {
            let fault = |part, reason| Fault::new(format!("{field}.matchExpressions[{index}]{part}"), reason);
            check(key, values).map_err(|reason| fault("", reason))?;
            let texts = values.iter().map(Text::new).collect();
            let operator = match (operator.as_str(), values.is_empty()) {
                ("In", false) => Operator::In(texts),
                ("NotIn", false) => Operator::NotIn(texts),
                ("Exists", true) => Operator::Exists,
                ("DoesNotExist", true) => Operator::DoesNotExist,
                ("In" | "NotIn", _) => {
                    return Err(fault(".values", format!("{operator} needs at least one value")));
                }
                ("Exists" | "DoesNotExist", _) => {
                    return Err(fault(".values", format!("{operator} takes no values")));
                }
                _ => {
                    let reason = format!("{operator:?} is not one of In, NotIn, Exists, DoesNotExist");
                    return Err(fault(".operator", reason));
                }
            };
            requirements.push(Requirement { key: key.into(), operator });
        }
        Ok(Selector(requirements))
    }
}

pub fn check_spelling(key: &str, values: &[String]) -> Result<(), String> {
    let is_key = match key.split_once('/') {
        Some((prefix, name)) => is_dns_name(prefix) && is_label_word(name),
        None => is_label_word(key),
    };
    if !is_key {
        return Err(format!("{key:?} is not a valid label key"));
    }
    match values.iter().find(|value| !value.is_empty() && !is_label_word(value)) {
        Some(value) => Err(format!("{value:?} is not a valid label value")),
        None => Ok(()),
    }
}

fn is_label_word(text: &str) -> bool {
    const PUNCTUATION: [char; 3] = ['-', '_', '.'];
    (1..=63).contains(&text.len())
        && text.chars().all(|character| character.is_ascii_alphanumeric() || PUNCTUATION.contains(&character))
        && text.trim_matches(PUNCTUATION) == text
}
