// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Results as JSON, with a line for each figure and comparison.
//!
//! Every string is one of the benchmark's own ASCII names, which Rust and JSON quote alike.

use super::results::{Comparison, Row, Section};

pub fn document(sections: &[Section]) -> String {
    let parts = Vec::from_iter(sections.iter().map(|section| {
        format!(
            "  {:?}: {{\n    \"figures\": {},\n    \"comparisons\": {}\n  }}",
            section.part.name(),
            list(section.rows.iter().flat_map(figures)),
            list(section.comparisons.iter().map(comparison)),
        )
    }));
    format!("{{\n{}\n}}\n", parts.join(",\n"))
}

fn figures(row: &Row) -> impl Iterator<Item = String> + '_ {
    row.subjects.iter().map(|(subject, samples)| {
        let values = Vec::from_iter(samples.values().iter().copied().map(number));
        object([
            ("case", Some(quoted(&row.case))),
            ("subject", Some(quoted(subject))),
            ("unit", Some(quoted(row.unit))),
            ("median", Some(number(samples.median()))),
            ("min", Some(number(samples.min()))),
            ("max", Some(number(samples.max()))),
            ("samples", Some(format!("[{}]", values.join(", ")))),
        ])
    })
}

fn comparison(comparison: &Comparison) -> String {
    let (against, reference) = comparison.reference.unzip();
    let (relation, bound) = comparison.target.map(|target| target.parts()).unzip();
    object([
        ("case", Some(quoted(&comparison.case))),
        ("unit", Some(quoted(comparison.unit))),
        ("ferro", Some(number(comparison.value))),
        ("against", against.map(quoted)),
        ("reference", reference.map(number)),
        ("ratio", comparison.ratio().map(number)),
        ("relation", relation.map(quoted)),
        ("target", bound.map(number)),
        ("met", comparison.met().map(|met| met.to_string())),
    ])
}

fn quoted(name: &str) -> String {
    format!("{name:?}")
}

fn number(value: f64) -> String {
    if value.is_finite() {
        ((value * 1e6).round() / 1e6).to_string()
    } else {
        "null".into()
    }
}

fn object<const N: usize>(members: [(&str, Option<String>); N]) -> String {
    let members =
        members.map(|(key, value)| format!("{key:?}: {}", value.unwrap_or("null".into())));
    format!("{{{}}}", members.join(", "))
}

fn list(items: impl Iterator<Item = String>) -> String {
    let lines = Vec::from_iter(items.map(|item| format!("\n      {item}")));
    format!("[{}\n    ]", lines.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::results::example;

    #[test]
    fn samples_and_verdicts_are_all_there() {
        let expected = r#"{
  "peers": {
    "figures": [
      {"case": "latency", "subject": "ferro", "unit": "us", "median": 10, "min": 8, "max": 12, "samples": [12, 8]},
      {"case": "latency", "subject": "rxe", "unit": "us", "median": 100, "min": 60, "max": 140, "samples": [140, 60]},
      {"case": "memory", "subject": "ferro", "unit": "MiB", "median": 30, "min": 30, "max": 30, "samples": [30]}
    ],
    "comparisons": [
      {"case": "latency", "unit": "us", "ferro": 10, "against": "rxe", "reference": 100, "ratio": 0.1, "relation": "<=", "target": 0.5, "met": true},
      {"case": "latency", "unit": "us", "ferro": 10, "against": "floor", "reference": 4, "ratio": 2.5, "relation": null, "target": null, "met": null},
      {"case": "memory", "unit": "MiB", "ferro": 30, "against": null, "reference": null, "ratio": null, "relation": "<", "target": 30, "met": false}
    ]
  }
}
"#;
        assert_eq!(document(&[example()]), expected);
    }
}
