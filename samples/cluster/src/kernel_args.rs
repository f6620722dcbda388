// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The guests' kernel command line.

use crate::{clock::TSC_KHZ, Config, Kernel};

/// Kernel parameters; `--kernel-arg` replaces the one of the same name.
const KERNEL_DEFAULTS: [&str; 14] = [
    "console=ttyS0",
    // Warnings and worse, which is what the console is scanned for.
    "loglevel=5",
    "printk.devkmsg=on",
    // After an oops a guest may hang on a lock, so make it exit at once.
    "oops=panic",
    "panic=-1",
    // A busy host stalls a guest's CPUs at any moment.
    "no_timer_check",
    "tsc=reliable",
    "watchdog_thresh=60",
    "mitigations=off",
    "hugepages=16",
    // Fewer page faults for the emulated CPU, and longer runs of memory for the HCA to copy.
    "thp_anon=64K:always;2M:inherit",
    // The guest scans for the devices that are plugged in, which is quicker and needs no driver.
    "acpiphp.disable=1",
    // Each would slow every run on the debug kernel.
    "kmemleak=off",
    "kunit.enable=0",
];

/// The debug kernel's checkers make allocation slow. These skip most of its boot's allocations.
const DEBUG_KERNEL_DEFAULTS: [&str; 3] = ["pci=noacpi", "pnpacpi=off", "pty.legacy_count=0"];

/// The parameter that has the TSC's rate.
pub const TSC_RATE: &str = "tsc_early_khz=";

/// The kernel parameters that every guest gets. They suit a guest in your own QEMU too.
pub fn default_kernel_args() -> Vec<String> {
    let mut args = vec![format!("{TSC_RATE}{}", *TSC_KHZ)];
    args.extend(KERNEL_DEFAULTS.map(Into::into));
    args
}

pub fn for_guest(config: &Config, has_iommu: bool) -> Vec<String> {
    let mut args = default_kernel_args();
    if config.kernel == Kernel::Debug {
        args.extend(DEBUG_KERNEL_DEFAULTS.map(Into::into));
    }
    if has_iommu {
        args.extend(["intel_iommu=on", "iommu.strict=1"].map(Into::into));
    }
    // Then vmlinux has the right addresses.
    args.extend(config.gdb.is_some().then(|| "nokaslr".into()));
    let same_name = |a: &str, b: &str| a.split('=').next() == b.split('=').next();
    args.retain(|default| !config.kernel_args.iter().any(|arg| same_name(arg, default)));
    args.extend(config.kernel_args.clone());
    args
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_given_parameter_replaces_the_default() {
        let config = Config {
            kernel_args: vec!["kmemleak=on".into()],
            ..Config::default()
        };
        let line = for_guest(&config, false).join(" ");
        assert!(line.ends_with(" kunit.enable=0 kmemleak=on") && !line.contains("kmemleak=off"));
    }
}
