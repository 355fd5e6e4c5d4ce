//! A pod's quota, and what gives way when it is used up.

use std::sync::Barrier;
use std::thread;

use aya::programs::{TestRun, TestRunOptions};
use tidegate::bpf::Program;
use tidegate_common::dns::{Answer, Bucket, Client, LearntName};
use tidegate_packets::Action::Pass;
use tidegate_packets::Device;
use tidegate_packets::craft::udp_with;
use tidegate_packets::manifest::deny_all;

use super::{CACHE, Pod, TTL, allow_list, with_names, with_policies};

const QUOTA: u32 = Bucket::OF_A_POD * Bucket::SLOTS as u32;

impl Pod<'_, '_> {
    /// Three times the quotas, under names that end like this.
    fn flood(&mut self, suffix: &str) {
        (0..3 * LearntName::OF_A_POD)
            .for_each(|it| self.resolve(&format!("n{it}.{suffix}"), 10_000 + 4 * it..10_004 + 4 * it));
    }

    fn evictions(&self) -> u64 {
        self.rig.counters.dns_evictions().unwrap()
    }
}

#[test]
fn twelve_names_keep_a_hundred_addresses_each_beside_any_number_that_no_rule_lists() {
    with_names("'*.example.com'", |pod| {
        (0..12).for_each(|name| pod.resolve(&format!("n{name}.example.com"), 100 * name..100 * (name + 1)));
        pod.flood("unlisted.test");
        assert!((0..1200).all(|number| pod.foretell(number, 443).dropped.is_none()));
        assert_eq!((pod.evictions(), pod.counted(Answer::Lost)), (0, 0));
    });
}

#[test]
fn a_pod_evicts_only_its_own_and_its_newest_answer_always_counts() {
    with_policies(
        &(allow_list("client", "'*.example.com'") + &allow_list("server", "'*.example.com'")),
        |pod| {
            pod.resolve("quiet.example.com", 0..100);
            pod.device = Device::Server;
            pod.flood("example.com");
            assert!(pod.evictions() > 0);
            // Their TTL is the shortest, and other answers come before their connections.
            for round in 0..20 {
                let question = pod.question(&format!("last{round}.example.com"));
                let numbers = 200 + 100 * round..200 + 100 * (round + 1);
                pod.exchange(&question, &question.resolved(60, numbers.clone().map(|it| pod.address(it))));
                (0..20).for_each(|it| {
                    pod.resolve(&format!("n{round}-{it}.example.com"), [5000 + 20 * round + it])
                });
                assert!(numbers.into_iter().all(|number| pod.reaches(number)));
            }
            let kept = (10_000..10_000 + 12 * LearntName::OF_A_POD)
                .filter(|&it| pod.foretell(it, 443).dropped.is_none())
                .count();
            assert!(
                kept <= QUOTA as usize
                    && pod.rig.map("dns_names").count().unwrap() <= 1 + LearntName::OF_A_POD as usize
            );

            pod.device = Device::Client;
            assert!((0..100).all(|number| pod.reaches(number)));
        },
    );
}

#[test]
fn an_address_with_many_names_leaves_room_for_the_others() {
    with_names("'*.example.com'", |pod| {
        (0..10).for_each(|name| pod.resolve(&format!("n{name}.example.com"), 100 * name..100 * (name + 1)));
        (0..200).for_each(|name| pod.resolve(&format!("bucket{name}.example.com"), [5000]));
        assert!((0..1000).chain([5000]).all(|number| pod.foretell(number, 443).dropped.is_none()));
    });
}

#[test]
fn an_open_connection_outlasts_its_answer_and_a_flood_of_others() {
    with_names("example.com", |pod| {
        pod.resolve("example.com", [1, 2]);
        let mut talks = [1, 2].map(|number| pod.connect(number));
        pod.dns().set_in_use([(pod.device.index(), pod.address(1))]).unwrap();
        pod.age(2 * TTL);
        pod.flood("unlisted.test");
        assert_eq!(pod.talk_after(&deny_all("server"), &mut talks[0]), [Pass; 2]);
        assert_ne!(
            pod.talk_after(&deny_all("client"), &mut talks[1]),
            [Pass; 2],
            "the flood has evicted nothing"
        );
    });
}

#[test]
fn a_slow_answer_outlasts_quick_ones_and_many_questions_may_wait() {
    with_names("'*.example.com'", |pod| {
        let mut waiting = Vec::new();
        for number in 0..Client::QUESTIONS - 1 {
            let question = pod.question(&format!("n{number}.example.com"));
            waiting.push((number, pod.ask(&question), question));
        }
        (0..2 * Client::QUESTIONS).for_each(|_| pod.resolve("quick.example.com", [9000]));
        for (number, ends, question) in waiting {
            pod.receive(ends, &question.resolved(TTL, [pod.address(number)]).bytes());
            assert!(pod.reaches(number));
        }
    });
}

#[test]
fn two_cpus_read_one_pods_answers_at_once() {
    const EACH: u32 = 250;
    with_names("'*.example.com'", |pod| {
        pod.server = CACHE;
        let answers = [0, EACH].map(|first| {
            Vec::from_iter((first..first + EACH).map(|number| {
                let question = pod.question(&format!("{number:03}.example.com"));
                let (own, server) = pod.ask(&question);
                udp_with(server, own, &question.resolved(TTL, [pod.address(number)]).bytes()).frame()
            }))
        });
        // The start of `struct __sk_buff`, with the devices that the packet comes from and goes to.
        let context = [0, 0, 0, 0, 0, 0, 0, 0, 0, Device::Uplink as u32, pod.device as u32];
        let (program, start) = (&*pod.rig.programs.tc(Program::ToPod).unwrap(), Barrier::new(2));
        thread::scope(|scope| {
            for frames in &answers {
                scope.spawn(|| {
                    start.wait();
                    for frame in frames.iter() {
                        let (data_in, ctx_in) = (Some(&frame[..]), Some(bytemuck::cast_slice(&context)));
                        program
                            .test_run(TestRunOptions { data_in, ctx_in, ..TestRunOptions::new() })
                            .unwrap();
                    }
                });
            }
        });
        let dns = pod.dns();
        for number in 0..2 * EACH {
            let names = dns.names_at(pod.device.index(), pod.address(number)).unwrap();
            assert_eq!(
                Vec::from_iter(names.iter().map(|it| it.name.to_string())),
                [format!("{number:03}.example.com")]
            );
        }
    });
}

#[test]
fn a_pod_that_has_gone_leaves_nothing() {
    with_policies(&(allow_list("client", "example.com") + &allow_list("server", "example.com")), |pod| {
        let entries = |pod: &Pod| {
            ["dns_clients", "dns_buffers", "dns_addresses", "dns_names"]
                .map(|it| pod.rig.map(it).count().unwrap())
        };
        pod.resolve("example.com", [1]);
        pod.device = Device::Server;
        pod.resolve("example.com", 0..100);
        pod.rig.netns.ip("link del server").unwrap();
        pod.dns().forget_departed(pod.dns().pods().unwrap()).unwrap();
        assert_eq!(entries(pod), [1; 4]);
        pod.device = Device::Client;
        assert!(pod.reaches(1));
    });
}

#[test]
fn an_answer_that_a_rule_comes_to_list_outlasts_unlisted_ones() {
    with_names("other.test", |pod| {
        let question = pod.question("example.com");
        pod.exchange(&question, &question.resolved(TTL / 2, [pod.address(1)]));
        pod.rig.apply(&allow_list("client", "example.com")).unwrap();
        (0..40).for_each(|name| pod.resolve(&format!("n{name}.unlisted.test"), [1]));
        pod.flood("unlisted.test");
        assert!(pod.reaches(1));
    });
}
