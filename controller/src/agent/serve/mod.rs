//! Answers the control API. A handler runs on the sync loop, so it hands slow work to another thread.

mod admit;
mod dry_run;
mod explain;
mod inquiry;
mod node_list;
mod places;
mod policies;
mod progress;
mod services;
mod status;
mod verdicts;

use std::path::Path;

use anyhow::Result;
use tidegate_api::command::{Call, PlanWithHistory};
use tidegate_api::flows::{BATCH, Isolator, Thing};
use tidegate_common::{InterfaceIndex, RuleId};
use tidegate_core::Engine;
use tidegate_core::model::{Name, Protocol};
use tidegate_datapath::bpf::Counters;

use self::verdicts::VerdictStream;
use super::engine_reader::EngineReader;
use super::sync::Syncer;

pub struct Handlers {
    counters: Counters,
    verdicts: VerdictStream,
    reader: EngineReader,
}

impl Handlers {
    pub fn open(pin_dir: &Path, reader: EngineReader) -> Result<Self> {
        Ok(Self { counters: Counters::open(pin_dir)?, verdicts: VerdictStream::open(pin_dir)?, reader })
    }

    pub fn answer(&self, call: Call, syncer: &mut Syncer) {
        let engine = syncer.index.engine();
        match call {
            Call::Admit(sandbox, reply) => reply.send(&admit::answer(syncer, &sandbox)),
            Call::Status(_, reply) => reply.send(&status::answer(syncer)),
            Call::Services(_, reply) => services::answer(syncer, reply),
            Call::Policies(_, reply) => reply.send(&policies::answer(engine, &self.counters)),
            Call::Names(names, reply) => {
                reply.send(&names.of.iter().take(BATCH).map(|it| name(engine, it)).collect())
            }
            Call::Flags(_, reply) => {
                let flags = std::env::args_os().skip(2);
                reply.send(&flags.map(|flag| flag.to_string_lossy().into()).collect());
            }
            Call::Isolation(request, reply) => {
                let isolators = |&(id, direction)| {
                    let policies = engine.isolators(InterfaceIndex { id }, direction).into_iter();
                    policies.map(|(name, audited)| Isolator { policy: name.to_string(), audited }).collect()
                };
                reply.send(&request.of.iter().take(BATCH).map(isolators).collect());
            }
            Call::History(request, reply) => explain::history(syncer, request.seconds, reply),
            Call::Progress(request, reply) => reply.send(&progress::answer(syncer, &request.policy)),
            Call::Verdicts(poll, reply) => self.verdicts.answer(poll, reply),
            Call::Explain(request, reply) => inquiry::explain(syncer, request.question, reply),
            Call::Plan(request, reply) => {
                explain::plan(syncer, self.reader.clone(), (request.change, None, None), reply)
            }
            Call::PlanWithHistory(PlanWithHistory { change, namespace, seconds }, reply) => {
                explain::plan(syncer, self.reader.clone(), (change, namespace, Some(seconds)), reply);
            }
        }
    }
}

fn name(engine: &Engine, thing: &Thing) -> Option<String> {
    match thing {
        &Thing::PodAt(address) => engine.pod_at(address).map(Name::to_string),
        &Thing::PodBehind(id) => engine.pod_behind(InterfaceIndex { id }).map(Name::to_string),
        Thing::Service(address, protocol) => {
            let protocol = Protocol::from_name(protocol)?;
            engine.service_at(*address, protocol).map(Name::to_string)
        }
        &Thing::Rule(id) => engine.rule(RuleId { id }).map(|rule| rule.to_string()),
    }
}
