//! Charts, as SVG.

use crate::spread::Spread;

const WIDTH: f64 = 720.0;
const TOP: f64 = 56.0;
const GRID: &str = "#dddddd";

/// A line or a bar.
pub struct Series<T> {
    pub name: &'static str,
    pub colour: &'static str,
    pub values: T,
}

/// Each line has points in order of x, which gets a logarithmic axis. A whisker is the middle half of the samples.
pub fn lines(title: &str, x_title: &str, lines: &[Series<Vec<(u32, Spread)>>]) -> String {
    let (left, right, bottom) = (56.0, WIDTH - 190.0, 330.0);
    let points = || lines.iter().flat_map(|line| &line.values);
    let sizes = std::collections::BTreeSet::from_iter(points().map(|point| point.0));
    let [first, last] = [sizes.first(), sizes.last()].map(|size| f64::from(*size.unwrap_or(&1)).ln());
    let x = |size: u32| {
        left + 20.0 + (f64::from(size).ln() - first) / (last - first).max(1.0) * (right - left - 40.0)
    };
    let (ticks, top) = ticks(points().map(|point| point.1.upper_quartile));
    let y = |value: f64| bottom - value / top * (bottom - TOP);

    let mut parts = vec![label([left.midpoint(right), bottom + 42.0], "middle", x_title)];
    for tick in ticks {
        parts.push(stroke(&[[left, y(tick)], [right, y(tick)]], GRID, 1));
        parts.push(label([left - 8.0, y(tick)], "end", &tick.to_string()));
    }
    parts.extend(sizes.iter().map(|&size| label([x(size), bottom + 18.0], "middle", &size.to_string())));
    for (place, Series { name, colour, values }) in (0..).zip(lines) {
        parts.push(stroke(&Vec::from_iter(values.iter().map(|it| [x(it.0), y(it.1.median)])), colour, 2));
        for &(size, Spread { lower_quartile, median, upper_quartile }) in values {
            parts.push(stroke(&[[x(size), y(lower_quartile)], [x(size), y(upper_quartile)]], colour, 1));
            parts.push(format!(
                r#"<circle cx="{:.1}" cy="{:.1}" r="3" fill="{colour}"/>"#,
                x(size),
                y(median)
            ));
        }
        let row = TOP + 24.0 * f64::from(place);
        parts.push(stroke(&[[right + 16.0, row], [right + 36.0, row]], colour, 3));
        parts.push(label([right + 42.0, row], "start", name));
    }
    picture(title, bottom + 60.0, &parts)
}

pub fn bars(title: &str, bars: &[Series<Spread>]) -> String {
    let (left, right, bottom) = (170.0, WIDTH - 60.0, TOP + 40.0 * bars.len() as f64);
    let (ticks, top) = ticks(bars.iter().map(|bar| bar.values.upper_quartile));
    let x = |value: f64| left + value / top * (right - left);
    let mut parts = Vec::new();
    for tick in ticks {
        parts.push(stroke(&[[x(tick), TOP], [x(tick), bottom]], GRID, 1));
        parts.push(label([x(tick), bottom + 14.0], "middle", &tick.to_string()));
    }
    for (place, Series { name, colour, values }) in (0..).zip(bars) {
        let row = TOP + 20.0 + 40.0 * f64::from(place);
        parts.push(label([left - 10.0, row], "end", name));
        parts.push(stroke(&[[left, row], [x(values.median), row]], colour, 24));
        parts.push(stroke(&[[x(values.lower_quartile), row], [x(values.upper_quartile), row]], "black", 1));
        parts.push(label([x(values.upper_quartile) + 8.0, row], "start", &format!("{:.2}", values.median)));
    }
    picture(title, bottom + 36.0, &parts)
}

/// Round numbers from zero to past the highest value, and the last of them.
fn ticks(values: impl Iterator<Item = f64>) -> (Vec<f64>, f64) {
    let highest = values.fold(0.001, f64::max);
    // In thousandths, so that a tick prints as it should.
    let mut steps = (0..18).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)));
    let step = steps.find(|step| step * 6.0 >= highest * 1000.0).unwrap_or(1.0);
    let (count, tick) = ((highest * 1000.0 / step).ceil() as u32, |number| f64::from(number) * step / 1000.0);
    ((0..=count).map(tick).collect(), tick(count))
}

fn stroke(points: &[[f64; 2]], colour: &str, width: u32) -> String {
    let points = Vec::from_iter(points.iter().map(|[x, y]| format!("{x:.1},{y:.1}"))).join(" ");
    format!(r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{width}"/>"#)
}

fn label([x, y]: [f64; 2], anchor: &str, text: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{:.1}" text-anchor="{anchor}">{text}</text>"#, y + 4.0)
}

/// On white, which a dark page would not give it.
fn picture(title: &str, height: f64, parts: &[String]) -> String {
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="16" y="28" font-size="15" font-weight="bold">{title}</text>
{}
</svg>
"#,
        parts.join("\n")
    )
}

#[test]
fn an_axis_ends_at_a_round_number_past_the_highest_value() {
    assert_eq!(ticks([12.0, 87.0].into_iter()), (vec![0.0, 20.0, 40.0, 60.0, 80.0, 100.0], 100.0));
    assert_eq!(ticks([0.31].into_iter()).0, [0.0, 0.1, 0.2, 0.3, 0.4]);
}
