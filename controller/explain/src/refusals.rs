//! The sentences that name what the quotas have left out.

use tidegate_core::{Engine, Refused};

/// Of each kind. The rest are counted.
pub const MOST_NAMED: usize = 100;
/// So that one namespace's do not hide another's.
const MOST_NAMED_IN_NAMESPACE: usize = 10;

pub fn refusals(engine: &Engine) -> impl Iterator<Item = String> {
    Refused::ALL.iter().flat_map(|&what| name_refusals(engine, what).0)
}

/// Also returns how many there are.
pub fn name_refusals(engine: &Engine, what: Refused) -> (Vec<String>, usize) {
    let (mut sentences, mut count, mut run) = (Vec::new(), 0, (None, 0));
    for refusal in engine.refusals(what) {
        count += 1;
        if sentences.len() < MOST_NAMED {
            let namespace = Some(&refusal.object.namespace);
            run = (namespace, if run.0 == namespace { run.1 + 1 } else { 1 });
            sentences.extend((run.1 <= MOST_NAMED_IN_NAMESPACE).then(|| refusal.to_string()));
        }
    }
    let unnamed = count - sentences.len();
    sentences.extend((unnamed > 0).then(|| format!("{unnamed} more of kind {} are refused", what.as_str())));
    (sentences, count)
}
