//! Tries every kind of connection on each layout in `nodes/`, with kube-proxy as the judge.
//! `README.md` has the format of a layout, and how to debug one.

mod case;
mod judge;
mod lab;
mod layout;
mod objects;
mod passes;
mod plan;
mod policy;
mod probe;
mod report;
mod rule;
mod script;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};

use crate::judge::Judge;
use crate::layout::Layout;

fn main() -> Result<ExitCode> {
    let judge = Arc::new(Judge::default());
    let trial = |layout: Layout| {
        let (judge, in_guest) = (judge.clone(), layout.guest);
        let name = format!("{}{}", if in_guest { "guest::" } else { "" }, layout.name);
        let test =
            move || Ok(passes::run(&layout, &judge).map_err(|error| format!("{}: {error:#}", layout.name))?);
        Trial::test(name, test).with_ignored_flag(in_guest)
    };
    let trials = Layout::all()?.into_iter().map(trial).collect();
    Ok(libtest_mimic::run(&Arguments::from_args(), trials).exit_code())
}
