//! Every command of the API, with the type of its answer.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use tidegate_core::model::Direction;

use crate::answer::Answer;
use crate::flows::{self, News, Poll, Thing};
use crate::plan::{Change, Forecast};
use crate::question::Question;
use crate::sandbox::Sandbox;
use crate::server::Reply;
use crate::{VERSION, history, policies, services, status};

/// A request. On the wire it is its fields, and [`Self::NAME`] in the field `command`.
pub trait Command: Serialize {
    const NAME: &str;
    /// The first [`VERSION`] that has it.
    const SINCE: u32;
    type Answer: Serialize + DeserializeOwned;
}

macro_rules! commands {
    ($($name:literal since $since:literal: $variant:ident($request:ty) -> $answer:ty;)+) => {
        $(impl Command for $request {
            const NAME: &str = $name;
            const SINCE: u32 = $since;
            type Answer = $answer;
        })+

        /// A request that the agent has received. It is not `non_exhaustive`: the agent must answer each.
        pub enum Call {
            $($variant($request, Reply<$answer>)),+
        }

        impl Call {
            fn of(command: &str, line: &str, reply: Reply) -> Option<Self> {
                $(if command == $name && let Ok(request) = serde_json::from_str(line) {
                    return Some(Self::$variant(request, reply.typed()));
                })+
                None
            }
        }
    };
}

commands! {
    "admit" since 1: Admit(Sandbox) -> Result<(), String>;
    "status" since 1: Status(Status) -> status::Report;
    "services" since 1: Services(Services) -> Vec<services::Served>;
    "policies" since 1: Policies(Policies) -> Result<policies::Report, String>;
    "names" since 1: Names(Names) -> Vec<Option<String>>;
    "verdicts" since 1: Verdicts(Poll) -> Result<News, String>;
    "whatif" since 1: Explain(Explain) -> Attempt<Answer>;
    "whatif" since 1: Plan(Plan) -> Attempt<Forecast>;
    "plan" since 2: PlanWithHistory(PlanWithHistory) -> Attempt<Forecast>;
    "history" since 2: History(History) -> Attempt<history::History>;
    "progress" since 2: Progress(Progress) -> policies::Progress;
    "isolation" since 2: Isolation(Isolation) -> Vec<Vec<flows::Isolator>>;
    "flags" since 2: Flags(Flags) -> Vec<String>;
}

/// Asks for the agent's [`VERSION`]. It is answered while the agent's loop is busy, too.
pub(crate) const GET_VERSION: &str = "version";

impl Call {
    /// For [`crate::server::Listener::bind`]. A line that is no known request gets no answer.
    pub fn decode(line: &str, reply: Reply) -> Option<Self> {
        #[derive(Deserialize)]
        struct Head {
            command: String,
        }
        let Head { command } = serde_json::from_str(line).ok()?;
        if command == GET_VERSION {
            reply.typed().send(&VERSION);
            return None;
        }
        Self::of(&command, line, reply)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Status {}

#[derive(Serialize, Deserialize)]
pub struct Services {}

#[derive(Serialize, Deserialize)]
pub struct Policies {}

/// At most [`crate::flows::BATCH`] of them are answered, in order.
#[derive(Serialize, Deserialize)]
pub struct Names {
    pub of: Vec<Thing>,
}

#[derive(Serialize, Deserialize)]
pub struct Explain {
    #[serde(rename = "explain")]
    pub question: Question,
}

#[derive(Serialize, Deserialize)]
pub struct Plan {
    #[serde(rename = "plan")]
    pub change: Change,
}

/// As [`Plan`], and also judges the paths that were used in the last `seconds`.
#[derive(Serialize, Deserialize)]
pub struct PlanWithHistory {
    pub change: Change,
    /// For the objects that name none.
    pub namespace: Option<String>,
    pub seconds: u64,
}

/// The paths that were used in the last `seconds`.
#[derive(Serialize, Deserialize)]
pub struct History {
    pub seconds: u64,
}

/// Whether this very version of a policy is in force. It is the whole object, as the API server gave it.
#[derive(Serialize, Deserialize)]
pub struct Progress {
    pub policy: serde_json::Value,
}

/// The NetworkPolicies that isolate the pod behind each veth. At most [`crate::flows::BATCH`] are answered, in order.
#[derive(Serialize, Deserialize)]
pub struct Isolation {
    pub of: Vec<(u32, Direction)>,
}

/// The agent's command line, from after the word `agent`.
#[derive(Serialize, Deserialize)]
pub struct Flags {}

/// The answer to a command that the agent works on one at a time.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Attempt<T> {
    Done(T),
    Failed(String),
    /// The client should ask again.
    Busy,
}

impl<T> From<anyhow::Result<T>> for Attempt<T> {
    fn from(result: anyhow::Result<T>) -> Self {
        result.map_or_else(|error| Self::Failed(format!("{error:#}")), Self::Done)
    }
}
