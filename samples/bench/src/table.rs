// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Results as text for people.

use crate::results::{Comparison, Row, Section};
use crate::samples::Samples;

/// A part's figures as "median (min-max)", then its comparisons.
pub fn section(section: &Section) -> String {
    let (name, title) = (section.part, section.part.title());
    let mut text = format!("{name}: {title}\n\n{}", figures(&section.rows));
    if !section.comparisons.is_empty() {
        let header = ["case", "ferro", "against", "ratio", "target"].map(String::from);
        let lines = section.comparisons.iter().map(comparison);
        text += "\n";
        text += &aligned(header.into(), lines);
    }
    text
}

/// The last line of a run, if it had targets.
pub fn summary(sections: &[Section]) -> String {
    let comparisons = sections.iter().flat_map(|section| &section.comparisons);
    let verdicts = Vec::from_iter(comparisons.filter_map(Comparison::met));
    let met = verdicts.iter().filter(|&&met| met).count();
    match verdicts.len() {
        0 => String::new(),
        targets => format!("{met} of {targets} targets met\n"),
    }
}

fn figures(rows: &[Row]) -> String {
    let mut subjects = Vec::new();
    for &(subject, _) in rows.iter().flat_map(|row| &row.subjects) {
        if !subjects.contains(&subject) {
            subjects.push(subject);
        }
    }
    let header = ["median (min-max)", "unit"].iter().chain(&subjects);
    let lines = rows.iter().map(|row| {
        let cell = |subject: &&str| row.samples(subject).map_or("-".into(), spread);
        let start = [row.case.clone(), row.unit.into()];
        start.into_iter().chain(subjects.iter().map(cell)).collect()
    });
    aligned(header.map(ToString::to_string).collect(), lines)
}

fn spread(samples: &Samples) -> String {
    let [median, min, max] = [samples.median(), samples.min(), samples.max()].map(number);
    match samples.values() {
        [_] => median,
        _ => format!("{median} ({min}-{max})"),
    }
}

fn comparison(comparison: &Comparison) -> Vec<String> {
    let (unit, reference) = (comparison.unit, comparison.reference);
    let against = reference.map(|(name, value)| format!("{name}, {}", number(value)));
    let target = comparison.target.map(|target| {
        let (relation, bound) = target.parts();
        format!("{relation} {bound} {}", reference.map_or(unit, |_| "x"))
    });
    let verdict = |met| if met { "met" } else { "MISSED" };
    let ratio = comparison.ratio().map(|ratio| number(ratio) + " x");
    vec![
        comparison.case.clone(),
        format!("{} {unit}", number(comparison.value)),
        against.unwrap_or("-".into()),
        ratio.unwrap_or("-".into()),
        target.unwrap_or("-".into()),
        comparison.met().map_or("", verdict).into(),
    ]
}

/// Three significant digits, or all those before the point.
fn number(value: f64) -> String {
    if value == 0.0 {
        return "0".into();
    }
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 5.0) as usize;
    format!("{value:.decimals$}")
}

fn aligned(header: Vec<String>, lines: impl Iterator<Item = Vec<String>>) -> String {
    let lines = Vec::from_iter([header].into_iter().chain(lines));
    let width = |column: usize| {
        let cells = lines.iter().filter_map(|line| line.get(column));
        cells.map(String::len).max().unwrap_or(0)
    };
    let mut text = String::new();
    for line in &lines {
        for (column, cell) in line.iter().enumerate() {
            text += &format!("  {cell:0$}", width(column));
        }
        text.truncate(text.trim_end().len());
        text += "\n";
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::example;

    #[test]
    fn numbers_keep_three_digits() {
        let shown = [0.0, 0.03456, 1.0, 99.94, 12345.6].map(number);
        assert_eq!(shown, ["0", "0.0346", "1.00", "99.9", "12346"]);
    }

    #[test]
    fn figures_and_verdicts_stand_in_columns() {
        let expected = "peers: perftest within one guest with two CPUs

  median (min-max)  unit  ferro             rxe
  latency           us    10.0 (8.00-12.0)  100 (60.0-140)
  memory            MiB   30.0              -

  case     ferro     against      ratio    target
  latency  10.0 us   rxe, 100     0.100 x  <= 0.5 x  met
  latency  10.0 us   floor, 4.00  2.50 x   -
  memory   30.0 MiB  -            -        < 30 MiB  MISSED
";
        assert_eq!(section(&example()), expected);
        assert_eq!(summary(&[example()]), "1 of 2 targets met\n");
    }
}
