//! Enters an answer's name and addresses in the pod's places, and chooses what gives way when those are full.

use core::ops::ControlFlow;

use bytemuck::Zeroable;
use tidegate_common::dns::{Answer, Bucket, Buffer, Client, EVICTED, InUse, LearntName, Place, Term, index};
use tidegate_common::{Address, ClassId};

use crate::kernel::dns::{DNS_IN_USE, InKernel, Reading, bucket, name_at, put_name};
use crate::kernel::maps::{count_slot, longest_match, policy_epoch};
use crate::kernel::{repeat, write_link};
use crate::names;

/// The places that a name may have. With half of a pod's names needed, all are once in 65,000 times.
const PROBES: u32 = 16;

/// What a place is worth: the start of its class, and then how recent it is.
const EMPTY: u64 = 0;
/// It has this very name, or this address of it.
const FOUND: u64 = 1;
const SPARE: u64 = 1 << 32;
/// These two have expired, and may have an open connection or do have one.
const JUST_USED: u64 = 2 << 32;
const IN_USE: u64 = 3 << 32;
const NEEDED: u64 = 4 << 32;

#[inline(always)]
pub fn learn(client: &mut Client, buffer: &Buffer, reading: &mut Reading) -> Answer {
    if reading.reader.addresses == 0 {
        return Answer::Empty;
    }
    client.answers += 1;
    (reading.name.answer, reading.is_lost) = (client.answers, 0);
    find_place_for_name(reading);
    if reading.worth == FOUND || add_name(reading) {
        learn_addresses(buffer, reading);
    }
    if reading.is_lost == 0 { Answer::Learnt } else { Answer::Lost }
}

/// `age` counts later answers. Of those that are needed the newest goes last, since its connection is still to come.
#[inline(always)]
fn consider(reading: &mut Reading, place: u32, (term, age): (&Term, u32), held: InUse) {
    let worth = match term.needed_until {
        0 => SPARE | u64::from(term.deadline),
        _ if term.deadline >= reading.now => NEEDED | u64::from(!age),
        until if longest_match(&DNS_IN_USE, held).is_some() => IN_USE | u64::from(until),
        until => u64::from(until) | if until >= reading.now { JUST_USED } else { SPARE },
    };
    if worth < reading.worth {
        (reading.worth, reading.place) = (worth, place);
    }
}

/// A rule may have come to list the name of the cheapest place since its answer.
#[inline(never)]
fn reconsider(reading: &mut Reading, term: &mut Term, link: u64) {
    if term.needed_until == 0
        && term.deadline >= reading.now
        && name_at(Place::of_name(reading.pod, link)).is_some_and(|it| it.link == link && is_listed(it))
    {
        term.extend(term.deadline, true);
        reading.worth = NEEDED;
    }
}

#[inline(always)]
fn is_listed(name: &LearntName) -> bool {
    names::class_of(&name.patterns, policy_epoch()) != ClassId::NONE
}

/// Whether the cheapest place may be taken. A name that no rule lists is kept only to be shown.
#[inline(always)]
fn may_evict(reading: &Reading) -> bool {
    if reading.worth >= IN_USE && reading.is_listed != 0 {
        count_slot(EVICTED);
    }
    reading.worth < JUST_USED || reading.is_listed != 0
}

#[inline(never)]
fn find_place_for_name(reading: &mut Reading) {
    (reading.name.link, reading.worth) = (reading.reader.question.digest(), u64::MAX);
    repeat(PROBES, |probe| {
        let (first, stride) = ((reading.name.link >> 32) as u32, reading.name.link as u32 >> 16 | 1);
        let place = Place::of_name(reading.pod, first.wrapping_add(probe.wrapping_mul(stride)).into());
        // No place is ever emptied, so the name cannot come after an empty one.
        let worth = match name_at(place) {
            None => EMPTY,
            Some(known) if known.name.is(&reading.reader.question) => FOUND,
            Some(other) => {
                consider(
                    reading,
                    place.number,
                    (&other.term, reading.name.answer.wrapping_sub(other.answer) as u32),
                    InUse::new(reading.pod, other.link, &Address::NONE),
                );
                return ControlFlow::Continue(());
            }
        };
        (reading.worth, reading.place) = (worth, place.number);
        ControlFlow::Break(())
    });
}

#[inline(never)]
fn add_name(reading: &mut Reading) -> bool {
    let name = &mut reading.name;
    name.link = name.answer * u64::from(LearntName::OF_A_POD) + u64::from(reading.place);
    name.name.copy_from(&reading.reader.question);
    name.term = Term::zeroed();
    name.patterns.fill::<InKernel>(&name.name);
    reading.is_listed = is_listed(name).into();
    if let Some(other) = name_at(Place::new(reading.pod, reading.place)) {
        reconsider(reading, &mut other.term, other.link);
    }
    if !may_evict(reading) {
        return false;
    }
    reading.is_lost = (!put_name(Place::new(reading.pod, reading.place), &reading.name)).into();
    reading.is_lost == 0
}

#[inline(never)]
fn learn_addresses(buffer: &Buffer, reading: &mut Reading) {
    let Some(name) = name_at(Place::new(reading.pod, reading.place)) else { return };
    (reading.name.link, name.answer) = (name.link, reading.name.answer);
    reading.is_listed = is_listed(name).into();
    repeat(reading.reader.addresses, |place| {
        let ttl;
        (reading.address, ttl) = reading.reader.address(buffer, place);
        reading.deadline = (reading.now + ttl).saturating_add(reading.grace).max(1);
        name.term.extend(reading.deadline, reading.is_listed != 0);
        match bucket(Place::of_address(reading.pod, &reading.address), true) {
            Some(bucket) => learn_address(bucket, reading),
            None => reading.is_lost = 1,
        }
        ControlFlow::Continue(())
    });
}

#[inline(always)]
fn learn_address(bucket: &mut Bucket, reading: &mut Reading) {
    (reading.worth, reading.namesakes) = (u64::MAX, 0);
    repeat(Bucket::SLOTS as u32, |place| {
        let Some(slot) = bucket.slots.get(index(place)) else { return ControlFlow::Break(()) };
        let is_namesake = slot.address.is(&reading.address);
        if slot.link != 0 && !(is_namesake && slot.link == reading.name.link) {
            reading.namesakes += u32::from(is_namesake);
            return ControlFlow::Continue(());
        }
        (reading.worth, reading.place) = (if slot.link == 0 { EMPTY } else { FOUND }, place);
        ControlFlow::Break(())
    });
    if reading.worth != FOUND && (reading.worth != EMPTY || reading.namesakes >= Bucket::SLOTS_OF_AN_ADDRESS)
    {
        reading.worth = u64::MAX;
        repeat(Bucket::SLOTS as u32, |place| {
            let Some(slot) = bucket.slots.get(index(place)) else { return ControlFlow::Break(()) };
            if reading.namesakes < Bucket::SLOTS_OF_AN_ADDRESS
                || slot.link != 0 && slot.address.is(&reading.address)
            {
                let age =
                    (bucket.turn as u16).wrapping_sub(bucket.turns.get(index(place)).copied().unwrap_or(0));
                consider(
                    reading,
                    place,
                    (&slot.term, age.into()),
                    InUse::new(reading.pod, slot.link, &slot.address),
                );
            }
            ControlFlow::Continue(())
        });
    }
    let place = index(reading.place);
    let (Some(slot), Some(turn)) = (bucket.slots.get_mut(place), bucket.turns.get_mut(place)) else { return };
    if reading.worth != FOUND {
        reconsider(reading, &mut slot.term, slot.link);
        if !may_evict(reading) {
            return;
        }
        write_link(&mut slot.link, 0);
        (slot.address, slot.term.deadline, slot.term.needed_until) = (reading.address, reading.deadline, 0);
        write_link(&mut slot.link, reading.name.link);
    }
    slot.term.extend(reading.deadline, reading.is_listed != 0);
    bucket.turn += 1;
    *turn = bucket.turn as u16;
}
