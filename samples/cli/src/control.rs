// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Requests to the emulator's control socket, from the host or from a guest.

use anyhow::{bail, ensure, Context, Result};
use lexopt::prelude::*;
use lexopt::Parser;
use rustix::fs::{flock, FlockOperation};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const SEPARATOR: &str = "\x1f";
const MAX_PLAN: usize = 1 << 20;

/// One part of what a user asks of the faults.
#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    Fault(String),
    Plan(PathBuf),
    Seed(String),
    Clear,
    Report,
    Objects,
}

impl Order {
    /// Reads the arguments of `ferro fault` or `ferro-fault`, and the socket if they name one.
    /// `None` if they ask for help.
    pub fn parse(mut parser: Parser) -> Result<Option<(Vec<Self>, Option<PathBuf>)>> {
        let (mut orders, mut socket) = (Vec::new(), None);
        while let Some(argument) = parser.next()? {
            match argument {
                Long("control") => socket = Some(parser.value()?.into()),
                Long("faults") => orders.push(Self::Plan(parser.value()?.into())),
                Long("fault") => orders.push(Self::Fault(parser.value()?.string()?)),
                Long("seed") => orders.push(Self::Seed(parser.value()?.string()?)),
                Long("clear") => orders.push(Self::Clear),
                Long("report") => orders.push(Self::Report),
                Long("objects") => orders.push(Self::Objects),
                Long("help") | Short('h') => return Ok(None),
                Value(word) => match (word.string()?, orders.last_mut()) {
                    // A spec needs no quotes.
                    (word, Some(Self::Fault(spec))) if is_setting(&word) => {
                        spec.extend([" ", &word]);
                    }
                    (word, _) => orders.push(Self::Fault(word)),
                },
                other => return Err(other.unexpected().into()),
            }
        }
        ensure!(
            !orders.is_empty(),
            "give a fault, such as: link-down node=0 time=2s; or --faults, --clear or --report"
        );
        Ok(Some((orders, socket)))
    }
}

fn is_setting(word: &str) -> bool {
    let key = word.split_once('=').map(|(key, _)| key);
    key.is_some_and(|key| key.chars().all(char::is_alphabetic))
}

/// The words of a request. `locate` says where a plan that the user named is.
pub fn request(orders: &[Order], locate: impl Fn(&Path) -> Result<PathBuf>) -> Result<Vec<String>> {
    let mut words = Vec::new();
    for order in orders {
        match order {
            Order::Fault(spec) => words.extend(["fault".into(), spec.clone()]),
            Order::Seed(seed) => words.extend(["seed".into(), seed.clone()]),
            Order::Clear => words.push("clear".into()),
            Order::Report => words.push("report".into()),
            Order::Objects => words.push("objects".into()),
            Order::Plan(path) => {
                let text = read_plan(&locate(path)?);
                let text = text.with_context(|| format!("cannot read the plan {path:?}"))?;
                words.extend(["plan".into(), path.to_string_lossy().into(), text]);
            }
        }
    }
    Ok(words)
}

fn read_plan(path: &Path) -> Result<String> {
    let mut text = String::new();
    (File::open(path)?.take(MAX_PLAN as u64 + 1)).read_to_string(&mut text)?;
    ensure!(text.len() <= MAX_PLAN, "it is longer than {MAX_PLAN} bytes");
    Ok(text)
}

/// Sends a request, and returns the text of the reply.
pub fn ask(mut stream: impl Read + Write, words: &[String]) -> Result<String> {
    ensure!(
        !words.iter().any(|word| word.contains(['\0', '\x1f'])),
        "a fault or a plan has control characters in it; it must be plain UTF-8 text"
    );
    // A guest's port may still hold the reply to a client that was killed.
    let tag = format!(
        "{}{SEPARATOR}",
        SystemTime::UNIX_EPOCH.elapsed()?.as_nanos()
    );
    stream.write_all(format!("\0{tag}{}{SEPARATOR}\0", words.join(SEPARATOR)).as_bytes())?;
    for reply in BufReader::new(stream).split(0) {
        let reply = reply?;
        let reply = String::from_utf8_lossy(&reply);
        match reply
            .strip_prefix(&tag)
            .and_then(|rest| rest.split_once(SEPARATOR))
        {
            Some(("ok", text)) => return Ok(text.into()),
            Some((_, reason)) => bail!("{reason}"),
            None => {}
        }
    }
    bail!("the emulator hung up")
}

/// A guest's serial port to the emulator. It takes one process at a time.
pub struct GuestPort {
    port: File,
    _turn: File,
}

impl GuestPort {
    /// Waits until no other process has the port.
    pub fn open() -> Result<Self> {
        let turn =
            File::create("/run/ferro-fault.lock").context("cannot lock; run this as root")?;
        flock(&turn, FlockOperation::LockExclusive)?;
        let mut ports = fs::read_dir("/sys/class/virtio-ports")?.map_while(Result::ok);
        let ours = ports.find(|port| {
            fs::read_to_string(port.path().join("name"))
                .is_ok_and(|name| name.trim() == "ferro.faults")
        });
        let path = Path::new("/dev").join(ours.context("this guest has no HCA")?.file_name());
        let port = File::options().read(true).write(true).open(path)?;
        Ok(Self { port, _turn: turn })
    }

    pub fn ask(&self, orders: &[Order]) -> Result<String> {
        ask(&self.port, &request(orders, |path| Ok(path.into()))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_join_the_spec_before_them() {
        let arguments = [
            "--clear",
            "drop",
            "nth=2",
            "node=1",
            "delay time=1s",
            "--report",
        ];
        let (orders, _) = Order::parse(Parser::from_args(arguments)).unwrap().unwrap();
        let specs = ["drop nth=2 node=1", "delay time=1s"].map(|spec| Order::Fault(spec.into()));
        assert_eq!(
            orders,
            [&[Order::Clear], &specs[..], &[Order::Report]].concat()
        );
    }
}
