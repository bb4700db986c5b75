//! Charts, as SVG that is stretched to any width.

use std::fmt::Write;

use askama::Template;

use super::sampler::{HISTORY, Point, Series};
use super::show;

/// The shortest time span of a chart. Without it, a dashboard that has just started would stretch a few seconds across
/// the chart.
const SHORTEST_SPAN_S: f64 = 30.0;

type Measure = fn(&Point) -> f64;

#[derive(Template)]
#[template(path = "chart.html")]
pub struct Chart {
    title: &'static str,
    top: String,
    span: String,
    curves: Vec<Curve>,
}

pub struct Curve {
    name: &'static str,
    latest: String,
    /// SVG path data, in a box of 100 by 100.
    pub line: String,
    pub area: String,
}

impl Chart {
    pub fn both(series: &Series) -> [Self; 2] {
        let rates: [(_, Measure); 2] = [("published", |point| point.published), ("completed", |point| point.completed)];
        [
            Self::new("Messages a second", series, &rates),
            Self::new("Backlog", series, &[("backlog", |point| point.backlog)]),
        ]
    }

    /// A small curve of the recent backlog, for a row of a table.
    pub fn of_backlog(series: &Series) -> Curve {
        let recent = Vec::from_iter(series.points.iter().rev().take(30).rev());
        Curve::new("backlog", &recent, |point| point.backlog, top(&recent, &[("", |point| point.backlog)]))
    }

    fn new(title: &'static str, series: &Series, measures: &[(&'static str, Measure)]) -> Self {
        let points = Vec::from_iter(&series.points);
        let (top, span) = (top(&points, measures), std::time::Duration::from_secs_f64(span_s(&points)));
        let curves = measures.iter().map(|&(name, measure)| Curve::new(name, &points, measure, top)).collect();
        Self { title, top: show::count(top as u64), span: crate::output::text::age(span.min(HISTORY)), curves }
    }
}

fn span_s(points: &[&Point]) -> f64 {
    points
        .first()
        .zip(points.last())
        .map_or(0.0, |(first, last)| (last.at - first.at).as_secs_f64())
        .max(SHORTEST_SPAN_S)
}

/// The top of the vertical axis: the first of 1, 2, 5, 10, 20 and so on that is above all values.
fn top(points: &[&Point], measures: &[(&str, Measure)]) -> f64 {
    let most = points.iter().flat_map(|point| measures.iter().map(|(_, measure)| measure(point))).fold(0.0, f64::max);
    (0..20)
        .flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)))
        .find(|&top| top > most)
        .unwrap_or(most)
}

impl Curve {
    /// Leaves a gap where the store was out of reach.
    fn new(name: &'static str, points: &[&Point], measure: Measure, top: f64) -> Self {
        let (mut line, mut area, span) = (String::new(), String::new(), span_s(points));
        let x =
            |point: &Point| points.last().map_or(0.0, |last| 100.0 - 100.0 * (last.at - point.at).as_secs_f64() / span);
        for run in points.split(|point| point.follows_gap).filter(|run| !run.is_empty()) {
            let corners: String = run
                .iter()
                .map(|point| format!(" {:.1},{:.1}", x(point), 100.0 - 100.0 * measure(point) / top))
                .collect();
            let _ = (write!(line, "M{corners}"), write!(area, "M{:.1},100{corners}V100Z", x(run[0])));
        }
        let latest = points.last().filter(|point| !point.follows_gap || name == "backlog").map(|point| measure(point));
        let show = |value: f64| if name == "backlog" { show::count(value as u64) } else { show::rate(value) };
        Self { name, latest: latest.map_or("–".into(), show), line, area }
    }
}
