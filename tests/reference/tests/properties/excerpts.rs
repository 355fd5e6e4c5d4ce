//! An excerpt of the engine answers as the whole engine does.

use anyhow::{Result, ensure};
use tidegate_core::model::Name;
use tidegate_core::{Engine, MemoryStore, SyncReport};
use tidegate_reference::random::history::{Coverage, History};

use crate::node::Node;

fn sync(engine: &mut Engine) -> SyncReport {
    engine.sync(&mut MemoryStore::default())
}

pub fn foretell_the_writes(history: &History, coverage: &mut Coverage) -> Result<()> {
    let mut node = Node::new(history.seed);
    // The writes that a new engine owes are no change's.
    node.sync()?;
    for step in &history.steps {
        let mut excerpt = node.engine.excerpt_for_change(&step.events, None::<&Name>);
        sync(&mut excerpt);
        let (whole, part) = (node.engine.counts(), excerpt.counts());
        step.events.iter().for_each(|event| excerpt.observe(event.clone()));
        node.observe(&step.events);
        let (foretold, real) = (sync(&mut excerpt), node.sync()?);
        ensure!(
            (foretold.written, foretold.deleted) == (real.written, real.deleted),
            "the excerpt gives {foretold:?}, and the engine {real:?}"
        );
        let writes = real.written.total() > 0;
        coverage.count("leaves out Services", writes && (1..whole.services).contains(&part.services));
        coverage.count("leaves out pods", writes && (1..whole.pods).contains(&part.pods));
        let (all, some) = (whole.network_policies, part.network_policies);
        coverage.count("leaves out policies", writes && (1..all).contains(&some));
    }
    Ok(())
}
