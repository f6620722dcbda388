// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A log-log chart against message size, as SVG.

use crate::size_name;
use std::ops::Range;

/// The pixels that the axes enclose. Larger values lie higher, at a smaller y.
const X: Range<f64> = 64.0..612.0;
const Y: Range<f64> = 316.0..44.0;

/// The background is the page's, so the colours are mid-tones that show on white and on black.
const TEXT_COLOUR: &str = "#7d8590";
/// Each curve's colour, and dashes for those who cannot tell the colours apart.
const STROKES: [(&str, &str); 3] = [("#d9620f", "none"), ("#2f81f7", "8 4"), ("#1f9d6b", "2 4")];

pub struct Chart {
    pub title: &'static str,
    /// At least two, rising.
    pub sizes: &'static [u64],
    /// Names, each with a positive value for every size.
    pub curves: Vec<(&'static str, Vec<f64>)>,
}

/// Where `value` lies among `pixels`, on a logarithmic axis that spans `values`.
fn place(value: f64, values: &Range<f64>, pixels: Range<f64>) -> f64 {
    let share = (value / values.start).ln() / (values.end / values.start).ln();
    (pixels.start + share * (pixels.end - pixels.start)).round()
}

/// The powers of ten that enclose all values.
fn decades(chart: &Chart) -> Vec<f64> {
    let values = || chart.curves.iter().flat_map(|(_, values)| values);
    let exponents = || values().map(|value| value.log10().floor() as i32);
    let range = exponents().min().unwrap_or(0)..=exponents().max().unwrap_or(0) + 1;
    range.map(|exponent| 10f64.powi(exponent)).collect()
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>"#)
}

pub fn svg(chart: &Chart) -> String {
    let (title, sizes, curves) = (chart.title, chart.sizes, &chart.curves);
    let decades = decades(chart);
    let size_range = sizes[0] as f64..sizes[sizes.len() - 1] as f64;
    let x = |size: u64| place(size as f64, &size_range, X);
    let y = |value: f64| place(value, &(decades[0]..decades[decades.len() - 1]), Y);

    let centre = X.start.midpoint(X.end);
    let mut lines = vec![
        "<!-- SPDX-License-Identifier: GPL-2.0 -->".into(),
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="640" height="364" viewBox="0 0 640 364" font-family="sans-serif" font-size="13" fill="{TEXT_COLOUR}">"#
        ),
        format!("<title>{title}</title>"),
        label(X.start, 24.0, "start", title),
        label(centre, Y.start + 40.0, "middle", "message size"),
    ];
    let mut grid = String::new();
    for &size in sizes {
        grid += &format!("M{} {}V{}", x(size), Y.start, Y.end);
        lines.push(label(x(size), Y.start + 20.0, "middle", &size_name(size)));
    }
    for &value in &decades {
        grid += &format!("M{} {}H{}", X.start, y(value), X.end);
        let text = value.to_string();
        lines.push(label(X.start - 8.0, y(value) + 4.0, "end", &text));
    }
    lines.push(format!(
        r#"<path d="{grid}" fill="none" stroke="{TEXT_COLOUR}" stroke-opacity="0.3"/>"#
    ));

    let mut legend = X.end - 80.0 * curves.len() as f64;
    for ((name, values), (colour, dashes)) in curves.iter().zip(STROKES) {
        let point = |(&size, &value)| format!("{} {}", x(size), y(value));
        let points = Vec::from_iter(sizes.iter().zip(values).map(point)).join("L");
        lines.push(format!(
            r#"<path d="M{points}M{legend} 20h28" fill="none" stroke="{colour}" stroke-width="2.5" stroke-dasharray="{dashes}"/>"#
        ));
        lines.push(label(legend + 34.0, 24.0, "start", name));
        legend += 80.0;
    }
    lines.join("\n") + "\n</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_factors_are_equal_distances() {
        let chart = Chart {
            title: "test",
            sizes: &[64, 1024, 16384],
            curves: vec![("ferro", vec![1.0, 10.0, 1000.0])],
        };
        assert_eq!(decades(&chart), [1.0, 10.0, 100.0, 1000.0, 10000.0]);
        let text = svg(&chart);
        assert!(text.contains("M64 316L338 248L612 112M"), "{text}");
        assert!(
            text.contains(">16 KiB<") && text.contains(">10000<"),
            "{text}"
        );
    }
}
