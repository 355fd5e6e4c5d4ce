//! Draws the workloads of a history and their traffic.

mod dot;
mod html;
mod layers;
mod markup;
mod model;
mod panels;
mod svg;

use tidegate_api::history::History;

use self::model::Graph;

/// No `namespaces` means all, here and below.
pub fn svg(history: &History, namespaces: &[String]) -> String {
    svg::Svg(&Graph::new(history, namespaces)).to_string()
}

pub fn html(history: &History, namespaces: &[String]) -> String {
    html::Html(&Graph::new(history, namespaces)).to_string()
}

pub fn dot(history: &History, namespaces: &[String]) -> String {
    dot::Dot(&Graph::new(history, namespaces)).to_string()
}
