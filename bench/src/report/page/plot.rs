//! A chart's frame. Lines are drawn in a square that is stretched to fit, and text is placed over it by percentages,
//! so a chart fills any width and its labels keep their size, with no script.

use maud::{Markup, html};

use crate::report::figures;

/// The square's side.
const SIDE: f64 = 1000.0;

pub struct Axis {
    low: f64,
    high: f64,
    is_logarithmic: bool,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    pub fn with_ticks(low: f64, high: f64, ticks: Vec<(f64, String)>) -> Self {
        Self { low, high, is_logarithmic: false, ticks }
    }

    /// From zero. With `is_exact` it ends at `most`, and otherwise at the next tick.
    pub fn linear(most: f64, is_exact: bool, unit: &str) -> Self {
        let most = if most.is_finite() { most.max(1e-3) } else { 1.0 };
        let power = 10f64.powf((most / 6.0).log10().floor());
        let step = [1.0, 2.0, 5.0, 10.0]
            .map(|factor| factor * power)
            .into_iter()
            .find(|step| most / step <= 6.0)
            .unwrap_or(most);
        let high = if is_exact { most } else { (most / step).ceil() * step };
        let ticks = (0..=6).map(|count| f64::from(count) * step).filter(|tick| *tick <= high * 1.001);
        Self::with_ticks(0.0, high, ticks.map(|tick| (tick, format!("{}{unit}", figures::short(tick)))).collect())
    }

    /// Logarithmic, around these milliseconds.
    pub fn latency(values: impl Iterator<Item = f64>) -> Self {
        let (least, most) =
            values.fold((1e9, 1e-3), |(least, most), value| (value.max(1e-3).min(least), value.max(most)));
        let factors: &[f64] = if most / least > 300.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
        let steps: Vec<_> =
            (-3..11).flat_map(|power| factors.iter().map(move |factor| factor * 10f64.powi(power))).collect();
        let first = steps.partition_point(|step| *step <= least.min(most)).saturating_sub(1);
        let last = steps.partition_point(|step| *step < most).clamp(first + 1, steps.len() - 1);
        let label = |ms: f64| match ms {
            ..0.999 => format!("{} µs", figures::short(ms * 1e3)),
            ..999.0 => format!("{} ms", figures::short(ms)),
            _ => format!("{} s", figures::short(ms / 1e3)),
        };
        let (low, high) = (steps[first], steps[last].min(most * 2.5).max(steps[first + 1]));
        let ticks =
            steps[first..=last].iter().filter(|step| **step <= high).map(|step| (*step, label(*step))).collect();
        Self { low, high, is_logarithmic: true, ticks }
    }

    /// From 0 to 1.
    pub fn place(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.is_logarithmic { value.max(self.low).ln() } else { value };
        ((scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))).clamp(0.0, 1.0)
    }
}

pub struct Plot {
    pub x: Axis,
    pub y: Axis,
}

pub fn percent(place: f64) -> String {
    format!("{:.2}%", place * 100.0)
}

impl Plot {
    /// For a polyline or a polygon.
    pub fn points(&self, points: impl IntoIterator<Item = (f64, f64)>) -> String {
        points
            .into_iter()
            .map(|(x, y)| format!("{:.1},{:.1} ", self.x.place(x) * SIDE, (1.0 - self.y.place(y)) * SIDE))
            .collect()
    }

    /// A part of a path: a box between two x values and two places on the y axis.
    pub fn cell(&self, (left, right): (f64, f64), (bottom, top): (f64, f64)) -> String {
        let [left, right, bottom, top] =
            [self.x.place(left), self.x.place(right), 1.0 - bottom, 1.0 - top].map(|place| place * SIDE);
        format!("M{left:.1} {top:.1}H{right:.1}V{bottom:.1}H{left:.1}z")
    }

    /// `drawing` is SVG in the square, and `overlay` is HTML over it.
    pub fn render(&self, description: &str, x_title: &str, drawing: Markup, overlay: Markup) -> Markup {
        html! {
            div.plot {
                @for (tick, label) in &self.y.ticks {
                    div.y style={ "bottom:" (percent(self.y.place(*tick))) } { span { (label) } }
                }
                @for (tick, label) in &self.x.ticks {
                    div.x style={ "left:" (percent(self.x.place(*tick))) } { span { (label) } }
                }
                svg viewBox={ "0 0 " (SIDE) " " (SIDE) } preserveAspectRatio="none" role="img" aria-label=(description) { (drawing) }
                (overlay)
            }
            p.axis { (x_title) }
        }
    }
}
