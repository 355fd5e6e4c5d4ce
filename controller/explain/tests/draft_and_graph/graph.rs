//! What the pictures show.

use std::{env, fs};

use roxmltree::{Document, Node, ParsingOptions};
use tidegate_api::history::History;
use tidegate_core::connection::Verdict;
use tidegate_core::model::Direction;
use tidegate_explain::graph::{dot, html, svg};

use crate::histories::*;

fn of_class<'a>(parent: Node<'a, 'a>, class: &'a str) -> impl Iterator<Item = Node<'a, 'a>> {
    parent
        .descendants()
        .filter(move |it| it.attribute("class").is_some_and(|all| all.split(' ').any(|it| it == class)))
}

/// The tooltip of each element of a class.
fn tooltips(svg: &str, class: &str) -> Vec<String> {
    let document = Document::parse(svg).unwrap();
    of_class(document.root(), class).map(|it| it.first_child().unwrap().text().unwrap().into()).collect()
}

#[test]
fn the_picture_in_the_docs_is_what_it_draws() {
    let (file, picture) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/charts/shop.svg"), svg(&shop(), &[]));
    if env::var_os("TIDEGATE_REDRAW").is_some() {
        fs::write(file, &picture).unwrap();
    }
    assert!(fs::read_to_string(file).unwrap() == picture, "run this test with TIDEGATE_REDRAW=1");
}

#[test]
fn a_connection_is_counted_once_whichever_ends_recorded_it() {
    let (web, db) = (app("shop", "web"), app("shop", "db"));
    let both = |verdict| ends(&web, &db, "80/TCP", verdict);
    for (paths, expected) in [
        (both(Verdict::Allow), "allowed, 10 connections"),
        (vec![record(&web, &db, "80/TCP", Direction::Egress, Verdict::Allow)], "allowed, 10 connections"),
        (vec![record(&web, &db, "80/TCP", Direction::Ingress, Verdict::Allow)], "allowed, 10 connections"),
        (both(Verdict::WouldDrop), "would-drop, 10 connections"),
        (both(Verdict::Deny), "denied, 10 packets"),
    ] {
        let expected = format!("shop/deployment/web → shop/deployment/db 80/TCP: {expected}");
        assert_eq!(tooltips(&svg(&history([paths]), &[]), "edge"), [expected]);
    }
}

#[test]
fn every_format_shows_gaps_and_marks_drops_without_colour() {
    for picture in [svg(&shop(), &[]), html(&shop(), &[])] {
        assert!(
            ["the agent was stopped", ">× 6379/TCP<", ">! 50051/TCP<"].iter().all(|it| picture.contains(it))
        );
    }
    let expected = ["the agent was stopped", r#"denied, 10 packets", style=dashed"#, "style=dotted"];
    assert!(expected.iter().all(|it| dot(&shop(), &[]).contains(it)));
}

#[test]
fn a_namespace_is_drawn_with_its_peers_alone() {
    let nodes = tooltips(&svg(&shop(), &["edge".into()]), "node");
    let names: Vec<_> = nodes.iter().map(|it| it.lines().next().unwrap()).collect();
    let workloads = ["edge/deployment/gateway", "kube-system/deployment/coredns", "shop/deployment/frontend"];
    assert_eq!(names, [&workloads[..], &["203.0.113.0/24"]].concat());
}

#[test]
fn a_hub_has_lines_only_for_what_is_not_allowed() {
    let mut history = cluster(10, 20, 2);
    history.paths.extend(ends(&app("team-00", "new"), &coredns(), "53/UDP", Verdict::Deny));
    let mut edges = tooltips(&svg(&history, &[]), "edge");
    edges.retain(|edge| edge.contains("coredns") || edge.contains("prometheus"));
    // It is in the panels of both ends.
    edges.dedup();
    assert!(matches!(&edges[..], [only] if only.contains("denied")), "{edges:?}");
    assert_eq!(html(&history, &[]).matches("<td>53/UDP</td>").count(), 201);
}

#[test]
fn many_outside_clients_are_one_node() {
    let client = |index| allowed(&block(&format!("192.0.2.{index}/32")), &app("shop", "web"), "80/TCP");
    let history = history((0..50).map(client));
    assert_eq!(tooltips(&svg(&history, &[]), "node").len(), 2);
    assert_eq!(html(&history, &[]).matches("<td>192.0.2.").count(), 50);
}

#[test]
fn each_workload_is_drawn_once_and_no_boxes_overlap() {
    for (namespaces, size, calls) in [(10, 20, 2), (1, 200, 2), (1, 2_500, 4)] {
        let picture = svg(&cluster(namespaces, size, calls), &[]);
        let document = Document::parse(&picture).unwrap();
        assert_eq!(of_class(document.root(), "home").count(), namespaces * size + 2);
        for panel in of_class(document.root(), "panel") {
            let number = |node: Node, name| node.attribute(name).unwrap().parse::<i32>().unwrap();
            let boxes = of_class(panel.parent().unwrap(), "box");
            let mut corners: Vec<_> = boxes.map(|it| (number(it, "x"), number(it, "y"))).collect();
            corners.sort();
            let (width, height) = (number(panel, "width"), number(panel, "height"));
            assert!(
                corners.iter().all(|(x, y)| (0..width - 156).contains(x) && (0..height - 38).contains(y))
            );
            assert!(corners.windows(2).all(|it| it[1].0 - it[0].0 > 156 || it[1].1 - it[0].1 > 38));
        }
    }
}

#[test]
fn an_empty_history_is_a_picture_that_says_so() {
    let picture = svg(&history([]), &[]);
    assert!(tooltips(&picture, "node").is_empty() && picture.contains(": none<"));
}

#[test]
fn text_from_the_cluster_stays_text() {
    let of = |text: &str| {
        let (pod, port) = (app(text, text), format!("0/{text}"));
        History { gaps: vec![gap(text)], ..history([ends(&pod, &pod, &port, Verdict::Deny)]) }
    };
    let (hostile, plain) = (of(HOSTILE), of("x"));
    let elements = |text: String| {
        let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
        let document = Document::parse_with_options(&text, options).unwrap();
        // A long warning takes more lines.
        let all = document.descendants().filter(|it| it.is_element() && it.attribute("class") != Some("gap"));
        Vec::from_iter(all.map(|it| (it.tag_name().name().to_owned(), it.attributes().len())))
    };
    assert_eq!(elements(svg(&hostile, &[])), elements(svg(&plain, &[])));
    assert_eq!(elements(html(&hostile, &[])), elements(html(&plain, &[])));
    assert!(tooltips(&svg(&hostile, &[]), "edge")[0].contains("</title></svg><script>&amp;]]>"));

    let outside_strings = |history| {
        let text = dot(history, &[]).replace(r"\\", "").replace(r#"\""#, "");
        text.split('"').step_by(2).collect::<String>()
    };
    assert_eq!(outside_strings(&hostile), outside_strings(&plain));
}
