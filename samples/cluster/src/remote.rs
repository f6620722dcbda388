// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Joins a cluster that a [`crate::server::Server`] runs, in this process or another.

use crate::directory::{Name, State};
use crate::server::{Call, Description, CALLS, JOBS, VERSION};
use crate::{socket::connect, Job, Share, COMMAND_TIMEOUT};
use anyhow::{anyhow, bail, ensure, Context, Result};
use ferro_control::agent::{Message, Spawn};
use ferro_control::Request;
use rustix::event::{poll, PollFd, PollFlags, Timespec};
use std::path::{Path, PathBuf};
use std::{io::BufReader, os::unix::net::UnixStream, sync::Arc, thread, time::Duration};

/// A server replies at once, unless its process has been suspended.
const GREETING_TIMEOUT: Duration = Duration::from_secs(15);

/// A connection to a cluster.
pub struct Remote {
    directory: PathBuf,
    calls: UnixStream,
    /// The cluster as it was when joined.
    pub description: Description,
}

impl Remote {
    /// Joins the user's cluster of that name.
    pub fn join(name: &Name) -> Result<Self> {
        match name.state()? {
            State::Running(directory) => {
                Self::open(&directory).with_context(|| format!("cannot join {name}"))
            }
            State::Absent => bail!("{name} is not up; `ferro up` starts it"),
            State::Crashed(cause) => bail!("{name} has crashed: {cause}"),
        }
    }

    /// Joins the cluster in that directory.
    pub fn open(directory: &Path) -> Result<Self> {
        let calls = connect(&directory.join(CALLS)).map_err(|_| anyhow!("it is still starting"))?;
        calls.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let version = ferro_control::ask(&calls, &Call::Version).context("it does not answer")?;
        ensure!(
            version == VERSION.to_string(),
            "another version of Ferro started it; `ferro down` ends it"
        );
        // Longer than any call waits for a guest.
        calls.set_read_timeout(Some(2 * COMMAND_TIMEOUT))?;
        Ok(Self {
            description: serde_json::from_str(&ferro_control::ask(&calls, &Call::Describe)?)?,
            directory: directory.into(),
            calls,
        })
    }

    fn call(&self, call: Call) -> Result<String> {
        ferro_control::ask(&self.calls, &call).map_err(|error| {
            let mut hang_up = [PollFd::new(&self.calls, PollFlags::RDHUP)];
            match poll(&mut hang_up, Some(&Timespec::default())) {
                Ok(1) => anyhow!("the cluster has ended; `ferro status` says if it crashed"),
                _ => error,
            }
        })
    }

    /// Starts a command on a node, as [`crate::Node::spawn`] does. It is killed if this process ends.
    pub fn spawn(
        &self,
        node: usize,
        spawn: Spawn,
        mut listener: impl FnMut(Message) + Send + 'static,
    ) -> Result<Job> {
        let stream = connect(&self.directory.join(JOBS)).context("the cluster has ended")?;
        let mut messages = BufReader::new(stream.try_clone()?);
        let job = Job {
            stream: Arc::new(stream.into()),
            id: node.try_into()?,
        };
        job.send(Message::Spawn(spawn));
        thread::spawn(move || {
            while let Ok((_, message)) = Message::read(&mut messages) {
                listener(message);
            }
        });
        Ok(job)
    }

    /// As [`crate::Cluster::share`].
    pub fn share(&self, share: &Share) -> Result<()> {
        self.call(Call::Share(share.path().into())).map(drop)
    }

    /// Sends a request to the emulator.
    pub fn ask(&self, request: Request) -> Result<String> {
        self.call(Call::Emulator(request))
    }

    /// Takes some of the lines that have arrived for the user: fired faults, explanations and the
    /// kernels' reports. They are ready to print. There are no more once the result is empty.
    pub fn take_log(&self) -> Vec<String> {
        // The next check reports a cluster that has gone.
        let lines = self.call(Call::TakeLog).unwrap_or_default();
        serde_json::from_str(&lines).unwrap_or_default()
    }

    /// Waits until the log has everything that has happened so far. Fails if the capture has.
    pub fn sync_log(&self) -> Result<()> {
        self.call(Call::SyncLog).map(drop)
    }

    /// As [`crate::Cluster::check_running`].
    pub fn check_running(&self) -> Result<()> {
        self.call(Call::CheckRunning).map(drop)
    }

    /// Fails if a kernel has reported a bug that no earlier client was told of. Unless it `waits`
    /// for each console to catch up, it also works on a guest that no longer responds.
    pub fn check_kernels(&self, waits: bool) -> Result<()> {
        self.call(Call::CheckKernels { waits }).map(drop)
    }

    /// Completes the capture, and has the server end once this client has gone.
    pub fn stop(&self) -> Result<()> {
        self.call(Call::Stop).map(drop)
    }
}
