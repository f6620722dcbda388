// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Two ways to inject a failure into the nth step of a call: a device command, or an allocation or
//! user copy in the kernel.

use anyhow::{bail, Context, Result};
use ferro_control::Request;
use ferro_stress::resources::ResourceCounter;
use std::{
    cell::Cell,
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

/// More steps than any call has.
const NEVER: u32 = 1 << 20;

pub trait Injector {
    /// Makes the nth step from now fail, counting from 1. With `None` it only counts them.
    fn arm(&self, nth: Option<u32>) -> Result<()>;

    /// Returns how many steps it has failed, or counted.
    fn disarm(&self) -> Result<u32>;

    /// Whether steps include copies to and from user space.
    fn fails_copies(&self) -> bool;
}

/// The emulator's `fail-command` fault.
pub struct CommandInjector<'a> {
    resources: &'a ResourceCounter,
    selector: String,
}

impl<'a> CommandInjector<'a> {
    /// Every command but `query-device`, which the driver sends periodically.
    pub fn any(resources: &'a ResourceCounter) -> Self {
        let selector = format!("node={}", resources.node);
        Self {
            resources,
            selector,
        }
    }

    pub fn named(resources: &'a ResourceCounter, command: &str) -> Self {
        let selector = format!("node={} command={command}", resources.node);
        Self {
            resources,
            selector,
        }
    }
}

impl Injector for CommandInjector<'_> {
    fn arm(&self, nth: Option<u32>) -> Result<()> {
        let fault = match nth {
            Some(nth) => format!("fail-command {} nth={nth}", self.selector),
            None => format!("hang-command {} every=1 time=1us", self.selector),
        };
        self.resources
            .emulator
            .ask(&Request::inject(fault))
            .map(drop)
    }

    fn disarm(&self) -> Result<u32> {
        self.resources.emulator.ask(&Request::clear())?;
        let report = self.resources.emulator.ask(&Request::Report)?;
        match Vec::from_iter(report.split_whitespace())[..] {
            [.., "never", "fired"] => Ok(0),
            [.., "fired", "once"] => Ok(1),
            [.., "fired", count, "times"] => Ok(count.parse()?),
            _ => bail!("unreadable report: {report}"),
        }
    }

    fn fails_copies(&self) -> bool {
        false
    }
}

pub enum Scope {
    All,
    /// Only what is within a few stack frames of the driver's code.
    Driver,
    /// Everything called from the functions whose lines in `/proc/kallsyms` contain this.
    Under(&'static str),
}

/// The kernel's fault injection: slab and page allocations, and user copies, of this thread.
pub struct KernelInjector {
    fail_nth: File,
    is_counting: Cell<bool>,
    /// The debugfs settings that were changed, with their old values.
    saved: Vec<(PathBuf, String)>,
}

impl KernelInjector {
    pub fn new(scope: Scope) -> Result<Self> {
        let fail_nth = File::options()
            .read(true)
            .write(true)
            .open("/proc/thread-self/fail-nth")
            .context("this kernel has no fault injection; use --kernel debug")?;
        let mut this = Self {
            fail_nth,
            is_counting: Cell::new(false),
            saved: Vec::new(),
        };
        let symbols = fs::read_to_string("/proc/kallsyms")?;
        // When an insertion fails the DMA checker turns itself off, and Linux 7.3's
        // `uverbs_alloc_api` leaks the tree's empty nodes.
        let excluded = code_of(&symbols, |line| line.ends_with(" radix_tree_insert"))?;
        let required = match scope {
            Scope::All => None,
            Scope::Driver => Some("[ferro]"),
            Scope::Under(text) => Some(text),
        };
        let required = required.map(|text| code_of(&symbols, |line| line.contains(text)));
        let required = required.transpose()?;
        for (kind, depth) in [
            ("failslab", 8),
            ("fail_page_alloc", 12),
            ("fail_usercopy", 4),
        ] {
            // A stack dump for each failure would be slow, and would bury real reports.
            this.set(kind, "verbose", 0)?;
            this.set(kind, "reject-start", excluded.start)?;
            this.set(kind, "reject-end", excluded.end)?;
            if let Scope::Driver = scope {
                this.set(kind, "stacktrace-depth", depth)?;
            }
            if let Some(code) = &required {
                this.set(kind, "require-start", code.start)?;
                this.set(kind, "require-end", code.end)?;
            }
        }
        this.set("failslab", "ignore-gfp-wait", 0)?;
        for setting in ["ignore-gfp-wait", "ignore-gfp-highmem", "min-order"] {
            this.set("fail_page_alloc", setting, 0)?;
        }
        Ok(this)
    }

    fn set(&mut self, kind: &str, setting: &str, value: u64) -> Result<()> {
        let path = Path::new("/sys/kernel/debug").join(kind).join(setting);
        let old = fs::read_to_string(&path).with_context(|| format!("{path:?}"))?;
        fs::write(&path, value.to_string())?;
        self.saved.push((path, old));
        Ok(())
    }
}

/// The addresses from the first of the chosen functions to the end of the last.
fn code_of(symbols: &str, is_chosen: impl Fn(&str) -> bool) -> Result<Range<u64>> {
    let address = |line: &str| u64::from_str_radix(line.get(..16)?, 16).ok();
    let is_code = |line: &&str| matches!(line.get(17..18), Some("t" | "T"));
    let chosen = symbols.lines().filter(|line| is_chosen(line));
    let starts: Vec<_> = chosen.filter(is_code).filter_map(address).collect();
    let first = *starts.iter().min().context("a symbol is missing")?;
    let last = *starts.iter().max().unwrap_or(&first);
    let later = symbols.lines().filter_map(address).filter(|&at| at > last);
    Ok(first..later.min().unwrap_or(u64::MAX))
}

impl Injector for KernelInjector {
    fn arm(&self, nth: Option<u32>) -> Result<()> {
        self.is_counting.set(nth.is_none());
        let text = nth.unwrap_or(NEVER).to_string();
        Ok(self.fail_nth.write_all_at(text.as_bytes(), 0)?)
    }

    fn disarm(&self) -> Result<u32> {
        // Each of these calls makes a user copy that may itself be the nth step, which also
        // disarms.
        let mut text = [0; 16];
        let length = self.fail_nth.read_at(&mut text, 0);
        let _ = self.fail_nth.write_at(b"0", 0);
        let left: u32 = match length {
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => 1,
            length => String::from_utf8_lossy(&text[..length?]).trim().parse()?,
        };
        Ok(match self.is_counting.get() {
            true => NEVER - left,
            false => (left == 0).into(),
        })
    }

    fn fails_copies(&self) -> bool {
        true
    }
}

impl Drop for KernelInjector {
    fn drop(&mut self) {
        for (path, old) in &self.saved {
            // Without `fail-nth` none of them fails anything.
            let _ = fs::write(path, old);
        }
    }
}
