// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The control socket, through which faults change while guests run.
//!
//! Each connection has a thread, so that no client can hold up the fabric. The requests themselves
//! are carried out by the main thread.

use anyhow::Result;
use ferro_control::Request;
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

    pub(super) fn answer_calls(&self, mut answer: impl FnMut(&Request) -> Result<String>) {
        // This cannot fail: the eventfd is readable, and only this thread reads it.
        _ = rustix::io::read(&*self.eventfd, &mut [0; 8]);
        for (request, reply) in self.calls.try_iter() {
            _ = reply.send(answer(&request));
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
