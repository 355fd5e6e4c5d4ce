//! `draft` and `graph`, from histories that the tests make up.

mod domains;
mod draft;
mod graph;
mod histories;
mod random_drafts;
mod simulated;
