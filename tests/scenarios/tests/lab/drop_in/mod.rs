//! What those who ran kube-proxy rely on: its routes, its metrics and its settings.

mod health;
mod metrics;
mod node;
mod settings;
