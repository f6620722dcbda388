// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Statistics of repeated measurements.

/// One or more finite values, in the order of measuring.
#[derive(Clone, Debug)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn new(first: f64) -> Self {
        Self(vec![first])
    }

    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn values(&self) -> &[f64] {
        &self.0
    }

    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }

    pub fn min(&self) -> f64 {
        self.0.iter().copied().fold(f64::INFINITY, f64::min)
    }

    pub fn max(&self) -> f64 {
        self.0.iter().copied().fold(f64::NEG_INFINITY, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_the_spread_and_not_the_median() {
        let mut samples = Samples::new(3.0);
        let summary = |samples: &Samples| [samples.min(), samples.median(), samples.max()];
        assert_eq!(summary(&samples), [3.0; 3]);
        samples.push(900.0);
        samples.push(1.0);
        assert_eq!(summary(&samples), [1.0, 3.0, 900.0]);
        samples.push(2.0);
        assert_eq!(summary(&samples), [1.0, 2.5, 900.0]);
        assert_eq!(samples.values(), [3.0, 900.0, 1.0, 2.0]);
    }
}
