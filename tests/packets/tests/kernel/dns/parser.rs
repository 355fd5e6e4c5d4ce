//! On random answers, whole and damaged, the reader agrees with an independent library.

use std::collections::BTreeMap;

use fastrand::Rng;
use tidegate_lab::dns::{Data, Message, Record};
use tidegate_packets::{Family, Host};

use super::oracle::{Reading, by_library, by_reader};
use super::{TTL, with_names};

const NAMES: [&str; 7] = [
    "www.example.com",
    "WWW.Example.COM",
    "example.com",
    "a.cdn.test",
    "b.a.cdn.test",
    "_x.test",
    "odd\\.one.test",
];

/// Its addresses have the numbers from `first` to `first + 7`.
fn random_answer(rng: &mut Rng, question: &Message, first: u32) -> Vec<u8> {
    let name = |rng: &mut Rng| NAMES[rng.usize(..NAMES.len())];
    let address = |rng: &mut Rng, owner: &str| {
        let family = if rng.u8(..8) == 0 { Family::ALL[rng.usize(..2)] } else { question.family };
        let host = Host((u32::from_be_bytes([198, 18, 0, 0]) + first + rng.u32(..8)).into());
        Record::address(owner, rng.choice([TTL, 2 * TTL]).unwrap(), host.ip(family))
    };
    let (mut answer, mut owner) = (question.answer([]), question.name.as_str());
    for _ in 0..rng.u8(..3) {
        let target = NAMES[rng.usize(2..NAMES.len())];
        answer.answers.push(Record::alias(
            std::mem::replace(&mut owner, target),
            rng.u32(TTL..3 * TTL),
            target,
        ));
    }
    for _ in 0..rng.u8(..6) {
        let (other, is_extra) = (name(rng), rng.u8(..5) == 0);
        let record = match rng.u8(..6) {
            0 => Record { owner: other.into(), ttl: TTL, data: Data::Text(vec![0xc0; rng.usize(1..20)]) },
            1 => address(rng, other),
            _ => address(rng, owner),
        };
        if is_extra { &mut answer.additions } else { &mut answer.answers }.push(record);
    }
    if rng.u8(..3) == 0 {
        rng.shuffle(&mut answer.answers);
    }
    let mut bytes = Message { is_compressed: rng.u8(..4) != 0, ..answer }.bytes();
    for _ in 0..rng.choice([0, 0, 1, 1, 2]).unwrap() {
        let place = rng.usize(2..bytes.len());
        match rng.u8(..6) {
            0 => bytes.truncate(place + 1),
            1 => bytes.insert(place, rng.u8(..)),
            2 => bytes[place] = rng.choice([0, 1, 12, 63, 64, 0xc0, 0xff]).unwrap(),
            3 => bytes[place] = bytes[place].wrapping_add(rng.choice([1, 255]).unwrap()),
            _ => bytes[place] ^= 1 << rng.u8(..8),
        }
    }
    bytes
}

#[test]
fn the_reader_agrees_with_a_library_on_the_host() {
    let (mut rng, mut seen) = (Rng::with_seed(3), BTreeMap::<_, usize>::new());
    for _ in 0..10_000 {
        let question = Message::question(1, NAMES[0], Family::ALL[rng.usize(..2)]);
        let bytes = random_answer(&mut rng, &question, 0);
        let (expected, found) = (by_library(&bytes), by_reader(&bytes));
        assert!(
            expected == Reading::Unclear || expected == found,
            "{expected:?}, not {found:?}, in {bytes:?}"
        );
        *seen.entry(format!("{expected:.1?}").chars().next()).or_default() += 1;
    }
    assert!(seen[&Some('T')] > 2000 && seen[&Some('N')] > 2000 && seen[&Some('U')] < 2000, "{seen:?}");
}

#[test]
fn the_programs_learn_what_the_reader_reads_and_deliver_everything() {
    with_names("www.example.com", |pod| {
        let mut rng = Rng::with_seed(4);
        for first in (0..300).map(|round| 8 * round) {
            let question = pod.question(NAMES[0]);
            let (ends, bytes) = (pod.ask(&question), random_answer(&mut rng, &question, first));
            pod.receive(ends, &bytes);
            let is_asked = Message::read_question(&bytes).is_some_and(|it| it.family == pod.family);
            let taught = match by_reader(&bytes) {
                Reading::Teaches((name, addresses)) if is_asked && name == NAMES[0] => addresses,
                _ => BTreeMap::new(),
            };
            for number in first..first + 8 {
                assert_eq!(pod.reaches(number), taught.contains_key(&pod.address(number)), "{bytes:?}");
            }
            pod.age(u32::MAX);
        }
    });
}

#[test]
fn a_truncated_answer_counts_up_to_its_last_whole_record() {
    let question = Message::question(1, NAMES[0], Family::V4);
    let answer = question.resolved(TTL, [[192, 0, 2, 1].into(), [192, 0, 2, 2].into()]);
    let cut = |is_truncated| {
        let bytes = Message { is_truncated, ..answer.clone() }.bytes();
        by_reader(&bytes[..bytes.len() - 1])
    };
    assert_eq!(cut(true), Reading::Teaches((NAMES[0].into(), [([192, 0, 2, 1].into(), TTL)].into())));
    assert_eq!(cut(false), Reading::Nothing);
}
