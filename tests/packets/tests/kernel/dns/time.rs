//! How long an answer counts, for new connections and for open ones.

use std::net::SocketAddr;

use tidegate::bpf::{Paths, uptime};
use tidegate_common::Settings;
use tidegate_lab::dns::Record;
use tidegate_packets::Action::{self, Drop, Pass};
use tidegate_packets::Hook;
use tidegate_packets::conversation::Speaker::{self, Client, Server};
use tidegate_packets::conversation::{Conversation, SHORT_CONNECTION, Segment, Transport};
use tidegate_packets::manifest::deny_all;

use super::{GRACE, Pod, TTL, allow_list, with_names, with_settings};

impl Pod<'_, '_> {
    pub(super) fn connect(&mut self, number: u32) -> Conversation {
        let mut talk =
            Conversation::new(Transport::Tcp, self.new_socket(), SocketAddr::new(self.address(number), 443));
        for (speaker, segment) in &SHORT_CONNECTION[..3] {
            assert_eq!(self.say(&mut talk, *speaker, *segment), Pass);
        }
        talk
    }

    fn say(&mut self, talk: &mut Conversation, speaker: Speaker, segment: Segment) -> Action {
        let hook = [Hook::From(self.device), Hook::To(self.device)][speaker as usize];
        self.rig.run(hook, &talk.say(speaker, segment)).unwrap().action
    }

    /// Changes policy, so that the connection is judged again, and has the server speak first.
    pub(super) fn talk_after(&mut self, change: &str, talk: &mut Conversation) -> [Action; 2] {
        assert!(self.rig.apply(change).unwrap().committed);
        [Server, Client].map(|speaker| self.say(talk, speaker, Segment::Data))
    }
}

#[test]
fn the_deadline_is_the_least_ttl_of_the_chain_and_the_grace() {
    with_names("example.com", |pod| {
        let now = || uptime().unwrap().as_secs() as u32;
        let week = 7 * 24 * 3600;
        let cases = [(900, 60, 60), (60, 900, 60), (900, 0, 0), (900, 1 << 31, 0), (1 << 30, 1 << 30, week)];
        for (number, (of_alias, of_address, expected)) in (1..).zip(cases) {
            let (question, before) = (pod.question("example.com"), now());
            let records = [
                Record::alias("example.com", of_alias, "a.test"),
                Record::address("a.test", of_address, pod.address(number)),
            ];
            pod.exchange(&question, &question.answer(records));
            let learnt = pod.dns().names_at(pod.device.index(), pod.address(number)).unwrap();
            // The programs' clock may be a tick behind.
            assert!((before - 1..=now()).contains(&(learnt[0].deadline - expected - GRACE)), "{learnt:?}");
        }

        // A shorter answer takes nothing from a longer one.
        let question = pod.question("example.com");
        pod.resolve("example.com", [9]);
        pod.exchange(&question, &question.resolved(0, [pod.address(9)]));
        pod.age(TTL / 2);
        assert!(pod.reaches(9));
    });
}

#[test]
fn expiry_stops_new_connections_and_only_a_change_of_policy_cuts_open_ones() {
    with_names("example.com, other.test", |pod| {
        pod.resolve("example.com", [1]);
        pod.resolve("unlisted.test", [2]);
        let mut talk = pod.connect(1);
        pod.age(TTL + GRACE + 1);
        assert!(!pod.reaches(1) && !pod.reaches(2));
        let has_expired = [1, 2, 3].map(|number| pod.foretell(number, 443).connection.has_expired_answer());
        assert_eq!(has_expired, [true, false, false]);
        let paths = Paths::open(&pod.rig.pin_dir).unwrap();
        let expired = Vec::from_iter(
            paths.take().filter(|it| it.connection.has_expired_answer()).map(|it| it.connection.peer()),
        );
        assert_eq!(expired, [pod.address(1)]);

        assert_eq!(pod.talk_after(&deny_all("server"), &mut talk), [Pass; 2]);
        assert_eq!(pod.talk_after(&allow_list("client", "example.com"), &mut talk), [Pass; 2]);
        // A SYN does not get by on the ports of an open connection.
        assert_eq!(pod.say(&mut talk.clone(), Client, Segment::Syn), Drop);
        assert_eq!(pod.talk_after(&allow_list("client", "other.test"), &mut talk), [Drop; 2]);

        pod.rig.apply(&allow_list("client", "example.com")).unwrap();
        pod.resolve("example.com", [1]);
        assert!(pod.reaches(1));
    });
}

#[test]
fn new_programs_go_on_with_what_was_learnt_and_asked() {
    with_names("example.com", |pod| {
        pod.resolve("example.com", [1]);
        let question = pod.question("example.com");
        let ends = pod.ask(&question);
        let successor = pod.rig.successor(&[]).unwrap();
        let old = std::mem::replace(&mut pod.rig.programs, successor);
        pod.receive(ends, &question.resolved(TTL, [pod.address(2)]).bytes());
        assert!(pod.reaches(1) && pod.reaches(2));
        pod.rig.programs = old;
    });
}

#[test]
fn a_socket_that_is_older_than_the_rule_is_read_even_if_connections_are_kept() {
    with_settings(Settings { flags: Settings::KEEP_CONNECTIONS, ..Settings::DEFAULT }, "", |pod| {
        let port = pod.port;
        pod.resolve("example.com", [1]);
        pod.rig.apply(&allow_list("client", "example.com")).unwrap();
        pod.port = port;
        pod.resolve("example.com", [2]);
        assert_eq!([1, 2].map(|number| pod.reaches(number)), [false, true]);
    });
}
