// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Results as JSON.

use crate::results::{Comparison, Row, Section};
use serde_json::{json, Value};

pub fn document(sections: &[Section]) -> String {
    let parts = Value::from_iter(sections.iter().map(|section| {
        let part = json!({
            "figures": Value::from_iter(section.rows.iter().flat_map(figures)),
            "comparisons": Value::from_iter(section.comparisons.iter().map(comparison)),
        });
        (section.part.to_string(), part)
    }));
    format!("{parts:#}\n")
}

fn figures(row: &Row) -> impl Iterator<Item = Value> + '_ {
    row.subjects.iter().map(|(subject, samples)| {
        json!({
            "case": row.case,
            "subject": subject,
            "unit": row.unit,
            "median": round(samples.median()),
            "min": round(samples.min()),
            "max": round(samples.max()),
            "samples": Value::from_iter(samples.values().iter().copied().map(round)),
        })
    })
}

fn comparison(comparison: &Comparison) -> Value {
    let (against, reference) = comparison.reference.unzip();
    let (relation, bound) = comparison.target.map(|target| target.parts()).unzip();
    json!({
        "case": comparison.case,
        "unit": comparison.unit,
        "ferro": round(comparison.value),
        "against": against,
        "reference": reference.map(round),
        "ratio": comparison.ratio().map(round),
        "relation": relation,
        "target": bound,
        "met": comparison.met(),
    })
}

fn round(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::example;

    #[test]
    fn samples_and_verdicts_are_all_there() {
        let expected = json!({"peers": {
            "figures": [
                {"case": "latency", "subject": "ferro", "unit": "us", "median": 10.0, "min": 8.0, "max": 12.0, "samples": [12.0, 8.0]},
                {"case": "latency", "subject": "rxe", "unit": "us", "median": 100.0, "min": 60.0, "max": 140.0, "samples": [140.0, 60.0]},
                {"case": "memory", "subject": "ferro", "unit": "MiB", "median": 30.0, "min": 30.0, "max": 30.0, "samples": [30.0]}
            ],
            "comparisons": [
                {"case": "latency", "unit": "us", "ferro": 10.0, "against": "rxe", "reference": 100.0, "ratio": 0.1, "relation": "<=", "target": 0.5, "met": true},
                {"case": "latency", "unit": "us", "ferro": 10.0, "against": "floor", "reference": 4.0, "ratio": 2.5, "relation": null, "target": null, "met": null},
                {"case": "memory", "unit": "MiB", "ferro": 30.0, "against": null, "reference": null, "ratio": null, "relation": "<", "target": 30.0, "met": false}
            ]
        }});
        let written: Value = serde_json::from_str(&document(&[example()])).unwrap();
        assert_eq!(written, expected);
    }
}
