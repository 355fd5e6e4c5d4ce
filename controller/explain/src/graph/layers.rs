//! A layered layout (Sugiyama's): clients to the left of their servers, with few crossings.

use std::collections::BTreeMap;

/// Bounds the width, and the waypoints of an edge.
const MAX_COLUMNS: usize = 24;
const SWEEPS: usize = 8;
/// The height that a node takes in its column, and that a line through the column takes.
pub(super) const ROW: f32 = 56.0;
const LANE: f32 = 12.0;

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) column: usize,
    /// Of the middle.
    pub(super) y: f32,
}

pub(super) struct Layers {
    pub(super) nodes: Vec<Place>,
    /// For each edge, where it crosses the columns between its ends, from left to right.
    pub(super) waypoints: Vec<Vec<Place>>,
    pub(super) columns: usize,
    pub(super) height: f32,
}

/// A node or a waypoint.
struct Slot {
    place: Place,
    height: f32,
    /// The slots that it is joined to, in the columns to its left and right.
    neighbours: [Vec<usize>; 2],
}

/// An edge is a client, a server and a style. Edges with the same server and style share their waypoints.
pub(super) fn arrange<Style: Copy + Ord>(count: usize, edges: &[(usize, usize, Style)]) -> Layers {
    let slot =
        |column, y, height| Slot { place: Place { column, y }, height, neighbours: Default::default() };
    let mut successors = vec![Vec::new(); count];
    edges.iter().for_each(|(client, server, _)| successors[*client].push(*server));
    let positions = topological_positions(&successors);
    let columns = columns(&successors, &positions);
    let mut slots: Vec<_> = (0..count).map(|it| slot(columns[it], positions[it] as f32, ROW)).collect();

    let (mut lanes, mut routes) = (BTreeMap::new(), Vec::new());
    for &(client, server, style) in edges {
        let (left, right) =
            if columns[client] <= columns[server] { (client, server) } else { (server, client) };
        let lane = |column| {
            *lanes.entry((server, style, column)).or_insert_with(|| {
                slots.push(slot(column, positions[server] as f32, LANE));
                slots.len() - 1
            })
        };
        let route: Vec<usize> = (columns[left] + 1..columns[right]).map(lane).collect();
        if columns[left] < columns[right] {
            for (&from, &to) in [left].iter().chain(&route).zip(route.iter().chain(&[right])) {
                slots[from].neighbours[1].push(to);
                slots[to].neighbours[0].push(from);
            }
        }
        routes.push(route);
    }

    let height = settle(&mut slots);
    let places = |indices: Vec<usize>| indices.into_iter().map(|index| slots[index].place).collect();
    Layers {
        nodes: places((0..count).collect()),
        waypoints: routes.into_iter().map(places).collect(),
        columns: columns.iter().max().map_or(0, |last| last + 1),
        height,
    }
}

/// Each node's position in a depth-first order in which only the edges that close a cycle lead backwards.
fn topological_positions(successors: &[Vec<usize>]) -> Vec<usize> {
    let count = successors.len();
    let mut is_server = vec![false; count];
    successors.iter().flatten().for_each(|server| is_server[*server] = true);
    let mut roots = Vec::from_iter((0..count).rev());
    roots.sort_by_key(|root| is_server[*root]);

    let (mut positions, mut visited, mut next) = (vec![0; count], vec![false; count], count);
    let mut stack = vec![(None, roots.iter())];
    while let Some((node, children)) = stack.last_mut() {
        if let Some(&child) = children.find(|child| !visited[**child]) {
            visited[child] = true;
            stack.push((Some(child), successors[child].iter()));
        } else {
            if let Some(node) = *node {
                next -= 1;
                positions[node] = next;
            }
            stack.pop();
        }
    }
    positions
}

fn columns(successors: &[Vec<usize>], positions: &[usize]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..successors.len());
    order.sort_by_key(|node| positions[*node]);
    let forward = |node: usize| successors[node].iter().filter(move |it| positions[**it] > positions[node]);
    let (mut columns, mut clients) = (vec![0; order.len()], vec![0; order.len()]);
    for &node in &order {
        for &server in forward(node) {
            columns[server] = columns[server].max(columns[node] + 1).min(MAX_COLUMNS - 1);
            clients[server] += 1;
        }
    }
    // A node moves up to its nearest server, unless that lengthens more lines than it shortens.
    for node in order.into_iter().rev().filter(|node| forward(*node).count() >= clients[*node]) {
        if let Some(column) = forward(node).map(|server| columns[*server] - 1).min() {
            columns[node] = columns[node].max(column);
        }
    }
    columns
}

/// Moves each slot towards its neighbours, from the left and from the right in turn. Returns the height.
fn settle(slots: &mut [Slot]) -> f32 {
    let mut columns = vec![Vec::new(); MAX_COLUMNS];
    slots.iter().enumerate().for_each(|(index, slot)| columns[slot.place.column].push(index));
    columns.iter_mut().for_each(|column| spread(column, slots));
    for sweep in 0..=SWEEPS {
        for column in &mut columns {
            for &index in column.iter() {
                let neighbours = &slots[index].neighbours[sweep % 2];
                if !neighbours.is_empty() {
                    let sum: f32 = neighbours.iter().map(|it| slots[*it].place.y).sum();
                    slots[index].place.y = sum / neighbours.len() as f32;
                }
            }
            spread(column, slots);
        }
        columns.reverse();
    }
    let top = slots.iter().map(|slot| slot.place.y - slot.height / 2.0).fold(f32::MAX, f32::min);
    slots.iter_mut().for_each(|slot| slot.place.y -= top);
    slots.iter().map(|slot| slot.place.y + slot.height / 2.0).fold(0.0, f32::max)
}

/// Moves a column's slots as little as possible so that none overlap, by pooling adjacent violators.
fn spread(column: &mut [usize], slots: &mut [Slot]) {
    column.sort_by(|one, other| slots[*one].place.y.total_cmp(&slots[*other].place.y));
    // A run of slots that touch: their number, and their mean distance from where tight packing puts them.
    let (mut runs, mut packed) = (Vec::<(usize, f32)>::new(), 0.0);
    for &index in column.iter() {
        let Slot { place, height, .. } = &mut slots[index];
        let (mut count, mut shift) = (1, place.y - (packed + *height / 2.0));
        (place.y, packed) = (packed + *height / 2.0, packed + *height);
        while let Some((more, other)) = runs.pop_if(|(_, other)| *other > shift) {
            shift = (shift * count as f32 + other * more as f32) / (count + more) as f32;
            count += more;
        }
        runs.push((count, shift));
    }
    let shifts = runs.into_iter().flat_map(|(count, shift)| std::iter::repeat_n(shift, count));
    column.iter().zip(shifts).for_each(|(index, shift)| slots[*index].place.y += shift);
}
