//! The paths of release 0.1.0, for the code that was written against it. Tidegate itself uses none of them.

pub use tidegate_datapath::bpf;

pub mod source {
    pub use tidegate_kube::{
        Key, Kind, Placement, Problem, Scope, Target, Update, Wiring, check_label, cluster, manifests,
        parse_address, parse_network, printable,
    };

    pub use crate::snapshot::file as snapshot;
}

pub mod agent {
    pub use tidegate_api::flows::{News, Poll};
    pub use tidegate_datapath::WriterLock;

    pub use crate::config::{
        DEFAULT_PIN_DIR, DEFAULT_STATE_DIR, Duty, Folders, Options, XdpMode, parse_duration, parse_switch,
    };

    pub mod apply {
        pub use crate::agent::once::{Applied, remove_note, run};
    }

    pub mod flows {
        pub use tidegate_api::flows::{End, Named, Row, protocol_name};
    }

    pub mod gate {
        pub use tidegate_api::sandbox::Sandbox;

        pub use crate::agent::index::remove_sandbox_notes as remove_notes;
    }

    pub mod names {
        pub use tidegate_api::flows::{BATCH, Thing};
    }

    pub mod policies {
        pub use tidegate_api::policies::{Policy, Report, Rule};
    }

    pub mod probe {
        pub use crate::health::probe::{Probe, ask};
    }

    pub mod view {
        pub use tidegate_api::services::Frontend;
        pub use tidegate_api::status::{ApiStatus, InterfaceStatus, MapStatus, Status};
    }

    /// Version 1 of [`tidegate_api`], with answers of any type.
    pub mod control {
        use std::path::Path;

        use anyhow::Result;
        use serde::de::DeserializeOwned;
        use serde::{Deserialize, Serialize};
        use tidegate_api::{Client, server};
        pub use tidegate_api::{MAX_REQUEST_BYTES, SOCKET};

        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(tag = "command", rename_all = "lowercase")]
        pub enum Request {
            Admit(super::gate::Sandbox),
            Status,
            Services,
            Policies,
            Names { of: Vec<super::names::Thing> },
            Verdicts(super::Poll),
            WhatIf(super::what_if::Request),
        }

        pub struct Call {
            pub request: Request,
            reply: server::Reply,
        }

        impl Call {
            pub fn answer(self, value: &impl Serialize) {
                self.reply.typed().send(value);
            }
        }

        pub struct Listener(server::Listener<Call>);

        impl Listener {
            pub fn bind(state_dir: &Path) -> Result<Self> {
                let decode =
                    |line: &str, reply| Some(Call { request: serde_json::from_str(line).ok()?, reply });
                server::Listener::bind(state_dir, decode).map(Self)
            }

            pub async fn next(&mut self) -> Call {
                self.0.next().await
            }
        }

        pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: Request) -> Result<T> {
            Client::new(state_dir).exchange(&request)
        }
    }

    pub mod what_if {
        use std::path::Path;

        use serde::de::DeserializeOwned;
        use serde::{Deserialize, Serialize};
        use tidegate_api::client::retry_while_busy;
        use tidegate_kube::Key;
        use tidegate_kube::manifests::Loaded;

        use super::control;

        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        pub enum Request {
            Explain(tidegate_api::question::Question),
            Plan(Change),
        }

        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub struct Change {
            pub files: Vec<(String, String)>,
            pub deletions: Vec<String>,
        }

        impl Change {
            pub fn read(&self, node_name: &str) -> anyhow::Result<(Loaded, Vec<Key>)> {
                let Self { files, deletions } = self.clone();
                tidegate_explain::read_change(&tidegate_api::plan::Change { files, deletions }, node_name, "")
            }
        }

        pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: Request) -> anyhow::Result<T> {
            retry_while_busy(|| control::ask(state_dir, control::Request::WhatIf(request.clone())))
        }
    }
}
