//! One setting of kube-proxy's: its flag, its field in the file, and its effect here.

use super::{Mode, ProxySettings};

/// The value name of a flag that may stand alone.
pub const SWITCH: &str = "BOOL";

type Setter = fn(&mut ProxySettings, &str) -> Result<(), String>;

#[derive(Clone, Copy)]
pub enum Effect {
    Sets(Setter),
    /// With the reason.
    None(&'static str),
}

#[derive(Clone, Copy)]
pub struct Row {
    /// Empty for a setting that only a file has.
    pub flag: &'static str,
    /// Its path in the file. Empty for a setting that is only a flag.
    pub field: &'static str,
    pub value_name: &'static str,
    /// Empty hides the flag.
    pub help: &'static str,
    /// Those in which it has its effect.
    pub modes: &'static [Mode],
    pub effect: Effect,
}

impl Row {
    pub fn yields_to_file(&self) -> bool {
        matches!(self.effect, Effect::Sets(_))
            && !["node-name", "hostname-override", "master", "v", "logging-format"].contains(&self.flag)
    }

    pub const fn new(flag: &'static str, field: &'static str, set: Setter) -> Self {
        Self { flag, field, value_name: "VALUE", help: "", modes: &Mode::ALL, effect: Effect::Sets(set) }
    }

    pub const fn only_in(self, modes: &'static [Mode]) -> Self {
        Self { modes, ..self }
    }

    pub const fn help(self, value_name: &'static str, help: &'static str) -> Self {
        Self { value_name, help, ..self }
    }
}
