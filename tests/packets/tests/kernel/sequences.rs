//! Sequence numbers that are guessed, or that loss has set apart.

use tidegate_common::table::phase;
use tidegate_packets::Device::Server;
use tidegate_packets::craft::*;
use tidegate_packets::manifest::{TARGET_PORT, pods};
use tidegate_packets::{Hook, OUTSIDE, Rig, SERVER};

use crate::from_scratch;

/// `>` is from the client, and `<` from the server. They send 101 and 501 next.
fn expect_after_syns(segments: &[(char, u8, [u32; 2])], expected: u8) {
    from_scratch(&Default::default(), &[pods()], |rig: &mut Rig, family| {
        let (client, server) = (OUTSIDE.at(family, 40000), SERVER.at(family, TARGET_PORT));
        let syns = [('>', SYN, [100, 0]), ('<', SYN | ACK, [500, 101])];
        for &(way, flags, numbers) in syns.iter().chain(segments) {
            let (hook, from, to) = if way == '>' {
                (Hook::To(Server), client, server)
            } else {
                (Hook::From(Server), server, client)
            };
            rig.expect_untouched(hook, &segment(from, to, flags, numbers, 0).frame());
        }
        assert_eq!(Vec::from_iter(rig.flows().iter().map(|flow| flow.life.phase)), [expected]);
    });
}

#[test]
fn a_wrong_acknowledgement_gets_no_lasting_room_by_being_repeated() {
    let guess = ('>', ACK, [101, 1 << 29]);
    expect_after_syns(&[guess, guess], phase::OPENING);
}

/// The server keeps what comes after the gap, so the client never repeats its FIN.
#[test]
fn a_fin_counts_that_comes_a_large_window_after_a_lost_segment() {
    const END: u32 = 101 + 300_000;
    let segments = [
        ('>', ACK, [101, 501]),
        ('>', FIN | ACK, [END, 501]),
        ('<', ACK, [501, END + 1]),
        ('<', FIN | ACK, [501, END + 1]),
        ('>', ACK, [END + 1, 502]),
    ];
    expect_after_syns(&segments, phase::CLOSED);
}

/// The receiver ignores it, unless it has had a FIN.
#[test]
fn a_reset_that_is_one_behind_does_not_end_an_open_connection() {
    expect_after_syns(&[('>', ACK, [101, 501]), ('>', RST, [100, 0])], phase::OPEN | phase::KEPT);
}
