//! What repeated measurements come to.

use std::fmt;

use serde::Serialize;

/// The median, between the first and third quartiles.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread {
    pub lower_quartile: f64,
    pub median: f64,
    pub upper_quartile: f64,
}

impl Spread {
    /// There must be a sample.
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<_> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let quartile = |number: usize| {
            let place = ((sorted.len() - 1) * number) as f64 / 4.0;
            let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
            below + (above - below) * place.fract()
        };
        Self { lower_quartile: quartile(1), median: quartile(2), upper_quartile: quartile(3) }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let digits = out.precision().unwrap_or(0);
        let Self { lower_quartile, median, upper_quartile } = self;
        if lower_quartile == upper_quartile {
            return write!(out, "{median:.digits$}");
        }
        write!(out, "{median:.digits$} ({lower_quartile:.digits$}–{upper_quartile:.digits$})")
    }
}

#[test]
fn an_outlier_moves_nothing() {
    assert_eq!(format!("{:.1}", Spread::of([4.0, 900.0, 1.0, 3.0, 2.0])), "3.0 (2.0–4.0)");
}

#[test]
fn the_median_of_two_favours_neither() {
    assert_eq!(format!("{:.0}", Spread::of([60.0, 100.0])), "80 (70–90)");
}
