//! Names among other rules. The reference evaluator checks the tables, and this checks the programs against those.

use std::collections::BTreeSet;

use fastrand::Rng;
use tidegate_common::protocol;
use tidegate_core::model::{Direction, DomainName};
use tidegate_core::{Decision, Question};
use tidegate_packets::manifest::{admin_policy, audited, policy};

use super::{DENY_ALL, DNS, allow_list, with_policies};

#[test]
fn an_earlier_deny_or_pass_wins_and_a_later_one_does_not() {
    with_policies(&allow_list("client", "example.com"), |pod| {
        pod.resolve("example.com", [1, 2, 3]);
        let only = |action, number| {
            format!(
                "{{action: {action}, to: [networks: ['{}/{}']]}}",
                pod.address(number),
                if pod.address(0).is_ipv4() { 32 } else { 128 }
            )
        };
        let names = "{action: Allow, to: [domainNames: [example.com]], ports: [portNumber: {port: 443}]}";
        let rules = [only("Deny", 1), only("Pass", 2), names.into(), only("Deny", 3)].join(", ");
        let isolation = policy("client", "policyTypes: [Egress], egress: [{ports: [{port: 80}]}]");
        pod.rig.apply(&(admin_policy("client", &format!("egress: [{rules}]")) + &isolation)).unwrap();
        assert_eq!([1, 2, 3].map(|number| pod.reaches(number)), [false, false, true]);
        assert_eq!([1, 2, 3].map(|number| pod.reaches_port(number, 80)), [false, true, false]);
    });
}

#[test]
fn an_audited_list_learns_and_reports_and_drops_nothing() {
    with_policies(&audited(&allow_list("client", "example.com")), |pod| {
        pod.resolve("example.com", [1]);
        pod.resolve("other.test", [2]);
        assert!(pod.reaches(1) && pod.reaches(2));
        let would_pass =
            [1, 2].map(|number| pod.foretell(number, 443).connection.audited.map(Decision::allows));
        assert_eq!(would_pass, [Some(true), Some(false)]);
    });
}

#[test]
fn on_random_rules_the_programs_say_what_the_tables_say() {
    const NAMES: [&str; 4] = ["a.test", "x.a.test", "y.x.a.test", "b.test"];
    const PATTERNS: [&str; 5] = ["a.test", "x.a.test", "'*.a.test'", "'*.x.a.test'", "b.test"];
    with_policies(&allow_list("client", "a.test"), |pod| {
        // Each address has the names of its bits.
        let has = |number: u32, place: usize| number >> place & 1 == 1;
        (0..4).for_each(|place| pod.resolve(NAMES[place], (0..16).filter(|&number| has(number, place))));
        let (mut rng, mut seen) = (Rng::with_seed(17), BTreeSet::new());
        for _ in 0..40 {
            let mut rules = Vec::new();
            for _ in 0..rng.usize(1..6) {
                let length = if pod.address(0).is_ipv4() { 30 } else { 126 };
                let block = format!("networks: ['{}/{length}']", pod.address(4 * rng.u32(..4)));
                let names = format!("domainNames: [{}]", PATTERNS[rng.usize(..5)]);
                let (action, to) = match rng.u8(..6) {
                    0 => ("Deny", block),
                    1 => ("Pass", block),
                    2 => ("Allow", format!("{block}, {names}")),
                    _ => ("Allow", names),
                };
                let ports = rng
                    .choice(["", ", ports: [portNumber: {port: 80}]", ", ports: [portNumber: {port: 443}]"])
                    .unwrap();
                rules.push(format!("{{action: {action}, to: [{to}]{ports}}}"));
            }
            rules.extend(rng.bool().then(|| [DNS.into(), DENY_ALL.into()]).into_iter().flatten());
            let admin = admin_policy("client", &format!("egress: [{}]", rules.join(", ")));
            pod.rig.apply(&if rng.u8(..4) == 0 { audited(&admin) } else { admin }).unwrap();
            for (number, port) in (0..16).flat_map(|number| [(number, 80), (number, 443)]) {
                let names: Vec<DomainName> =
                    (0..4).filter(|&it| has(number, it)).map(|it| NAMES[it].parse().unwrap()).collect();
                let (interface, peer) = (pod.device.index(), pod.address(number));
                let question =
                    Question { interface, direction: Direction::Egress, peer, protocol: protocol::TCP, port };
                let [expected, without] =
                    [&names[..], &[]].map(|names| pod.rig.engine.tables().decide(&question, names));
                let found = pod.foretell(number, port).connection;
                assert_eq!((found.decision, found.audited), expected, "{peer}:{port} under {rules:?}");
                seen.insert((expected.0.allows(), expected == without));
            }
        }
        assert!([(true, false), (true, true), (false, true)].iter().all(|it| seen.contains(it)), "{seen:?}");
    });
}
