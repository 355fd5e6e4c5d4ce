//! Maglev tables: how even and how steady they are, and what they cost.

use std::collections::BTreeMap;

use tidegate_common::maglev::{CELLS, CELLS_IN_ROW, RowKey, cell, short};
use tidegate_common::{Frontend, SlotKey};
use tidegate_core::model::*;
use tidegate_core::{Fault, MapId, Quotas, Refused, Tables};

use crate::fixtures::*;

const WEB: &str = "10.96.0.1";
const ROWS: usize = CELLS.div_ceil(CELLS_IN_ROW) as usize;
const SHORT_ROWS: usize = 8;

fn hashed() -> Event {
    service("web", Service { maglev: Some(true), ..cluster_ip(WEB) })
}

fn backends(hosts: impl IntoIterator<Item = u8>) -> Event {
    slice("web-1", hosts.into_iter().map(endpoint))
}

/// For each cell, the last byte of its backend's address.
fn owners(tables: &Tables) -> Vec<u8> {
    let set = tables.frontend(ip(WEB), 80, Protocol::Tcp).unwrap().1.external_set;
    let slot = |cell: u32| {
        let folded = cell % short::CELLS;
        match tables.maglev_rows.get(&RowKey { set, row: short::FIRST_ROW + folded / short::CELLS_IN_ROW }) {
            Some(row) => short::slot(row, folded),
            None => tables.maglev_rows[&RowKey { set, row: cell / CELLS_IN_ROW }].slots
                [(cell % CELLS_IN_ROW) as usize]
                .into(),
        }
    };
    (0..CELLS)
        .map(|cell| tables.backend_slots[&SlotKey { set, slot: slot(cell) }].address.octets[15])
        .collect()
}

#[test]
fn load_is_even_within_two_percent() {
    let owners = owners(Rig::new([hashed(), backends(1..=100)]).engine.tables());
    // Neighbouring addresses and ports, as real clients have. Chance alone gives 0.35% at this number.
    let mut flows = BTreeMap::<u8, f64>::new();
    for client in 0..=255 {
        let client = std::net::IpAddr::from([198, 51, 100, client]).into();
        for port in 32_768..=65_535_u16 {
            *flows.entry(owners[cell(&client, port.into()) as usize]).or_default() += 1.0;
        }
    }
    let mean = flows.values().sum::<f64>() / 100.0;
    let worst = flows.values().map(|share| (share / mean - 1.0).abs()).fold(0.0, f64::max);
    println!("the most uneven backend is {:.2}% off", 100.0 * worst);
    assert!(flows.len() == 100 && worst < 0.02, "{worst}");
}

#[test]
fn any_one_of_a_hundred_leaves_with_few_other_flows_and_only_changed_rows_written() {
    let mut rig = Rig::new([hashed(), backends(1..=100)]);
    let before = owners(rig.engine.tables());
    let (mut worst, mut most_rows) = (0.0, 0);
    for gone in 1..=100 {
        let old = rig.engine.tables().maglev_rows.clone();
        let report = rig.sync([backends((1..=100).filter(|&host| host != gone))]);
        let changed = rig.engine.tables().maglev_rows.iter().filter(|&(key, row)| old[key] != *row).count();
        assert_eq!((report.puts[MapId::MaglevRows], report.deleted[MapId::MaglevRows]), (changed, 0));

        let after = owners(rig.engine.tables());
        let others = || before.iter().zip(&after).filter(|&(&old, _)| old != gone);
        let moved = others().filter(|(old, new)| old != new).count() as f64 / others().count() as f64;
        (worst, most_rows) = (moved.max(worst), changed.max(most_rows));
        assert!(!after.contains(&gone));
        rig.sync([backends(1..=100)]);
    }
    println!("at most {:.2}% moved, and {most_rows} rows were written", 100.0 * worst);
    assert!(worst < 0.02 && most_rows < ROWS / 2, "{worst}, {most_rows}");
}

#[test]
fn nodes_agree_whatever_their_history_and_a_restart_writes_nothing() {
    let (fresh, mut old) = (Rig::new([hashed(), backends(3..=9)]), Rig::new([hashed(), backends(7..=20)]));
    old.sync([backends(1..=9)]);
    old.sync([backends(3..=9)]);
    assert_ne!(old.engine.tables().backend_slots, fresh.engine.tables().backend_slots);
    assert_eq!(owners(old.engine.tables()), owners(fresh.engine.tables()));
    old.restart();
    assert_eq!(old.sync([]).operations(), 0);
}

#[test]
fn short_tables_are_even_and_steady() {
    let (mut worst_share, mut worst_moved) = (0.0_f64, 0.0_f64);
    for count in 3..=short::MOST_BACKENDS as u8 {
        let [before, after] =
            [count, count - 1].map(|last| owners(Rig::new([hashed(), backends(1..=last)]).engine.tables()));
        let share = |host| {
            before.iter().filter(|&&it| it == host).count() as f64 * f64::from(count) / f64::from(CELLS)
        };
        worst_share = (1..=count).map(|host| (share(host) - 1.0).abs()).fold(worst_share, f64::max);
        let others = || before.iter().zip(&after).filter(|&(&old, _)| old != count);
        worst_moved = worst_moved
            .max(others().filter(|(old, new)| old != new).count() as f64 / others().count() as f64);
    }
    println!("short tables: {:.1}% off, and {:.1}% moved", 100.0 * worst_share, 100.0 * worst_moved);
    assert!(worst_share < 0.04 && worst_moved < 0.06, "{worst_share}, {worst_moved}");
}

#[test]
fn a_table_changes_its_length_with_no_room_to_spare() {
    let mut rig = Rig::new([hashed(), backends(1..=16)]);
    rig.store.set_capacity(MapId::MaglevRows, Some(ROWS));
    for (last, rows) in [(17, ROWS), (16, SHORT_ROWS)] {
        assert_eq!(
            (rig.sync([backends(1..=last)]).failures, rig.store.len(MapId::MaglevRows)),
            (vec![], rows)
        );
    }
}

#[test]
fn five_thousand_services_of_ten_backends_fit_the_smallest_node() {
    let (mut rig, mut quotas) = (Rig::new([]), Quotas::default());
    quotas.set_capacity(MapId::MaglevRows, 65_536);
    rig.engine.set_quotas(quotas);
    let events = (0..5000).flat_map(|number| {
        let service = Service { maglev: Some(true), ..numbered_spec(number, 1) };
        [numbered_service("default", number, service), numbered_slice("default", number, 1, 10)]
    });
    assert_eq!(rig.sync(events).failures, []);
    assert_eq!(
        (rig.engine.refusals(Refused::MaglevTable).count(), rig.store.len(MapId::MaglevRows)),
        (0, 5000 * SHORT_ROWS)
    );
}

/// During a rollout, nodes of two releases must pick the same backend.
#[test]
fn the_hash_and_the_table_never_change() {
    let cells = ["198.51.100.7", "2001:db8::7"].map(|client| cell(&ip(client).into(), 40_000.into()));
    assert_eq!(cells, [13138, 15989]);
    assert_eq!(
        owners(Rig::new([hashed(), backends(1..=5)]).engine.tables())[..12],
        [4, 2, 3, 3, 3, 1, 3, 3, 3, 3, 3, 3]
    );
    assert_eq!(
        owners(Rig::new([hashed(), backends(1..=17)]).engine.tables())[..12],
        [10, 15, 5, 17, 6, 13, 5, 12, 8, 14, 15, 3]
    );
}

#[test]
fn a_cell_that_keeps_its_backend_has_it_after_every_write() {
    let mut rig = Rig::new([hashed(), backends(1..=6)]);
    let mut tables = rig.engine.tables().clone();
    let before = owners(&tables);
    // The last two move to other slots.
    rig.engine.observe(backends(3..=6));
    let plan = rig.engine.plan();
    rig.sync([]);
    let after = owners(rig.engine.tables());
    for op in plan.ops() {
        tables.apply(op);
        let mut cells = owners(&tables).into_iter().zip(before.iter().zip(&after));
        assert!(cells.all(|(now, (old, new))| old != new || now == *old), "after {op:?}");
    }
}

#[test]
fn the_flag_covers_external_frontends_and_the_annotation_decides_for_all() {
    for (flag, maglev, expected) in [
        (false, None, [false, false]),
        (true, None, [false, true]),
        (true, Some(false), [false, false]),
        (false, Some(true), [true, true]),
    ] {
        let web = Service { maglev, external_ips: vec![ip("192.0.2.1")], ..cluster_ip(WEB) };
        let mut rig = Rig::new([service("web", web), backends(1..=2)]);
        rig.config.maglev = flag;
        rig.restart();
        rig.sync([]);
        let found = [WEB, "192.0.2.1"].map(|address| rig.frontend(address, 80).flags & Frontend::MAGLEV != 0);
        assert_eq!(
            (found, rig.store.len(MapId::MaglevRows)),
            (expected, SHORT_ROWS * usize::from(expected[1]))
        );
    }
}

#[test]
fn a_table_goes_when_it_is_not_needed() {
    let gone = Event::Service(name("web"), None);
    for event in [service("web", cluster_ip(WEB)), backends([1]), backends([]), gone] {
        for after_restart in [false, true] {
            let mut rig = Rig::new([hashed(), backends(1..=2)]);
            if after_restart {
                rig.restart();
            }
            assert_eq!(rig.sync([event.clone()]).deleted[MapId::MaglevRows], SHORT_ROWS, "{event:?}");
        }
    }
}

#[test]
fn a_service_is_served_while_its_table_has_no_room() {
    let mut rig = Rig::new([]);
    rig.store.set_capacity(MapId::MaglevRows, Some(5));
    for hosts in [[1, 2, 3], [2, 3, 4]] {
        let failures = rig.sync([hashed(), backends(hosts)]).failures;
        assert_eq!(failures[0].to_string(), "Service default/web: cannot write maglev_rows: the map is full");
        assert_eq!(rig.backends(WEB), hosts);
    }
    rig.store.set_capacity(MapId::MaglevRows, None);
    assert_eq!(rig.sync([]).failures, []);
    assert_eq!(owners(rig.engine.tables()), owners(Rig::new([hashed(), backends(2..=4)]).engine.tables()));
}

#[test]
fn a_crash_anywhere_is_made_good() {
    let expected = owners(Rig::new([hashed(), backends(3..=7)]).engine.tables());
    for writes in [0, 1, 2, 3, 4, 7, 10] {
        let mut rig = Rig::new([hashed(), backends(1..=6)]);
        rig.store.set_fault(Some(Fault::AlwaysAfter(writes)));
        assert!(!rig.sync([backends(3..=7)]).failures.is_empty(), "{writes}");
        rig.store.set_fault(None);
        rig.restart();
        rig.sync([]);
        assert_eq!(owners(rig.engine.tables()), expected, "{writes}");
    }
}
