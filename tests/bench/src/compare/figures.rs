//! All that the comparison finds, as tables and charts.

use std::collections::BTreeMap;

use serde::Serialize;

use super::row::rounded;
use super::{Dataplane, Row};
use crate::chart::{self, Series};
use crate::report::{table, verdict};
use crate::spread::Spread;

const NODES: f64 = 5000.0;
/// How far a cost may pass that of the usual size, and still count as the same.
const NOISE: f64 = 1.15;

#[derive(Default, Serialize)]
pub struct Figures {
    pub rows: Vec<Row>,
    /// Microseconds, by side and number of Services.
    pub connect_us: BTreeMap<Dataplane, Vec<(u32, Spread)>>,
    /// Millions a second for each core.
    pub packet_rate: BTreeMap<Dataplane, Spread>,
    /// The usual size comes first.
    pub growth: Vec<Growth>,
    pub api_load: Vec<Load>,
}

/// Tidegate at one size.
#[derive(Serialize)]
pub struct Growth {
    pub services: u32,
    pub seconds_to_ready: Spread,
    pub change_ms: Spread,
    pub peak_mib: f64,
    pub kernel_maps_mib: f64,
}

/// What one agent asks of the API server.
#[derive(Serialize)]
pub struct Load {
    pub activity: &'static str,
    pub requests: f64,
    pub bytes: f64,
}

impl Figures {
    /// Also shows it, since the whole table is minutes away.
    pub fn add(&mut self, row: Row) {
        let sides = row.sides.iter().map(|(side, spread)| format!("{} {}", side.name(), rounded(spread)));
        eprintln!("    {}: {}", row.measure, Vec::from_iter(sides).join("; "));
        self.rows.push(row);
    }

    pub fn table(&self) -> String {
        table(Row::HEADINGS, self.rows.iter().map(Row::cells))
    }

    pub fn growth_table(&self) -> String {
        let row = |size: &Growth| {
            let usual = &self.growth[0];
            let judge = |ratio: f64| match size.services == usual.services {
                true => String::new(),
                false => verdict(format!("{ratio:.2}, at most {NOISE}"), ratio <= NOISE),
            };
            let pace = |size: &Growth| size.seconds_to_ready.median / f64::from(size.services);
            [
                size.services.to_string(),
                rounded(&size.seconds_to_ready),
                judge(pace(size) / pace(usual)),
                rounded(&size.change_ms),
                judge(size.change_ms.median / usual.change_ms.median),
                format!("{:.0}", size.peak_mib),
                format!("{:.0}", size.kernel_maps_mib),
            ]
        };
        let headings = [
            "Services",
            "First sync, s",
            "For each Service, to the first row",
            "Change, from the request, ms",
            "To the first row",
            "Peak memory, MiB",
            "Kernel maps, MiB",
        ];
        table(headings, self.growth.iter().map(row))
    }

    pub fn load_table(&self) -> String {
        let row = |&Load { activity, requests, bytes }: &Load| {
            let number = |value| rounded(&Spread::of([value]));
            let [requests, kilobytes, all_requests, megabytes] =
                [requests, bytes / 1e3, requests * NODES, bytes * NODES / 1e6].map(number);
            [activity.into(), requests, kilobytes, all_requests, megabytes]
        };
        let headings =
            ["For", "Requests, one node", "kB, one node", "Requests, 5,000 nodes", "MB, 5,000 nodes"];
        table(headings, self.api_load.iter().map(row))
    }

    /// By file name.
    pub fn charts(&self) -> Vec<(&'static str, String)> {
        let mut charts = Vec::new();
        if !self.connect_us.is_empty() {
            let title = "TCP connect from a pod to a ClusterIP, µs (lower is better)";
            charts.push(("latency.svg", chart::lines(title, "Services", &series(&self.connect_us))));
        }
        if !self.packet_rate.is_empty() {
            let title = "Million packets a second for each core, through a NodePort (higher is better)";
            charts.push(("packet-rate.svg", chart::bars(title, &series(&self.packet_rate))));
        }
        charts
    }
}

fn series<T: Clone>(sides: &BTreeMap<Dataplane, T>) -> Vec<Series<T>> {
    // They stay apart for readers who mix up red and green.
    const COLOURS: [&str; 4] = ["#888888", "#0072b2", "#d55e00", "#e69f00"];
    let series = |(&side, values): (&Dataplane, &T)| Series {
        name: side.name(),
        colour: COLOURS[side as usize],
        values: values.clone(),
    };
    sides.iter().map(series).collect()
}
