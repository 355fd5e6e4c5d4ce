//! Answers `explain`.

use anyhow::Result;
use tidegate_api::answer::Answer;
use tidegate_api::command::Attempt;
use tidegate_api::question::Question;
use tidegate_api::server::Reply;
use tidegate_explain::{Inquiry, Places};

use super::explain::attempt;
use super::places::places;
use super::{dry_run, node_list};
use crate::agent::sync::Syncer;

/// The local verdicts and the dry runs must be of one moment, so they are worked out on the sync loop.
pub fn explain(syncer: &mut Syncer, question: Question, reply: Reply<Attempt<Answer>>) {
    let mut places = places(syncer);
    // The agent watches other nodes only while a policy names some.
    if places.route(syncer.index.engine(), &question).is_ok_and(|route| route.lacks_nodes) {
        match node_list::poll(syncer.options) {
            None => return reply.send(&Attempt::Busy),
            Some(Err(reason)) => return reply.send(&Attempt::Failed(reason)),
            Some(Ok(nodes)) => places.nodes.add_listed(nodes.iter().map(|(name, it)| (name, &it[..]))),
        }
    }
    attempt(syncer, reply, |syncer, _| {
        let begun = begin(syncer, &places, question);
        move || begun?()
    });
}

fn begin(
    syncer: &mut Syncer,
    places: &Places,
    question: Question,
) -> Result<impl FnOnce() -> Result<Answer> + use<>> {
    let engine = syncer.index.engine();
    let mut route = places.route(engine, &question)?;
    route.learn_sources(|backend| syncer.devices.topology().snat_source(engine.tables(), backend));
    let kernel = (!route.assumes_lookup()).then(|| dry_run::check(syncer, &route)).transpose()?;
    let inquiry = Inquiry::begin(syncer.index.engine(), route, question);
    Ok(move || Ok(Answer { kernel, ..inquiry.finish()? }))
}
