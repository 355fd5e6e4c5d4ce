//! One panel for each namespace. No line leaves its panel: a peer from elsewhere is repeated inside it.

use std::collections::{BTreeMap, BTreeSet};

use super::layers::{self, Place, ROW};
use super::model::{Edge, Graph};

pub(super) const NODE_WIDTH: f32 = 156.0;
pub(super) const NODE_HEIGHT: f32 = 38.0;
pub(super) const MARGIN: f32 = 20.0;
/// Between columns, where the lines bend.
pub(super) const GUTTER: f32 = 88.0;
/// Of the whole picture, since the legend needs this much.
pub(super) const MIN_WIDTH: f32 = 1000.0;
const HEADING: f32 = 36.0;
/// Width over height, of the whole picture.
const ASPECT: f32 = 1.4;

#[derive(Clone, Copy)]
pub(super) struct Point {
    pub(super) x: f32,
    pub(super) y: f32,
}

pub(super) struct Panel<'a> {
    pub(super) namespace: &'a str,
    pub(super) corner: Point,
    pub(super) width: f32,
    pub(super) height: f32,
    /// Each with the middle of its left side, from the panel's corner.
    pub(super) nodes: Vec<(usize, Point)>,
    /// Each with the same point of its client, its waypoints and its server.
    pub(super) edges: Vec<(&'a Edge<'a>, Vec<Point>)>,
}

/// An edge between namespaces is in both, so that a panel shows who calls it from elsewhere.
pub(super) fn arrange<'a>(graph: &'a Graph<'a>) -> Vec<Panel<'a>> {
    let home = |node: usize| graph.nodes[node].namespace().filter(|_| graph.chosen.contains(&node));
    let mut contents = BTreeMap::<&str, (Vec<usize>, Vec<&Edge>)>::new();
    for (node, namespace) in graph.chosen.iter().filter_map(|node| Some((*node, home(*node)?))) {
        contents.entry(namespace).or_default().0.push(node);
    }
    for edge in graph.edges.iter().filter(|edge| edge.hub.is_none()) {
        for namespace in BTreeSet::from_iter([edge.client, edge.server].into_iter().filter_map(home)) {
            contents.entry(namespace).or_default().1.push(edge);
        }
    }
    let mut panels: Vec<_> =
        contents.into_iter().map(|(name, (own, edges))| Panel::new(name, &own, &edges)).collect();
    pack(&mut panels);
    panels
}

impl<'a> Panel<'a> {
    /// `own` is sorted.
    fn new(namespace: &'a str, own: &[usize], edges: &[&'a Edge<'a>]) -> Self {
        // A peer from elsewhere is drawn once as a client and once as a server, so that it closes no cycle.
        let key = |node, is_server| (node, is_server && own.binary_search(&node).is_err());
        let ends = |edge: &Edge| [key(edge.client, false), key(edge.server, true)];
        let linked = Vec::from_iter(BTreeSet::from_iter(edges.iter().flat_map(|edge| ends(edge))));
        let indices = |edge: &&Edge| {
            let [client, server] = ends(edge).map(|end| linked.partition_point(|other| *other < end));
            (client, server, edge.class)
        };
        let indexed: Vec<_> = edges.iter().map(indices).collect();
        let layers = layers::arrange(linked.len(), &indexed);

        let point =
            |Place { column, y }| Point { x: MARGIN + column as f32 * (NODE_WIDTH + GUTTER), y: HEADING + y };
        let mut nodes: Vec<_> =
            linked.iter().zip(&layers.nodes).map(|(key, place)| (key.0, point(*place))).collect();
        let route = |(index, &(client, server, _)): (usize, &(usize, usize, _))| {
            let (from, to, mut between) =
                (layers.nodes[client], layers.nodes[server], layers.waypoints[index].clone());
            if from.column > to.column {
                between.reverse();
            }
            (edges[index], [from].into_iter().chain(between).chain([to]).map(point).collect())
        };
        let edges: Vec<(_, Vec<Point>)> = indexed.iter().enumerate().map(route).collect();

        // Workloads without a line fill rows at the bottom.
        let alone: Vec<_> =
            own.iter().filter(|node| linked.binary_search(&(**node, false)).is_err()).collect();
        let columns = layers.columns.max((alone.len() / 3).isqrt()).max(1);
        let in_rows = |index| Place {
            column: index % columns,
            y: layers.height + ((index / columns) as f32 + 0.5) * ROW,
        };
        nodes.extend(alone.iter().enumerate().map(|(index, node)| (**node, point(in_rows(index)))));

        // A line within a column bends in the gutter to its right.
        let is_last = |node: usize| layers.nodes[node].column + 1 == columns;
        let has_loop = indexed.iter().any(|(client, server, _)| is_last(*client) && is_last(*server));
        let right = if has_loop { GUTTER } else { MARGIN };
        let width = MARGIN + columns as f32 * (NODE_WIDTH + GUTTER) - GUTTER + right;
        let height = HEADING + layers.height + alone.len().div_ceil(columns) as f32 * ROW + MARGIN / 2.0;
        Self { namespace, corner: Point { x: 0.0, y: 0.0 }, width, height, nodes, edges }
    }
}

/// In rows, in the order of their names.
fn pack(panels: &mut [Panel]) {
    let area: f32 = panels.iter().map(|panel| (panel.width + MARGIN) * (panel.height + MARGIN)).sum();
    let width = panels.iter().map(|panel| panel.width).fold((area * ASPECT).sqrt().max(MIN_WIDTH), f32::max);
    let (mut next, mut bottom) = (Point { x: 0.0, y: 0.0 }, 0.0_f32);
    for panel in panels {
        if next.x + panel.width > width {
            next = Point { x: 0.0, y: bottom + MARGIN };
        }
        panel.corner = next;
        next.x += panel.width + MARGIN;
        bottom = bottom.max(next.y + panel.height);
    }
}
