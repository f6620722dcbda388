// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The control socket, through which faults change while guests run.
//!
//! Each connection has a thread, so that no client can hold up the fabric. The requests themselves
//! are carried out by the main thread.

use super::output;
use crate::fabric::Fabric;
use anyhow::Result;
use ferro_control::{Request, SYNC_LINE};
use rustix::event::{eventfd, EventfdFlags};
use std::{
    io,
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
    sync::{mpsc, Arc},
    thread,
};

/// A request, and where its reply goes.
type Call = (Request, mpsc::Sender<Result<String>>);

pub struct Control {
    /// Readable while there are calls.
    pub(super) eventfd: Arc<OwnedFd>,
    calls: mpsc::Receiver<Call>,
}

impl Control {
    pub fn new(listeners: Vec<UnixListener>) -> io::Result<Self> {
        let eventfd = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (sender, calls) = mpsc::channel();
        for listener in listeners {
            let (eventfd, sender) = (eventfd.clone(), sender.clone());
            thread::spawn(move || {
                for stream in listener.incoming().map_while(Result::ok) {
                    let (eventfd, sender) = (eventfd.clone(), sender.clone());
                    _ = thread::Builder::new()
                        .spawn(move || serve_client(&stream, &eventfd, &sender));
                }
            });
        }
        Ok(Self { eventfd, calls })
    }

    pub(super) fn answer_calls(&self, fabric: &mut Fabric) {
        // This cannot fail: the eventfd is readable, and only this thread reads it.
        _ = rustix::io::read(&*self.eventfd, &mut [0; 8]);
        for (request, reply) in self.calls.try_iter() {
            _ = reply.send(obey(fabric, &request));
        }
    }
}

fn serve_client(stream: &UnixStream, eventfd: &OwnedFd, calls: &mpsc::Sender<Call>) -> Result<()> {
    ferro_control::serve(stream, |request| {
        let (sender, reply) = mpsc::channel();
        calls.send((request, sender))?;
        rustix::io::write(eventfd, &1u64.to_ne_bytes())?;
        reply.recv()?
    })
}

/// Carries out all of a request or none of it, and returns the text of the reply.
pub fn obey(fabric: &mut Fabric, request: &Request) -> Result<String> {
    let mut lines = Vec::new();
    match request {
        Request::Inject { faults, clear } => {
            fabric.inject(faults.parse(fabric.shape())?, *clear)?
        }
        Request::Report => lines = fabric.report(),
        Request::CheckFired => fabric.check_fired()?,
        Request::Objects => {
            lines.extend((0..fabric.shape().nodes).map(|node| objects_of(fabric, node)))
        }
        Request::StalledQps => lines = fabric.stalled_qps(),
        Request::Sync => {
            output::print(fabric.take_notes());
            output::print(vec![SYNC_LINE.into()]);
            fabric.check_capture()?;
        }
    }
    Ok(lines.into_iter().map(|line| line + "\n").collect())
}

fn objects_of(fabric: &mut Fabric, node: usize) -> String {
    let counts = fabric.hca(node).census();
    let counts = counts.map(|(kind, count)| format!("{kind}={count}"));
    format!("node{node} {}", counts.join(" "))
}
