// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Runs `ferro-measure` in a guest, for what perftest cannot show.

use crate::device::Device;
use crate::results::Section;
use crate::testbed::Testbed;
use anyhow::{Context, Result};

/// What one run printed: lines of a name, a value and a unit, separated by tabs.
pub struct Measurement {
    device: Device,
    lines: String,
}

impl Measurement {
    pub fn take(testbed: &Testbed, device: Device, arguments: &str) -> Result<Self> {
        let command = format!("ferro-measure {} {arguments}", device.verbs_name());
        let lines = testbed.first().run(command.split(' '))?;
        Ok(Self { device, lines })
    }

    /// Adds the figure called `name` to the section's `case`.
    pub fn record(
        &self,
        name: &str,
        unit: &'static str,
        section: &mut Section,
        case: &str,
    ) -> Result<()> {
        let Self { device, lines } = self;
        let value = figure(lines, name, unit)
            .with_context(|| format!("ferro-measure printed no {name} in {unit}:\n{lines}"))?;
        section.record(case, unit, device.name(), value);
        Ok(())
    }
}

fn figure(lines: &str, name: &str, unit: &str) -> Option<f64> {
    let value = lines
        .lines()
        .find_map(|line| match Vec::from_iter(line.split('\t'))[..] {
            [first, value, last] if first == name && last == unit => value.parse().ok(),
            _ => None,
        });
    value.filter(|value: &f64| value.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_needs_its_name_its_unit_and_a_number() {
        let lines = "deregister\t7\tus\nregister\t12.5\tus\nmany\tNaN\tMiB/s\n";
        assert_eq!(figure(lines, "register", "us"), Some(12.5));
        assert_eq!(figure(lines, "register", "ms"), None);
        assert_eq!(figure(lines, "many", "MiB/s"), None);
        assert_eq!(figure(lines, "one", "MiB/s"), None);
    }
}
