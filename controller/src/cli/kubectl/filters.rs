//! The filters of `tidegate flows`, kept as flags, so that each node can apply them itself.

use anyhow::Result;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::fleet::Fleet;
use crate::cli::flows::Filter;

/// It is a flag of every command here.
const NAMESPACE: &str = "namespace";

/// Each flag's name, with one of its values.
pub(super) struct Filters(Vec<(String, String)>);

impl Filters {
    pub(super) fn flags(&self, fleet: &Fleet) -> Vec<String> {
        // `--pod shop/web` would match nothing in the context's namespace.
        let names_namespace = |(flag, value): &(String, String)| flag != "ip" && value.contains('/');
        let is_scoped = !fleet.settings.namespace.is_empty() || !self.0.iter().any(names_namespace);
        let namespaces =
            fleet.namespaces().into_iter().filter(|_| is_scoped).map(|it| (NAMESPACE.into(), it));
        self.0.iter().cloned().chain(namespaces).map(|(flag, value)| format!("--{flag}={value}")).collect()
    }

    pub(super) fn parse(&self, fleet: &Fleet) -> Result<Filter> {
        Ok(Filter::from_arg_matches(&definition().try_get_matches_from(self.flags(fleet))?)?)
    }
}

fn definition() -> Command {
    Filter::augment_args(Command::new("flows").no_binary_name(true))
}

impl Args for Filters {
    fn augment_args(command: Command) -> Command {
        command.args(definition().get_arguments().filter(|flag| flag.get_id() != NAMESPACE))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Filters {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for flag in definition().get_arguments().filter(|flag| flag.get_id() != NAMESPACE) {
            let values = matches.get_raw(flag.get_id().as_str()).into_iter().flatten();
            let name = flag.get_long().expect("every filter has a long name");
            given.extend(values.map(|value| (name.into(), value.to_string_lossy().into())));
        }
        Ok(Self(given))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}
