// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One run of a stock perftest program, and the figure in its report.

use crate::device::Device;
use crate::size_name;
use crate::testbed::Testbed;
use anyhow::{bail, ensure, Context, Result};
use std::sync::atomic::{AtomicU16, Ordering};

/// Roughly how long a run's traffic lasts, in microseconds.
const TRAFFIC_TIME: u64 = 400_000;
const RATED_TRAFFIC_SECONDS: u64 = 1;
const RUN_SECONDS: &str = "40";
const MIN_ITERATIONS: u64 = 10;

/// What perftest prints when a stall breaks its clock calibration. It then reports 0 or inf.
const CALIBRATION_FAILED: &str = "Correlation coefficient";
const ATTEMPTS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    Latency,
    MessageRate,
    Bandwidth,
}

impl Metric {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Latency => "us",
            Self::MessageRate => "M/s",
            Self::Bandwidth => "MiB/s",
        }
    }

    /// The heading of the report's column, and its place in the line of figures.
    fn column(self) -> (&'static str, usize) {
        match self {
            Self::Latency => ("t_typical[usec]", 4),
            Self::MessageRate => ("MsgRate[Mpps]", 4),
            Self::Bandwidth => ("BW average[MiB/sec]", 3),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Perftest {
    program: &'static str,
    size: u64,
    pub metric: Metric,
    /// Whether regions are registered without `IBV_ACCESS_RELAXED_ORDERING`, which is perftest's default.
    pub ordinary: bool,
}

impl Perftest {
    pub const fn new(program: &'static str, size: u64, metric: Metric) -> Self {
        Self {
            program,
            size,
            metric,
            ordinary: false,
        }
    }

    pub const fn ordinary(self) -> Self {
        Self {
            ordinary: true,
            ..self
        }
    }

    pub fn name(&self) -> String {
        let regions = if self.ordinary { ", ordinary" } else { "" };
        format!("{} {}{regions}", self.program, size_name(self.size))
    }

    /// From rough speeds, so that slow and fast devices run for about as long.
    fn iterations(&self, testbed: &Testbed, device: Device) -> u64 {
        let fabric = &testbed.clusters[0].config().fabric;
        if let Some(rate) = fabric.rate {
            return RATED_TRAFFIC_SECONDS * rate.get() / 8 / self.size;
        }
        let (round_trip_us, message_us, bytes_per_us) = match device {
            Device::Ferro if fabric.delay.is_some() => (4000, 1, 1000),
            Device::Ferro if testbed.clusters.len() > 1 => (400, 5, 500),
            Device::Ferro => (200, 1, 12000),
            Device::Rxe => (300, 30, 40),
            Device::Siw => (500, 100, 60),
        };
        let copy_us = self.size / bytes_per_us;
        let each_us = match self.metric {
            Metric::Latency => round_trip_us + 2 * copy_us,
            Metric::MessageRate | Metric::Bandwidth => message_us + copy_us,
        };
        (TRAFFIC_TIME / each_us).max(MIN_ITERATIONS)
    }

    /// Runs the server on the first CPU of the first node, and the client on the last of the last.
    pub fn run(&self, testbed: &Testbed, device: Device) -> Result<f64> {
        let title = format!("{} on {}", self.name(), device.name());
        let iterations = self.iterations(testbed, device);
        for attempt in 1..=ATTEMPTS {
            let exchange = || self.exchange(testbed, device, iterations);
            let result = testbed.receiving(device, iterations * self.size, exchange);
            let report = match result {
                // Under emulation siw now and then drops its connection.
                Err(error) if device != Device::Ferro && attempt < ATTEMPTS => {
                    eprintln!("ferro: {title} failed, so it is repeated: {error:#}");
                    continue;
                }
                result => result.with_context(|| title.clone())?,
            };
            if !report.contains(CALIBRATION_FAILED) {
                let figure = self.figure(&report, iterations);
                return figure.map_err(|error| anyhow::anyhow!("{title}: {error}\n{report}"));
            }
            eprintln!("ferro: {title}: perftest could not calibrate its clock, so it is repeated");
        }
        bail!("{title}: perftest could not calibrate its clock in {ATTEMPTS} runs; the host is too busy")
    }

    /// Returns all that the client printed.
    fn exchange(&self, testbed: &Testbed, device: Device, iterations: u64) -> Result<String> {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(10000);
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed).to_string();
        let Self { program, size, .. } = self;
        let name = device.verbs_name();
        let mut command =
            format!("{program} -F -d {name} -m 4096 -s {size} -n {iterations} -p {port}");
        if self.metric != Metric::Latency {
            // Finding the peak takes time quadratic in the iterations.
            command += " --noPeak";
        }
        if self.ordinary {
            command += " --disable_pcie_relaxed";
        }
        let is_roce = testbed.clusters[0].config().is_roce();
        let (addressing, listener) = match device {
            Device::Ferro if is_roce => (" -x 1", "listener"),
            Device::Ferro => ("", "listener"),
            Device::Rxe => (" -x 1", "listener"),
            Device::Siw => (" -R", "cm-listener"),
        };
        command += addressing;

        let nodes = testbed.nodes();
        let last_cpu = if nodes.len() == 1 { "1" } else { "0" };
        let on = |cpu| {
            let prefix = ["timeout", RUN_SECONDS, "taskset", "-c", cpu];
            prefix.into_iter().chain(command.split(' '))
        };
        let ready = ["ferro-await", listener, &port];
        let client = on(last_cpu).chain([if is_roce {
            "node0-rdma"
        } else {
            device.server()
        }]);
        let (_, client) = nodes[0].serve(on("0"), ready, nodes[nodes.len() - 1], client)?;
        Ok(client.stdout + &client.stderr)
    }

    /// Reads the figure from a report, which must be of the run that was asked for.
    fn figure(&self, report: &str, iterations: u64) -> Result<f64> {
        let setting = |name: &str| {
            let (_, rest) = report.split_once(name)?;
            rest.split_once(':')?.1.split_whitespace().next()
        };
        ensure!(setting(" Mtu ") == Some("4096[B]"), "the MTU is not 4096");
        let relaxed = if self.ordinary { "OFF" } else { "ON" };
        ensure!(
            self.metric == Metric::Latency || setting("PCIe relax order") == Some(relaxed),
            "relaxed ordering is not {relaxed}"
        );

        let (heading, column) = self.metric.column();
        let mut lines = report.lines().skip_while(|line| !line.contains(heading));
        let start = [self.size, iterations].map(|number| number.to_string());
        let words = lines.find_map(|line| {
            let words = Vec::from_iter(line.split_whitespace());
            (words.get(..2)? == start).then_some(words)
        });
        let figure = words.and_then(|words| words.get(column)?.parse().ok());
        figure
            .filter(|figure: &f64| figure.is_finite() && *figure > 0.0)
            .with_context(|| format!("no positive {heading} for {iterations} messages"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTINGS: &str =
        " PCIe relax order: ON\t\tLock-free      : OFF\n Mtu             : 4096[B]\n";
    const BANDWIDTH: &str = "\
 #bytes     #iterations    BW peak[MiB/sec]    BW average[MiB/sec]   MsgRate[Mpps]
 64         5000             0.00               2.44   \t\t     0.040012\n";
    const LATENCY: &str = "\
 #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]
 64      5000          9.10           812.55       12.25    \t       14.80\n";

    fn test(metric: Metric) -> Perftest {
        Perftest::new("ib_write", 64, metric)
    }

    #[test]
    fn each_metric_has_its_column() {
        for (metric, table, figure) in [
            (Metric::Latency, LATENCY, 12.25),
            (Metric::Bandwidth, BANDWIDTH, 2.44),
            (Metric::MessageRate, BANDWIDTH, 0.040012),
        ] {
            let report = [SETTINGS, table].concat();
            assert_eq!(test(metric).figure(&report, 5000).unwrap(), figure);
        }
    }

    #[test]
    fn a_report_of_anything_else_is_refused() {
        let report = [SETTINGS, BANDWIDTH].concat();
        for (right, wrong, cause) in [
            ("4096[B]", "1024[B]", "MTU"),
            ("order: ON", "order: OFF", "relaxed ordering"),
            ("MiB/sec", "Gb/sec", "no positive"),
            ("5000", "500", "no positive"),
            ("2.44", "0.00", "no positive"),
            ("2.44", "inf", "no positive"),
        ] {
            let figure = test(Metric::Bandwidth).figure(&report.replace(right, wrong), 5000);
            let message = figure.unwrap_err().to_string();
            assert!(message.contains(cause), "{wrong}: {message}");
        }
        assert!(test(Metric::Bandwidth)
            .ordinary()
            .figure(&report, 5000)
            .is_err());
    }
}
