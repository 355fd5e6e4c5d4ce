//! Answers in fragments and in TCP segments. Each is learnt by the time that the pod can read it, and no sooner.

use std::ops::Range;

use fastrand::Rng;
use tidegate_common::dns::{Answer, Buffer};
use tidegate_lab::dns::{Data, Message, Record};
use tidegate_packets::Action::Pass;
use tidegate_packets::Hook;
use tidegate_packets::craft::{ACK, FIN, SYN, segment, udp_with};
use tidegate_packets::inspect::ends;

use super::{CACHE, Ends, Pod, TTL, with_names};

struct Stream {
    ends: Ends,
    /// The sequence numbers of the pod's SYN and of the server's.
    first: [u32; 2],
}

impl Pod<'_, '_> {
    /// `data` comes with the SYN.
    fn open(&mut self, first: [u32; 2], data: &[u8]) -> Stream {
        let syn = segment(self.new_socket(), self.server.at(self.family, 53), SYN, [first[0], 0], 0)
            .with_data(data);
        let (own, backend) = ends(&self.rig.expect(Pass, Hook::From(self.device), &syn.frame()));
        let answer = segment(backend, own, SYN | ACK, [first[1], first[0].wrapping_add(1)], 0);
        self.rig.expect(Pass, Hook::To(self.device), &answer.frame());
        Stream { ends: (own, backend), first }
    }

    fn send(&mut self, stream: &Stream, bytes: &[u8], part: Range<usize>) {
        let numbers = [stream.first[0].wrapping_add(1 + part.start as u32), stream.first[1].wrapping_add(1)];
        let data =
            segment(stream.ends.0, self.server.at(self.family, 53), ACK, numbers, 7).with_data(&bytes[part]);
        self.rig.expect(Pass, Hook::From(self.device), &data.frame());
    }

    fn get(&mut self, stream: &Stream, bytes: &[u8], part: Range<usize>) {
        let flags = if part.end == bytes.len() { ACK | FIN } else { ACK };
        let numbers = [stream.first[1].wrapping_add(1 + part.start as u32), stream.first[0].wrapping_add(1)];
        let data = segment(stream.ends.1, stream.ends.0, flags, numbers, 7).with_data(&bytes[part.clone()]);
        assert!(self.rig.expect(Pass, Hook::To(self.device), &data.frame()).ends_with(&bytes[part]));
    }

    fn get_all(&mut self, stream: &Stream, bytes: &[u8]) {
        (0..bytes.len()).step_by(1400).for_each(|at| self.get(stream, bytes, at..bytes.len().min(at + 1400)));
    }

    fn answer_of(&self, question: &Message, numbers: Range<u32>) -> Message {
        question.resolved(TTL, numbers.map(|number| self.address(number)))
    }
}

#[test]
fn fragments_count_in_order_through_a_service_and_in_any_order_from_a_cache() {
    with_names("example.com", |pod| {
        let mut rng = Rng::with_seed(1);
        for round in 0..20 {
            let (question, first) = (pod.question("example.com"), 150 * round);
            pod.server = if round < 2 { pod.server } else { CACHE };
            let (own, backend) = pod.ask(&question);
            let answer = pod.answer_of(&question, first..first + 150);
            let mut fragments =
                udp_with(backend, own, &answer.bytes()).fragments(round as u16, 8 * rng.usize(40..180));
            if round >= 2 {
                rng.shuffle(&mut fragments);
            }
            for fragment in fragments {
                assert!(!pod.reaches(first));
                pod.rig.expect(Pass, Hook::To(pod.device), &fragment);
            }
            assert!(
                (first..first + 150).all(|number| pod.foretell(number, 443).dropped.is_none()),
                "round {round}"
            );
            pod.age(2 * TTL);
        }
    });
}

#[test]
fn segments_may_be_cut_anywhere_and_come_late_or_twice() {
    with_names("'*.example.com'", |pod| {
        let (mut rng, mut next) = (Rng::with_seed(2), 0);
        for round in 0..60 {
            let (mut asked, mut answered, mut ends) = (Vec::new(), Vec::new(), Vec::new());
            for place in 0..rng.u16(1..4) {
                let question = Message {
                    id: place,
                    is_compressed: rng.bool(),
                    ..pod.question(&format!("n{round}.example.com"))
                };
                let numbers = next..next + rng.choice([1, 3, 100]).unwrap();
                asked.extend(question.for_tcp());
                answered.extend(pod.answer_of(&question, numbers.clone()).for_tcp());
                next = numbers.end;
                ends.push((answered.len(), numbers));
            }
            let stream =
                pod.open([rng.u32(..), if round % 4 == 0 { u32::MAX - 20 } else { rng.u32(..) }], &[]);
            parts(asked.len(), &mut rng).into_iter().for_each(|part| pod.send(&stream, &asked, part));
            let mut arrived = vec![false; answered.len()];
            for part in parts(answered.len(), &mut rng) {
                arrived[part.clone()].fill(true);
                pod.get(&stream, &answered, part);
                for (end, numbers) in &ends {
                    let is_readable = arrived[..*end].iter().all(|&it| it);
                    assert_eq!(
                        [numbers.start, numbers.end - 1].map(|it| pod.reaches(it)),
                        [is_readable; 2],
                        "round {round}"
                    );
                }
            }
            pod.age(2 * TTL);
        }
        assert_eq!([Answer::Malformed, Answer::Unasked, Answer::Lost].map(|it| pod.counted(it)), [0; 3]);
    });
}

/// Segments that cover the bytes, of which some overlap, and a few come late.
fn parts(length: usize, rng: &mut Rng) -> Vec<Range<usize>> {
    let (mut parts, mut at) = (Vec::new(), 0);
    while at < length {
        let end = length.min(at + rng.choice([1, 2, 13, 536, 1400, 1400]).unwrap());
        parts.push(at.saturating_sub(rng.choice([0, 0, 5]).unwrap())..end);
        at = end;
    }
    for _ in 0..rng.usize(..4) {
        let late = parts.remove(rng.usize(..parts.len()));
        (0..rng.u8(1..3)).for_each(|_| parts.insert(rng.usize(..=parts.len()), late.clone()));
    }
    parts
}

#[test]
fn many_connections_take_turns_and_a_question_may_come_with_the_syn() {
    with_names("'*.example.com'", |pod| {
        let mut waiting = Vec::new();
        for number in 0..31 {
            let question = pod.question(&format!("n{number}.example.com"));
            let stream = pod.open([number, number], &question.for_tcp());
            let answer = pod.answer_of(&question, number..number + 1).for_tcp();
            pod.get(&stream, &answer, 0..2);
            waiting.push((number, stream, answer));
        }
        for (number, stream, answer) in waiting {
            pod.get(&stream, &answer, 2..answer.len());
            assert!(pod.reaches(number));
        }
    });
}

#[test]
fn a_long_answer_counts_as_far_as_it_fits_and_the_next_is_read() {
    with_names("example.com", |pod| {
        let questions = [1, 2].map(|id| Message { id, ..pod.question("example.com") });
        let stream = pod.open([1, 1], &questions.each_ref().map(Message::for_tcp).concat());
        let answers = [pod.answer_of(&questions[0], 0..1500), pod.answer_of(&questions[1], 2000..2001)];
        assert!(answers[0].bytes().len() > Buffer::CAPACITY as usize);
        pod.get_all(&stream, &answers.each_ref().map(Message::for_tcp).concat());
        assert_eq!([0, 560, 1499, 2000].map(|number| pod.reaches(number)), [true, true, false, true]);
    });
}

#[test]
fn text_in_a_record_never_passes_for_an_answer() {
    with_names("example.com", |pod| {
        let (wanted, own) = (pod.question("example.com"), pod.question("evil.test"));
        let forged = pod.answer_of(&wanted, 1..2).for_tcp();
        let answer = own
            .answer([Record { owner: own.name.clone(), ttl: TTL, data: Data::Text(forged.clone()) }])
            .for_tcp();
        let (asked, start) = ([own.for_tcp(), wanted.for_tcp()].concat(), answer.len() - forged.len());
        let stream = pod.open([1, 1], &asked);
        pod.get(&stream, &answer, start..answer.len());
        pod.get(&stream, &answer, 0..start);

        // Nor in a connection whose beginning the programs have forgotten.
        let stream = pod.open([1, 1], &[]);
        (0..256).for_each(|_| _ = pod.open([1, 1], &[]));
        pod.send(&stream, &asked, 0..asked.len());
        pod.get(&stream, &answer, start..answer.len());
        assert!(!pod.reaches(1));
    });
}
