// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The host's end of the connection to a guest's agent.

use anyhow::{ensure, Result};
use ferro_control::agent::{Message, Spawn};
use rustix::rand::{getrandom, GetRandomFlags};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{mpsc, Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{collections::HashMap, io::BufReader, os::unix::net::UnixStream, thread};

pub struct Agent {
    /// Carries the messages that are for no job.
    guest: Job,
    next_job: AtomicU32,
    /// `None` once the connection has closed.
    jobs: Mutex<Option<HashMap<u32, mpsc::Sender<Message>>>>,
}

/// A command that has been started in a guest.
#[derive(Clone)]
pub struct Job {
    pub(crate) stream: Arc<Mutex<UnixStream>>,
    pub(crate) id: u32,
}

impl Agent {
    /// Gives the guest its own randomness, and waits up to `timeout` for the agent to reply.
    pub fn open(stream: UnixStream, timeout: Duration) -> Result<Arc<Self>> {
        let mut replies = BufReader::new(stream.try_clone()?);
        let guest = Job {
            stream: Arc::new(stream.into()),
            id: 0,
        };
        let mut seed = [0; 32];
        getrandom(&mut seed, GetRandomFlags::empty())?;
        guest.send(Message::Reseed(seed));
        replies.get_ref().set_read_timeout(Some(timeout))?;
        let (_, first) = Message::read(&mut replies)?;
        ensure!(first == Message::Ready, "the agent sent {first:?}");
        replies.get_ref().set_read_timeout(None)?;

        let agent = Arc::new(Self {
            guest,
            next_job: AtomicU32::new(1),
            jobs: Mutex::new(Some(HashMap::new())),
        });
        let shared = agent.clone();
        thread::spawn(move || {
            while let Ok((job, message)) = Message::read(&mut replies) {
                shared.deliver(job, message);
            }
            shared.jobs.lock().unwrap().take();
        });
        Ok(agent)
    }

    fn deliver(&self, job: u32, message: Message) -> Option<()> {
        let mut jobs = self.jobs.lock().unwrap();
        match message {
            Message::Exit(_) => jobs.as_mut()?.remove(&job)?.send(message).ok(),
            _ => jobs.as_mut()?.get(&job)?.send(message).ok(),
        }
    }

    /// Sets the guest's clock to the host's.
    pub fn set_time(&self) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.guest.send(Message::SetTime(now.as_nanos() as u64));
    }

    /// Has the guest's kernel log a line.
    pub fn log(&self, line: String) {
        self.guest.send(Message::Log(line.into()));
    }

    /// Starts a job, unless the connection has closed. `listener` gets its messages on a thread of
    /// its own, and is dropped after the exit or when the connection closes.
    pub fn spawn(
        &self,
        spawn: Spawn,
        mut listener: impl FnMut(Message) + Send + 'static,
    ) -> Option<Job> {
        let id = self.next_job.fetch_add(1, Ordering::Relaxed);
        let (sender, messages) = mpsc::channel();
        (self.jobs.lock().unwrap().as_mut()?).insert(id, sender);
        let job = Job {
            id,
            ..self.guest.clone()
        };
        job.send(Message::Spawn(spawn));
        let acknowledger = job.clone();
        thread::spawn(move || {
            for message in messages {
                let is_output = matches!(message, Message::Stdout(_) | Message::Stderr(_));
                listener(message);
                if is_output {
                    acknowledger.send(Message::OutputTaken);
                }
            }
        });
        Some(job)
    }
}

impl Job {
    /// Sends input, a terminal size or a kill request to the command.
    pub fn send(&self, message: Message) {
        // If the guest has gone, the job's owner learns of it when its listener is dropped.
        let _ = message.write(self.id, &mut *self.stream.lock().unwrap());
    }
}
