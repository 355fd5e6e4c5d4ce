//! The answer to `services`.

use tidegate_api::services::Frontend;
use tidegate_core::{Engine, FrontendAddress};

pub fn answer(engine: &Engine) -> Vec<Frontend> {
    let mut frontends = Vec::new();
    for service in engine.services() {
        let unserved = |frontend: &FrontendAddress, problem| Frontend {
            service: service.name.to_string(),
            kind: frontend.kind.as_str().into(),
            address: frontend.address,
            port: frontend.port,
            protocol: frontend.protocol.to_string(),
            backends: Vec::new(),
            internal_backends: None,
            maglev: false,
            problem,
        };
        frontends.extend(service.frontends.iter().map(|view| Frontend {
            backends: view.backends.clone(),
            maglev: view.maglev,
            internal_backends:
                (view.internal_backends != view.backends).then(|| view.internal_backends.clone()),
            ..unserved(&view.frontend, (!view.installed).then(|| "not written yet".into()))
        }));
        frontends.extend(
            service
                .lost
                .iter()
                .map(|lost| unserved(&lost.frontend, Some(format!("held by {}", lost.winner)))),
        );
    }
    frontends
}
