//! Whose answers count, and for whom.

use tidegate_common::Flow;
use tidegate_common::dns::Answer;
use tidegate_lab::dns::Message;
use tidegate_packets::Action::Pass;
use tidegate_packets::craft::{ETHERNET, PORT_UNREACHABLE, icmp, udp_with};
use tidegate_packets::manifest::admin_policy;
use tidegate_packets::{Device, Family, Hook, OUTSIDE, REMOTE};

use super::{CACHE, DENY_ALL, TTL, allow_list, with_names, with_policies};

#[test]
fn only_a_trusted_server_teaches() {
    with_names("example.com", |pod| {
        for (number, server, counts) in [(1, OUTSIDE, false), (2, REMOTE, false), (3, CACHE, true)] {
            pod.server = server;
            pod.resolve("example.com", [number]);
            assert_eq!(pod.reaches(number), counts);
        }
        assert_eq!(pod.counted(Answer::OtherServer), 2);
    });
}

#[test]
fn only_the_answer_to_an_open_question_teaches() {
    with_names("example.com", |pod| {
        let (question, unrelated) = (pod.question("example.com"), pod.question("unrelated.test"));
        let (ends, other_ends) = (pod.ask(&question), pod.ask(&unrelated));
        let answer = question.resolved(TTL, [pod.address(1)]);
        let family = if pod.family == Family::V4 { Family::V6 } else { Family::V4 };
        pod.receive(ends, &Message { id: answer.id ^ 1, ..answer.clone() }.bytes());
        pod.receive(ends, &Message { family, ..answer.clone() }.bytes());
        pod.receive(ends, &Message { is_answer: false, ..answer.clone() }.bytes());
        pod.receive(other_ends, &Message { id: unrelated.id, ..answer.clone() }.bytes());
        pod.receive(other_ends, &answer.bytes());

        // An error that quotes an answer is none, and neither is one that the pod itself sends.
        let (own, backend) = ends;
        let quote = udp_with(own, backend, &answer.bytes()).frame();
        let error = icmp(backend.ip(), own.ip(), PORT_UNREACHABLE, [0; 4], &quote[ETHERNET..]);
        pod.rig.expect(Pass, Hook::To(pod.device), &error.frame());
        let forged = udp_with(own, pod.server.at(pod.family, 53), &answer.bytes());
        pod.rig.expect(Pass, Hook::From(pod.device), &forged.frame());
        assert!(!pod.reaches(1));
        assert_eq!((pod.counted(Answer::Unasked), pod.counted(Answer::Malformed)), (4, 1));

        // None of them has used the question up, and the real answer does.
        pod.receive(ends, &answer.bytes());
        pod.receive(ends, &question.resolved(TTL, [pod.address(2)]).bytes());
        assert_eq!([pod.reaches(1), pod.reaches(2)], [true, false]);
    });
}

#[test]
fn an_answer_counts_for_its_own_pod_alone() {
    with_policies(&(allow_list("client", "example.com") + &allow_list("server", "example.com")), |pod| {
        pod.resolve("example.com", [1]);
        pod.device = Device::Server;
        assert!(!pod.reaches(1));
        pod.resolve("example.com", [1]);
        assert!(pod.reaches(1));
    });
}

#[test]
fn the_rule_does_not_allow_dns() {
    let policy = admin_policy(
        "client",
        &format!("egress: [{{action: Allow, to: [domainNames: [example.com]]}}, {DENY_ALL}]"),
    );
    with_policies(&policy, |pod| {
        let question =
            udp_with(pod.new_socket(), CACHE.at(pod.family, 53), &pod.question("example.com").bytes());
        pod.rig.expect_drop(
            tidegate_common::DropReason::PolicyEgress,
            Hook::From(pod.device),
            &question.frame(),
        );
    });
}

#[test]
fn a_pod_that_no_such_rule_selects_is_not_read_until_one_does() {
    with_policies(&allow_list("server", "example.com"), |pod| {
        let question = pod.question("example.com");
        let ends = pod.ask(&question);
        pod.receive(ends, &question.resolved(TTL, [pod.address(1)]).bytes());
        assert!(pod.rig.flows().iter().all(|flow| flow.flags & Flow::DNS == 0));
        assert!(pod.dns().pods().unwrap().is_empty());

        // The same socket goes on.
        pod.rig.apply(&allow_list("client", "example.com")).unwrap();
        for number in [2, 3] {
            pod.port = ends.0.port() - 1;
            assert_eq!(pod.ask(&question), ends);
            pod.receive(ends, &question.resolved(TTL, [pod.address(number)]).bytes());
        }
        assert_eq!([1, 2, 3].map(|number| pod.reaches(number)), [false, true, true]);
    });
}
