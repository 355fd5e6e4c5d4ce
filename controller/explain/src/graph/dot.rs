//! The picture in Graphviz's language.

use std::fmt::{self, Display, Formatter};

use super::markup::escape_dot;
use super::model::{Class, Graph, Node, list_ports};

const LEGEND: &str = "Arrows point at servers. Solid: allowed. Dotted: would-drop. Dashed: denied.";

pub(super) struct Dot<'a>(pub(super) &'a Graph<'a>);

impl Display for Dot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Graph { title, gaps, nodes, edges, .. } = self.0;
        let heading = [title.as_str(), LEGEND].into_iter().chain(gaps.iter().map(String::as_str));
        writeln!(f, "digraph traffic {{")?;
        writeln!(f, "  graph [rankdir=LR, labelloc=t, label={}];", quote(heading))?;
        writeln!(f, "  node [shape=box];")?;

        let numbered: Vec<_> = nodes.iter().enumerate().collect();
        for group in numbered.chunk_by(|(_, one), (_, other)| one.namespace() == other.namespace()) {
            let (first, node) = group[0];
            match node.namespace() {
                Some(namespace) => {
                    writeln!(f, "  subgraph cluster_{first} {{\n    label={};", quote([namespace]))?
                }
                None => writeln!(f, "  {{\n    node [shape=ellipse];")?,
            }
            for (index, node) in group {
                let label = match **node {
                    Node::Workload { name, kind, .. } => quote([name, kind]),
                    _ => quote([node.name()]),
                };
                writeln!(f, "    n{index} [label={label}];")?;
            }
            writeln!(f, "  }}")?;
        }

        for edge in edges {
            let count = edge.counts.values().copied().fold(0, u64::saturating_add);
            let amount = format!("{}, {}", edge.class.word(), edge.class.amount(count));
            let label = quote([list_ports(edge.ports(), 4), amount]);
            let style = match edge.class {
                Class::Allowed if edge.hub.is_some() => "color=gray80, fontcolor=gray50, weight=0",
                Class::Allowed => "color=gray40",
                Class::WouldDrop => "style=dotted, penwidth=2, color=darkorange3, fontcolor=darkorange3",
                Class::Denied => "style=dashed, penwidth=2, color=red3, fontcolor=red3",
            };
            writeln!(f, "  n{} -> n{} [label={label}, {style}];", edge.client, edge.server)?;
        }
        writeln!(f, "}}")
    }
}

fn quote(lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    format!("\"{}\"", Vec::from_iter(lines.into_iter().map(|line| escape_dot(line.as_ref()))).join(r"\n"))
}
