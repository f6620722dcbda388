// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What a part measured, and how that compares with peers, floors and targets.

use crate::args::Part;
use crate::samples::Samples;

/// The subject of all comparisons.
pub const FERRO: &str = "ferro";

/// The results of one part.
#[derive(Clone)]
pub struct Section {
    pub part: Part,
    pub rows: Vec<Row>,
    pub comparisons: Vec<Comparison>,
}

/// One case, on each subject that ran it.
#[derive(Clone)]
pub struct Row {
    pub case: String,
    pub unit: &'static str,
    pub subjects: Vec<(&'static str, Samples)>,
}

/// A figure of Ferro's, set against another figure, a target or both.
#[derive(Clone)]
pub struct Comparison {
    pub case: String,
    pub unit: &'static str,
    pub value: f64,
    pub reference: Option<Reference>,
    /// Bounds the ratio to the reference or, with no reference, the value.
    pub target: Option<Target>,
}

/// A figure to divide by, and its name.
pub type Reference = (&'static str, f64);

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
    /// The ratio differs from 1 by no more than this.
    Within(f64),
}

impl Target {
    pub fn parts(self) -> (&'static str, f64) {
        match self {
            Self::AtLeast(bound) => (">=", bound),
            Self::AtMost(bound) => ("<=", bound),
            Self::Under(bound) => ("<", bound),
            Self::Within(bound) => ("1 +-", bound),
        }
    }
}

impl Comparison {
    pub fn ratio(&self) -> Option<f64> {
        self.reference.map(|(_, reference)| self.value / reference)
    }

    pub fn met(&self) -> Option<bool> {
        let figure = self.ratio().unwrap_or(self.value);
        self.target.map(|target| match target {
            Target::AtLeast(bound) => figure >= bound,
            Target::AtMost(bound) => figure <= bound,
            Target::Under(bound) => figure < bound,
            Target::Within(bound) => (figure - 1.0).abs() <= bound,
        })
    }
}

impl Row {
    pub fn samples(&self, subject: &str) -> Option<&Samples> {
        let found = self.subjects.iter().find(|(name, _)| *name == subject);
        found.map(|(_, samples)| samples)
    }
}

impl Section {
    pub fn new(part: Part) -> Self {
        Self {
            part,
            rows: Vec::new(),
            comparisons: Vec::new(),
        }
    }

    pub fn record(&mut self, case: &str, unit: &'static str, subject: &'static str, value: f64) {
        let known = self.rows.iter().position(|row| row.case == case);
        let index = known.unwrap_or_else(|| {
            self.rows.push(Row {
                case: case.into(),
                unit,
                subjects: Vec::new(),
            });
            self.rows.len() - 1
        });
        let subjects = &mut self.rows[index].subjects;
        match subjects.iter_mut().find(|(name, _)| *name == subject) {
            Some((_, samples)) => samples.push(value),
            None => subjects.push((subject, Samples::new(value))),
        }
    }

    fn row(&self, case: &str) -> &Row {
        let found = self.rows.iter().find(|row| row.case == case);
        found.expect("the part has recorded this case")
    }

    pub fn samples(&self, case: &str, subject: &str) -> &Samples {
        let samples = self.row(case).samples(subject);
        samples.expect("the part has run this subject")
    }

    pub fn median(&self, case: &str, subject: &str) -> f64 {
        self.samples(case, subject).median()
    }

    /// Adds a comparison of Ferro's median in a recorded case.
    pub fn compare(&mut self, case: &str, reference: Option<Reference>, target: Option<Target>) {
        self.comparisons.push(Comparison {
            case: case.into(),
            unit: self.row(case).unit,
            value: self.median(case, FERRO),
            reference,
            target,
        });
    }
}

/// Two rounds of two cases, with a target that is met, one that is missed, and a bare ratio.
#[cfg(test)]
pub fn example() -> Section {
    let mut section = Section::new(Part::Peers);
    for (ferro, rxe) in [(12.0, 140.0), (8.0, 60.0)] {
        section.record("latency", "us", FERRO, ferro);
        section.record("latency", "us", "rxe", rxe);
    }
    section.record("memory", "MiB", FERRO, 30.0);
    let rxe = ("rxe", section.median("latency", "rxe"));
    section.compare("latency", Some(rxe), Some(Target::AtMost(0.5)));
    section.compare("latency", Some(("floor", 4.0)), None);
    section.compare("memory", None, Some(Target::Under(30.0)));
    section
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_bounds_the_ratio_if_there_is_one() {
        let mut section = example();
        section.compare("latency", Some(("floor", 4.0)), Some(Target::AtLeast(2.5)));
        section.compare("latency", Some(("floor", 4.0)), Some(Target::AtLeast(3.0)));
        let verdicts = Vec::from_iter(section.comparisons.iter().map(Comparison::met));
        assert_eq!(
            verdicts,
            [Some(true), None, Some(false), Some(true), Some(false)]
        );
    }
}
