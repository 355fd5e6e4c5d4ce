//! Which names a rule matches, and which records of an answer count.

use tidegate_common::dns::Answer;
use tidegate_lab::dns::{Message, Record};
use tidegate_packets::Family;

use super::{TTL, allow_list, with_names};

#[test]
fn a_name_is_exact_and_a_wildcard_stands_for_whole_labels() {
    let longest =
        ["a".repeat(63), "b".repeat(63), "c".repeat(63), "d".repeat(48), "wild.example".into()].join(".");
    let deepest = "1.2.3.4.5.6.7.8.deep.test";
    with_names(
        &format!("Exact.Example., '*.wild.example', _srv.under_score.example, '*.{deepest}'"),
        |pod| {
            let cases = [
                ("exact.example", true),
                ("eXaCt.EXAMPLE", true),
                ("www.exact.example", false),
                ("inexact.example", false),
                ("exact.example.org", false),
                ("example", false),
                ("a.wild.example", true),
                ("a.b.c.d.e.f.g.h.i.j.k.l.m.WILD.example", true),
                (&longest, true),
                ("wild.example", false),
                ("awild.example", false),
                ("a.wild.example.evil", false),
                ("a.wil.dexample", false),
                ("a\\.wild.example", false),
                ("a.wild\\.example", false),
                ("_srv.under_score.example", true),
                (deepest, false),
                (&format!("0.{deepest}"), true),
                (&format!("x.y.0.{deepest}"), true),
            ];
            for (number, (name, is_allowed)) in (1..).zip(cases) {
                assert!(!pod.reaches(number));
                pod.resolve(name, [number]);
                assert_eq!(pod.reaches(number), is_allowed, "{name}");
            }
        },
    );
}

#[test]
fn a_chain_of_aliases_counts_in_any_order_and_other_records_do_not() {
    with_names("www.example.com, edge.cdn.test", |pod| {
        for (first, is_compressed, is_reversed) in
            [(0, true, false), (10, false, false), (20, true, true), (30, false, true)]
        {
            let question = pod.question("www.example.com");
            let mut answer = question.answer([
                Record::alias("www.example.com", TTL, "www.example.com.cdn.test"),
                Record::alias("WWW.example.com.cdn.test", TTL, "a1.cdn.test"),
                Record::address("a1.cdn.test", TTL, pod.address(first + 1)),
                Record::address("A1.CDN.test", TTL, pod.address(first + 2)),
                Record::address("edge.cdn.test", TTL, pod.address(first + 3)),
                Record::address("www.example.com.cdn.test", TTL, pod.address(first + 4)),
            ]);
            answer.additions.push(Record::address("a1.cdn.test", TTL, pod.address(first + 5)));
            if is_reversed {
                answer.answers.reverse();
            }
            pod.exchange(&question, &Message { is_compressed, ..answer });
            assert_eq!(
                [1, 2, 3, 4, 5].map(|number| pod.reaches(first + number)),
                [true, true, false, false, false]
            );
        }

        // The name that counts is the one that the pod asked for.
        let question = pod.question("other.test");
        let records = [
            Record::alias("other.test", TTL, "edge.cdn.test"),
            Record::address("edge.cdn.test", TTL, pod.address(50)),
        ];
        pod.exchange(&question, &question.answer(records));
        assert!(!pod.reaches(50));

        let question = pod.question("www.example.com");
        pod.exchange(&question, &Message { is_error: true, ..question.resolved(TTL, [pod.address(51)]) });
        assert!(!pod.reaches(51));
        assert_eq!((pod.counted(Answer::Learnt), pod.counted(Answer::Empty)), (5, 1));
    });
}

#[test]
fn a_resolver_of_one_family_teaches_addresses_of_the_other() {
    with_names("example.com", |pod| {
        let (own, other) = (pod.family, if pod.family == Family::V4 { Family::V6 } else { Family::V4 });
        pod.family = other;
        let (question, address) = (pod.question("example.com"), pod.address(1));
        pod.family = own;
        pod.exchange(&question, &question.resolved(TTL, [address]));
        assert!(!pod.reaches(1));
        pod.family = other;
        assert!(pod.reaches(1));
    });
}

#[test]
fn a_change_of_policy_needs_no_new_answer() {
    with_names("unrelated.test", |pod| {
        pod.resolve("api.eu.example.com", [1]);
        for (names, is_allowed) in [
            ("unrelated.test", false),
            ("api.eu.example.com", true),
            ("'*.example.com'", true),
            ("'*.us.example.com'", false),
            ("'*.eu.example.com', example.com", true),
        ] {
            pod.rig.apply(&allow_list("client", names)).unwrap();
            assert_eq!(pod.reaches(1), is_allowed, "{names}");
        }
    });
}
