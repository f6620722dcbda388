// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The host's end of the connection to a guest's agent.

use anyhow::{ensure, Result};
use ferro_control::agent::{Message, Spawn};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::{collections::HashMap, io::BufReader, os::unix::net::UnixStream, thread, time::Duration};

type Listener = Box<dyn FnMut(Message) + Send>;

pub struct Agent {
    stream: Mutex<UnixStream>,
    next_job: AtomicU32,
    /// `None` once the connection has closed.
    listeners: Mutex<Option<HashMap<u32, Listener>>>,
}

/// A command that [`crate::Node::spawn`] has started.
#[derive(Clone)]
pub struct Job {
    agent: Arc<Agent>,
    id: u32,
}

impl Agent {
    /// Waits up to `timeout` for the agent to start.
    pub fn open(stream: UnixStream, timeout: Duration) -> Result<Arc<Self>> {
        let mut replies = BufReader::new(stream.try_clone()?);
        stream.set_read_timeout(Some(timeout))?;
        let (_, first) = Message::read(&mut replies)?;
        ensure!(first == Message::Ready, "the agent sent {first:?}");
        stream.set_read_timeout(None)?;

        let agent = Arc::new(Self {
            stream: Mutex::new(stream),
            next_job: AtomicU32::new(1),
            listeners: Mutex::new(Some(HashMap::new())),
        });
        let shared = agent.clone();
        thread::spawn(move || {
            while let Ok((job, message)) = Message::read(&mut replies) {
                shared.deliver(job, message);
            }
            shared.listeners.lock().unwrap().take();
        });
        Ok(agent)
    }

    fn deliver(&self, job: u32, message: Message) -> Option<()> {
        let mut listeners = self.listeners.lock().unwrap();
        match message {
            Message::Exit(_) => listeners.as_mut()?.remove(&job)?(message),
            _ => listeners.as_mut()?.get_mut(&job)?(message),
        }
        Some(())
    }

    /// Starts a job, unless the connection has closed. `listener` gets its messages, and is
    /// dropped after the exit or when the connection closes.
    pub fn spawn(self: &Arc<Self>, spawn: Spawn, listener: Listener) -> Option<Job> {
        let (agent, id) = (self.clone(), self.next_job.fetch_add(1, Ordering::Relaxed));
        (self.listeners.lock().unwrap().as_mut()?).insert(id, listener);
        let job = Job { agent, id };
        job.send(Message::Spawn(spawn));
        Some(job)
    }
}

impl Job {
    /// Sends input, a terminal size or a kill request to the command.
    pub fn send(&self, message: Message) {
        // If the guest has gone, the job's owner learns of it when its listener is dropped.
        let _ = message.write(self.id, &mut *self.agent.stream.lock().unwrap());
    }
}
