// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The host's end of the connection to a guest's agent.

use anyhow::{ensure, Context, Result};
use ferro_control::agent::{Message, Spawn};
use std::collections::HashMap;
use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

type Listener = Box<dyn FnMut(Message) + Send>;

pub struct Link {
    stream: Mutex<UnixStream>,
    next_job: AtomicU32,
    /// `None` once the guest has gone.
    listeners: Mutex<Option<HashMap<u32, Listener>>>,
}

/// A command that was started in a guest.
#[derive(Clone)]
pub struct Job {
    link: Arc<Link>,
    id: u32,
}

impl Link {
    /// Waits up to `limit` for the agent to start.
    pub fn open(stream: UnixStream, limit: Duration) -> Result<Arc<Self>> {
        let mut replies = BufReader::new(stream.try_clone()?);
        stream.set_read_timeout(Some(limit))?;
        let (_, greeting) = Message::read(&mut replies)?;
        ensure!(greeting == Message::Ready, "the agent sent {greeting:?}");
        stream.set_read_timeout(None)?;

        let link = Arc::new(Self {
            stream: Mutex::new(stream),
            next_job: AtomicU32::new(1),
            listeners: Mutex::new(Some(HashMap::new())),
        });
        let shared = link.clone();
        thread::spawn(move || {
            while let Ok((job, message)) = Message::read(&mut replies) {
                shared.deliver(job, message);
            }
            shared.listeners.lock().unwrap().take();
        });
        Ok(link)
    }

    fn deliver(&self, job: u32, message: Message) {
        let mut listeners = self.listeners.lock().unwrap();
        let Some(listeners) = listeners.as_mut() else {
            return;
        };
        let last = matches!(message, Message::Exit(_));
        if let Some(listener) = listeners.get_mut(&job) {
            listener(message);
        }
        if last {
            listeners.remove(&job);
        }
    }

    /// Starts a job. `listener` gets its messages, and is dropped after the last or with the guest.
    /// While it blocks, so does the guest's output.
    pub fn spawn(self: &Arc<Self>, spawn: Spawn, listener: Listener) -> Result<Job> {
        let id = self.next_job.fetch_add(1, Ordering::Relaxed);
        self.listeners
            .lock()
            .unwrap()
            .as_mut()
            .context("the guest has gone")?
            .insert(id, listener);
        let job = Job {
            link: self.clone(),
            id,
        };
        job.send(Message::Spawn(spawn));
        Ok(job)
    }
}

impl Job {
    pub fn send(&self, message: Message) {
        // A guest that has gone shows in the listener being dropped.
        let _ = message.write(self.id, &mut *self.link.stream.lock().unwrap());
    }
}
