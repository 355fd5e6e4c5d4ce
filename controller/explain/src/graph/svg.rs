//! The picture as SVG. Highlighting is CSS alone, so the file has no script.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use super::markup::{escape, shorten};
use super::model::{Class, Edge, Graph, Node, list_ports};
use super::panels::{self, GUTTER, MARGIN, MIN_WIDTH, NODE_HEIGHT, NODE_WIDTH, Panel, Point};

const STYLE: &str = "\
svg{font:12px Helvetica,Arial,sans-serif;fill:#1f2933}
.title,.heading{font-size:15px;font-weight:bold}
.gap{fill:#b42318;font-weight:bold}
.panel{fill:#f4f6f8;stroke:#cbd2d9}
.box{fill:#fff;stroke:#52606d}
.elsewhere .box{fill:#e4e7eb;stroke:#9aa5b1}
.name{font-weight:bold}
.elsewhere .name{font-weight:normal}
.detail{font-size:10px;fill:#52606d}
.badge circle{fill:#dceefb;stroke:#186faf}
.badge text{font-size:10px;font-weight:bold;text-anchor:middle;fill:#0f4c81}
.hub circle{fill:#186faf}
.hub text{fill:#fff}
.allowed{color:#7b8794}
.would-drop{color:#b45309}
.denied{color:#c81e1e}
.line{fill:none;stroke:currentColor;stroke-width:1.2}
.would-drop .line{stroke-width:2.2;stroke-dasharray:2 3}
.denied .line{stroke-width:2.2;stroke-dasharray:8 4}
.head{fill:currentColor}
.sign{font-size:11px;font-weight:bold;text-anchor:middle;fill:currentColor;stroke:#fff;stroke-width:4;paint-order:stroke}
.node{cursor:pointer;outline:none}
.node:is(:hover,:focus) .box,.edge:hover .line{stroke-width:3}
svg:has(.node:is(:hover,:focus)) :is(.node,.edge){opacity:.15}
";
const LINE_HEIGHT: f32 = 22.0;
/// In characters.
const NAME_LENGTH: usize = 21;
const DETAIL_LENGTH: usize = 30;
const GAP_LINE_LENGTH: usize = 130;
/// A tooltip's further lines are only counted.
const TOOLTIP_LINES: usize = 20;

pub(super) struct Svg<'a>(pub(super) &'a Graph<'a>);

impl Display for Svg<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let graph = self.0;
        let (panels, gaps) =
            (panels::arrange(graph), Vec::from_iter(graph.gaps.iter().flat_map(|gap| wrap(gap))));
        let top = MARGIN + (3 + gaps.len() + graph.hubs.len()) as f32 * LINE_HEIGHT;
        let width = 2.0 * MARGIN + panels.iter().map(|it| it.corner.x + it.width).fold(MIN_WIDTH, f32::max);
        let height = top + MARGIN + panels.iter().map(|it| it.corner.y + it.height).fold(0.0, f32::max);
        let size = format!(r#"width="{width:.0}" height="{height:.0}""#);
        writeln!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width:.0} {height:.0}">"#
        )?;
        write!(f, "<style>\n{STYLE}")?;
        for node in 0..graph.nodes.len() {
            writeln!(f, "svg:has(.n{node}:is(:hover,:focus)) .p{node}{{opacity:1!important}}")?;
        }
        writeln!(f, r##"</style><rect {size} fill="#fff"/>"##)?;
        legend(f, graph, &gaps)?;

        let mut edges_at = vec![Vec::new(); graph.nodes.len()];
        for edge in &graph.edges {
            BTreeSet::from([edge.client, edge.server]).into_iter().for_each(|end| edges_at[end].push(edge));
        }
        for panel in &panels {
            let Point { x, y } = panel.corner;
            writeln!(f, r#"<g transform="translate({:.0} {:.0})">"#, MARGIN + x, top + y)?;
            draw_panel(f, graph, panel, &edges_at)?;
            writeln!(f, "</g>")?;
        }
        writeln!(f, "</svg>")
    }
}

fn wrap(text: &str) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.len() + word.len() < GAP_LINE_LENGTH) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.into()),
        }
    }
    lines
}

fn text(f: &mut Formatter, class: &str, x: f32, y: f32, content: &str) -> fmt::Result {
    write!(f, r#"<text class="{class}" x="{x:.0}" y="{y:.0}">{}</text>"#, escape(content))
}

fn tooltip(f: &mut Formatter, mut lines: impl Iterator<Item = String>) -> fmt::Result {
    let mut shown: Vec<_> = lines.by_ref().take(TOOLTIP_LINES).map(|line| escape(&line)).collect();
    shown.extend(Some(lines.count()).filter(|more| *more > 0).map(|more| format!("and {more} more")));
    write!(f, "<title>{}</title>", shown.join("\n"))
}

fn badge(f: &mut Formatter, letter: char, is_hub: bool, x: f32, y: f32) -> fmt::Result {
    let class = if is_hub { "badge hub" } else { "badge" };
    write!(f, r#"<g class="{class}"><circle cx="{x:.0}" cy="{y:.0}" r="7"/>"#)?;
    write!(f, r#"<text x="{x:.0}" y="{:.0}">{letter}</text></g>"#, y + 4.0)
}

fn sign(class: Class) -> &'static str {
    ["", "!", "×"][class as usize]
}

fn legend(f: &mut Formatter, graph: &Graph, gaps: &[String]) -> fmt::Result {
    let mut y = MARGIN + 10.0;
    let title = if graph.chosen.is_empty() { format!("{}: none", graph.title) } else { graph.title.clone() };
    text(f, "title", MARGIN, y, &title)?;
    for gap in gaps {
        y += LINE_HEIGHT;
        text(f, "gap", MARGIN, y, gap)?;
    }
    y += LINE_HEIGHT;
    for (class, x) in Class::ALL.into_iter().zip([MARGIN, MARGIN + 120.0, MARGIN + 260.0]) {
        write!(f, r#"<g class="{}"><path class="line" d="M{x} {}h44"/>"#, class.word(), y - 4.0)?;
        text(f, "sign", x + 22.0, y, sign(class))?;
        text(f, "key", x + 52.0, y, class.word())?;
        writeln!(f, "</g>")?;
    }
    let x = MARGIN + 380.0;
    write!(
        f,
        r#"<g class="elsewhere"><rect class="box" x="{x}" y="{}" width="32" height="14" rx="7"/></g>"#,
        y - 11.0
    )?;
    text(f, "key", x + 40.0, y, "in another namespace, or not a pod")?;
    for (index, hub) in graph.hubs.iter().enumerate() {
        y += LINE_HEIGHT;
        let ports =
            list_ports(graph.edges.iter().filter(|it| it.hub == Some(index)).flat_map(Edge::ports), 3);
        let (name, verb) =
            (graph.nodes[hub.node].full_name(), if hub.is_server { "calls" } else { "is called by" });
        badge(f, hub.letter, false, MARGIN + 7.0, y - 4.0)?;
        text(f, "key", MARGIN + 22.0, y, &format!("{verb} {} on {ports}", shorten(&name, 80)))?;
    }
    let hint = "Arrows point at servers. Hover for ports and counts; click a workload to keep its paths highlighted.";
    text(f, "detail", MARGIN, y + LINE_HEIGHT, hint)?;
    writeln!(f)
}

fn draw_panel(f: &mut Formatter, graph: &Graph, panel: &Panel, edges_at: &[Vec<&Edge>]) -> fmt::Result {
    let Panel { namespace, width, height, .. } = panel;
    write!(f, r#"<rect class="panel" width="{width:.0}" height="{height:.0}" rx="8"/>"#)?;
    text(f, "heading", MARGIN, 24.0, &shorten(namespace, (width / 9.5) as usize))?;
    let mut in_panel = BTreeMap::<usize, Vec<&Edge>>::new();
    // Those that are not allowed come last, so that nothing covers them.
    for class in Class::ALL {
        for (edge, points) in panel.edges.iter().filter(|(edge, _)| edge.class == class) {
            [edge.client, edge.server]
                .into_iter()
                .for_each(|end| in_panel.entry(end).or_default().push(edge));
            draw_edge(f, edge, points)?;
        }
    }
    for &(node, at) in &panel.nodes {
        let is_home = graph.nodes[node].namespace() == Some(namespace);
        draw_node(f, graph, node, at, is_home, if is_home { &edges_at[node] } else { &in_panel[&node] })?;
    }
    Ok(())
}

fn draw_edge(f: &mut Formatter, edge: &Edge, points: &[Point]) -> fmt::Result {
    let Edge { client, server, class, .. } = *edge;
    // A pair may have a line of each class.
    let offset = [0.0, -10.0, 10.0][class as usize];
    let (from, to) = (points[0], points[points.len() - 1]);
    let (y, mut end_y) = (from.y + offset, to.y + offset);
    // The sides at which a line leaves and enters a column.
    let (exit, entry) = if from.x < to.x { (NODE_WIDTH, 0.0) } else { (0.0, NODE_WIDTH) };
    let (path, label) = if from.x == to.x {
        end_y += if client == server { 8.0 } else { 0.0 };
        let (x, bend) = (from.x + NODE_WIDTH, from.x + NODE_WIDTH + GUTTER / 2.0);
        let path = format!("M{x:.0} {y:.0}C{bend:.0} {:.0} {bend:.0} {end_y:.0} {x:.0} {end_y:.0}", y - 12.0);
        (path, Point { x: bend, y: (y + end_y) / 2.0 })
    } else {
        let mut path = format!("M{:.0} {y:.0}", from.x + exit);
        let height = |index: usize| {
            points[index].y + if index.is_multiple_of(points.len() - 1) { offset } else { 0.0 }
        };
        let middle = |index: usize| (points[index - 1].x + exit + points[index].x + entry) / 2.0;
        for (index, point) in points.iter().enumerate().skip(1) {
            let (x, y0, y1) = (middle(index), height(index - 1), height(index));
            path += &format!("C{x:.0} {y0:.0} {x:.0} {y1:.0} {:.0} {y1:.0}", point.x + entry);
            if index < points.len() - 1 {
                path += &format!("H{:.0}", point.x + exit);
            }
        }
        (path, Point { x: middle(1), y: (height(0) + height(1)) / 2.0 })
    };
    write!(f, r#"<g class="edge {} p{client} p{server}">"#, class.word())?;
    tooltip(f, edge.lines())?;
    let back = if from.x < to.x { -8 } else { 8 };
    write!(
        f,
        r#"<path class="line" d="{path}"/><path class="head" d="M{:.0} {end_y:.0}l{back} -4v8z"/>"#,
        to.x + entry
    )?;
    if class != Class::Allowed {
        text(f, "sign", label.x, label.y + 4.0, &format!("{} {}", sign(class), list_ports(edge.ports(), 1)))?;
    }
    writeln!(f, "</g>")
}

/// `edges` are all of the node's in its own panel, and elsewhere those of that panel.
fn draw_node(
    f: &mut Formatter,
    graph: &Graph,
    index: usize,
    at: Point,
    is_home: bool,
    edges: &[&Edge],
) -> fmt::Result {
    let node = graph.nodes[index];
    let peers = BTreeSet::from_iter(edges.iter().map(|edge| edge.other_end(index)).chain([index]));
    let classes = Vec::from_iter(peers.iter().map(|peer| format!("p{peer}"))).join(" ");
    let (place, radius) = if is_home { ("home", 4) } else { ("elsewhere", 19) };
    write!(f, r#"<g class="node {place} n{index} {classes}" tabindex="0">"#)?;
    tooltip(f, [node.full_name()].into_iter().chain(edges.iter().flat_map(|edge| edge.lines())))?;
    let (x, y) = (at.x, at.y - NODE_HEIGHT / 2.0);
    write!(
        f,
        r#"<rect class="box" x="{x:.0}" y="{y:.0}" width="{NODE_WIDTH}" height="{NODE_HEIGHT}" rx="{radius}"/>"#
    )?;

    let served = edges.iter().filter(|edge| edge.server == index && edge.class != Class::Denied);
    let ports = list_ports(served.flat_map(|edge| edge.ports()), 2);
    let detail = match node {
        Node::Workload { namespace, .. } if !is_home => format!("in {namespace}"),
        Node::Workload { kind, .. } if ports.is_empty() => kind.into(),
        _ => ports,
    };
    text(
        f,
        "name",
        x + 10.0,
        y + if detail.is_empty() { 23.0 } else { 17.0 },
        &shorten(&node.name(), NAME_LENGTH),
    )?;
    text(f, "detail", x + 10.0, y + 30.0, &shorten(&detail, DETAIL_LENGTH))?;

    let hubs = BTreeSet::from_iter(edges.iter().filter_map(|edge| edge.hub));
    for (position, hub) in hubs.into_iter().rev().map(|hub| &graph.hubs[hub]).enumerate() {
        badge(f, hub.letter, hub.node == index, x + NODE_WIDTH - 12.0 - 16.0 * position as f32, y - 1.0)?;
    }
    writeln!(f, "</g>")
}
