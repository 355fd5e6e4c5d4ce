//! Drafts the least NetworkPolicies that allow a history.

mod dns;
mod domains;
mod doubts;
mod names;
mod needs;
mod rules;
mod selectors;
mod yaml;

use std::collections::BTreeSet;

use anyhow::Result;
use tidegate_api::history::History;
use tidegate_core::model::Direction;
use tidegate_core::text::printable;

use self::names::Names;
use self::needs::{DomainPorts, Needs};
use self::selectors::{Selectors, Subject};
use self::yaml::Policy;
use crate::traffic::{self, is_chosen};

/// Workloads past this many are only counted in a warning.
const NAMED_WORKLOADS: usize = 5;

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings<'a> {
    /// None means all.
    pub namespaces: &'a [String],
    pub audit: bool,
    pub include_denied: bool,
    /// Allows only the DNS traffic that was seen.
    pub no_dns: bool,
    /// Allows outside servers by the names that were learnt for them.
    pub domain_names: bool,
}

#[derive(Debug, PartialEq)]
pub struct Draft {
    pub yaml: String,
    /// Where the policies allow less or more than the history. Each is a comment in the YAML too, as the gaps are.
    pub warnings: Vec<String>,
}

impl Draft {
    pub fn new(history: &History, settings: Settings) -> Result<Self> {
        let usual_dns = dns::usual_server();
        let mut workloads = traffic::workloads(history);
        let seen = workloads.iter().map(|workload| workload.namespace.as_str());
        let drafted: BTreeSet<_> = seen.filter(|it| is_chosen(settings.namespaces, it)).collect();

        let links = traffic::links(history);
        let mut needs = Needs::of(&links, &drafted, settings.include_denied, settings.domain_names);
        if !settings.no_dns {
            let server = dns::complete(&mut needs, &links, history, &usual_dns);
            workloads.extend(server.workload());
        }
        let selectors = Selectors::choose(&workloads);

        let mut draft = Self { yaml: String::new(), warnings: Vec::new() };
        let History { since, until, gaps, .. } = history;
        draft.comment(&format!("Drafted by Tidegate from the traffic between {since:.0} and {until:.0}."));
        gaps.iter().for_each(|gap| draft.comment(&format!("Warning: {gap}")));
        for absent in settings.namespaces.iter().filter(|it| !drafted.contains(it.as_str())) {
            draft.warn(&format!("the history has no workload of namespace {absent}, so it gets no policy"));
        }
        if history.paths.is_empty() {
            draft.warn("the history is empty, so there is nothing to draft");
        }
        needs.omissions(&selectors).iter().for_each(|omission| draft.warn(omission));
        doubts::doubts(&links, &needs, history).iter().for_each(|doubt| draft.warn(doubt));

        // A policy allows all that its pods need, so these are safe in any order, if the default-denies come last.
        let mut names = Names::default();
        for subject in selectors.subjects().iter().filter(|it| drafted.contains(it.owner.namespace)) {
            draft.add_workload(subject, &names.take(subject.owner), &needs, &selectors, settings.audit)?;
        }
        for namespace in &drafted {
            draft.yaml += "---\n";
            draft.comment("Denies all that no other policy allows, also for pods that the history lacks.");
            draft.yaml += &Policy::default_deny(namespace, names::DEFAULT_DENY).to_yaml(settings.audit)?;
        }
        Ok(draft)
    }

    fn add_workload(
        &mut self,
        subject: &Subject,
        name: &str,
        needs: &Needs,
        selectors: &Selectors,
        audit: bool,
    ) -> Result<()> {
        let namespace = subject.owner.namespace;
        let mut wanted = DomainPorts::new();
        for (name, ports) in subject.members.iter().filter_map(|it| needs.domains_of(it)).flatten() {
            wanted.entry(name).or_default().extend(ports);
        }
        for document in domains::to_yaml((namespace, name), subject.selector, &wanted, audit)? {
            self.yaml += "---\n";
            self.comment(&format!("The domain names of {}. No NetworkPolicy can deny them.", subject.owner));
            self.yaml += &document;
        }
        self.yaml += "---\n";
        self.comment(&subject.owner.to_string());
        if let Some(others) = list(subject.others().iter().map(ToString::to_string).collect()) {
            let owner = subject.owner;
            self.warn(&format!(
                "no stable label tells {owner} from {others}: each may do what the others may"
            ));
        }
        let of = |direction| subject.members.iter().flat_map(move |member| needs.at(member, direction));
        for block in rules::widened(Direction::ALL.into_iter().flat_map(of)) {
            self.warn(&format!(
                "{namespace}/{name} allows all of {block}, and any pod or node in it: \
                 the history has too many addresses there to keep each"
            ));
        }
        let (ingress, egress) =
            (rules::group(of(Direction::Ingress), selectors), rules::group(of(Direction::Egress), selectors));
        self.yaml +=
            &Policy { namespace, name, selector: Some(subject.selector), ingress, egress }.to_yaml(audit)?;
        Ok(())
    }

    /// `printable` escapes all that YAML takes for a line break. No YAML file may hold the other two characters.
    fn comment(&mut self, text: &str) {
        self.yaml += &format!("# {}\n", printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}"));
    }

    fn warn(&mut self, text: &str) {
        self.comment(&format!("Warning: {text}"));
        self.warnings.push(printable(text));
    }
}

fn list(mut names: Vec<String>) -> Option<String> {
    if names.len() > NAMED_WORKLOADS {
        let more = names.drain(NAMED_WORKLOADS..).len();
        names.push(format!("and {more} more"));
    }
    (!names.is_empty()).then(|| names.join(", "))
}
