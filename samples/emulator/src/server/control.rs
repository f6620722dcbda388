// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The control socket, through which faults change while guests run.
//!
//! A request is words with the byte 0x1f between them, and ends with a zero byte. Its first word
//! is a tag. The reply has the same form: the tag, `ok` or `error`, and a text. Each connection has
//! a thread, so that no client can hold up the fabric.

use super::output;
use crate::{
    fabric::Fabric,
    faults::{words, Plan, Rule},
};
use anyhow::{bail, Context, Result};
use rustix::event::{eventfd, EventfdFlags};
use std::{
    io::{self, BufRead, BufReader, Read, Write},
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
    sync::{mpsc, Arc},
    thread,
};

const SEPARATOR: char = '\x1f';
const MAX_REQUEST: u64 = 2 << 20;
/// Printed for `sync`, after every note from before it.
const SYNC_LINE: &str = "synced";

type Request = (String, mpsc::Sender<Result<String>>);

pub struct Control {
    pub(super) bell: Arc<OwnedFd>,
    requests: mpsc::Receiver<Request>,
}

impl Control {
    pub fn new(listeners: Vec<UnixListener>) -> io::Result<Self> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (sender, requests) = mpsc::channel();
        for listener in listeners {
            let (bell, sender) = (bell.clone(), sender.clone());
            thread::spawn(move || {
                for stream in listener.incoming().map_while(Result::ok) {
                    let (bell, sender) = (bell.clone(), sender.clone());
                    _ = thread::Builder::new().spawn(move || converse(&stream, &bell, &sender));
                }
            });
        }
        Ok(Self { bell, requests })
    }

    pub(super) fn attend(&self, fabric: &mut Fabric) {
        // The bell has rung, and only this thread reads it.
        _ = rustix::io::read(&*self.bell, &mut [0; 8]);
        for (request, reply) in self.requests.try_iter() {
            _ = reply.send(obey(fabric, request.split(SEPARATOR)));
        }
    }
}

fn converse(
    mut stream: &UnixStream,
    bell: &OwnedFd,
    requests: &mpsc::Sender<Request>,
) -> Result<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let mut bytes = Vec::new();
        if (&mut reader).take(MAX_REQUEST).read_until(0, &mut bytes)? == 0 {
            return Ok(());
        }
        let text = String::from_utf8_lossy(&bytes);
        // A client that was killed may have left half a request, which lacks the closing separator.
        let whole = text.strip_suffix("\x1f\0");
        let Some((tag, request)) = whole.and_then(|text| text.split_once(SEPARATOR)) else {
            continue;
        };
        let (sender, reply) = mpsc::channel();
        requests.send((request.into(), sender))?;
        rustix::io::write(bell, &1u64.to_ne_bytes())?;
        let (verdict, text) = match reply.recv()? {
            Ok(text) => ("ok", text),
            Err(error) => ("error", format!("{error:#}")),
        };
        stream.write_all(format!("\0{tag}{SEPARATOR}{verdict}{SEPARATOR}{text}\0").as_bytes())?;
    }
}

/// Carries out all of a request or none of it, and returns the text of the reply.
pub fn obey<'a>(fabric: &mut Fabric, mut request: impl Iterator<Item = &'a str>) -> Result<String> {
    let (mut all, mut seed) = (Plan::default(), None);
    let [mut clear, mut check, mut report, mut objects, mut sync, mut stalled, mut fired] =
        [false; 7];
    while let Some(word) = request.next() {
        let mut argument = || {
            request
                .next()
                .with_context(|| format!("{word} needs an argument"))
        };
        match word {
            "fault" => all.rules.push(Rule::parse(argument()?, fabric.shape())?),
            "plan" => {
                let plan = Plan::parse(argument()?, argument()?, fabric.shape())?;
                all.seed = plan.seed.or(all.seed);
                all.rules.extend(plan.rules);
            }
            "seed" => seed = Some(words::number("the seed", argument()?, 0..=u64::MAX)?),
            "clear" => clear = true,
            "check" => check = true,
            "report" => report = true,
            "objects" => objects = true,
            "stalled" => stalled = true,
            "fired" => fired = true,
            "sync" => sync = true,
            _ => bail!(
                "{word:?} is none of fault, plan, seed, clear, check, report, objects, stalled, fired and sync"
            ),
        }
    }
    all.seed = seed.or(all.seed);
    if check {
        fabric.has_room_for(&all, clear)?;
        let seed = all.seed.map(|seed| format!("seed {seed}"));
        let lines = seed
            .into_iter()
            .chain(all.rules.into_iter().map(|rule| rule.text));
        return Ok(lines.map(|line| line + "\n").collect());
    }
    fabric.inject(all, clear)?;
    if sync {
        output::print(fabric.take_notes());
        output::print(vec![SYNC_LINE.into()]);
        fabric.check_capture()?;
    }
    if fired {
        fabric.check_fired()?;
    }
    let mut lines = if report { fabric.report() } else { Vec::new() };
    if stalled {
        lines.extend(fabric.stalled_qps());
    }
    if objects {
        lines.extend((0..fabric.shape().nodes).map(|node| objects_of(fabric, node)));
    }
    Ok(lines.into_iter().map(|line| line + "\n").collect())
}

fn objects_of(fabric: &mut Fabric, node: usize) -> String {
    let counts = fabric.hca(node).census();
    let counts = counts.map(|(kind, count)| format!("{kind}={count}"));
    format!("node{node} {}", counts.join(" "))
}
