// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The part `cost`: the CPU time and memory of an idle emulator, from `/proc`.

use crate::args::Part;
use crate::device::Device;
use crate::each_round;
use crate::results::Target::Under;
use crate::results::{Section, FERRO};
use crate::testbed::Testbed;
use anyhow::{Context, Result};
use ferro_cluster::COMMAND_TIMEOUT;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

const QPS: u32 = 10_000;
const SAMPLE_TIME: Duration = Duration::from_secs(1);

const CPU: &str = "CPU, idle";
const CPU_WITH_QPS: &str = "CPU, 10000 idle QPs";
const MEMORY: &str = "memory beyond the guest's";
const QP_MEMORY: &str = "memory for each idle QP";

/// Memory is measured only once, because an emulator that has freed memory would reuse it.
pub fn measure(rounds: usize) -> Result<Section> {
    let testbed = Testbed::start(1, &[Device::Ferro])?;
    let process = PathBuf::from(format!("/proc/{}", testbed.clusters[0].emulator()?.pid()));
    let mut section = Section::new(Part::Cost);
    for _ in each_round(Part::Cost, rounds) {
        section.record(CPU, "%", FERRO, cpu_percent(&process)?);
    }
    let fresh = own_kib(&process)?;
    section.record(MEMORY, "MiB", FERRO, fresh / 1024.0);

    // The program holds its QPs until its input ends.
    let hold = format!("sleep infinity | {{ ferro-measure ferro0 hold {QPS} || kill 0; }}");
    let mut holder = testbed.first().start(["sh", "-c", &hold])?;
    holder.wait_for_output(&["ready"], COMMAND_TIMEOUT)?;
    let growth = own_kib(&process)? - fresh;
    section.record(QP_MEMORY, "KiB", FERRO, growth / f64::from(QPS));
    for _ in 0..rounds {
        section.record(CPU_WITH_QPS, "%", FERRO, cpu_percent(&process)?);
    }
    holder.check_running()?;
    drop(holder);
    testbed.finish()?;

    section.compare(CPU, None, Some(Under(1.0)));
    section.compare(MEMORY, None, Some(Under(30.0)));
    section.compare(QP_MEMORY, None, Some(Under(2.0)));
    section.compare(CPU_WITH_QPS, None, Some(Under(1.0)));
    Ok(section)
}

fn cpu_percent(process: &Path) -> Result<f64> {
    let (before, started) = (cpu_time(process)?, Instant::now());
    thread::sleep(SAMPLE_TIME);
    let used = cpu_time(process)?.saturating_sub(before);
    Ok(100.0 * used.div_duration_f64(started.elapsed()))
}

/// The time that all threads have run.
pub fn cpu_time(process: &Path) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for task in fs::read_dir(process.join("task"))? {
        let text = read(&task?.path().join("schedstat"))?;
        total += Duration::from_nanos(first_number(&text).context("unreadable schedstat")?);
    }
    Ok(total)
}

pub fn own_kib(process: &Path) -> Result<f64> {
    let kib = resident_kib(&read(&process.join("status"))?);
    Ok(kib.context("the emulator's status lacks RssAnon or RssFile")? as f64)
}

/// Leaves out `RssShmem`, which is the guest's memory.
fn resident_kib(status: &str) -> Option<u64> {
    let field = |name| first_number(status.split_once(name)?.1);
    Some(field("\nRssAnon:")? + field("\nRssFile:")?)
}

fn first_number(text: &str) -> Option<u64> {
    text.split_whitespace().next()?.parse().ok()
}

fn read(file: &Path) -> Result<String> {
    fs::read_to_string(file).with_context(|| format!("cannot read {file:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guests_memory_is_not_the_emulators() {
        let status =
            "VmRSS:\t 9300 kB\nRssAnon:\t  100 kB\nRssFile:\t 2200 kB\nRssShmem:\t 7000 kB\n";
        assert_eq!(resident_kib(status), Some(2300));
        assert_eq!(resident_kib("VmRSS:\t 9300 kB\n"), None);
    }
}
