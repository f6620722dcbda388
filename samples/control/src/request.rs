// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The protocol of the emulator's control socket, and of a cluster's: a line of JSON each way.
//!
//! Both ends come from the same build, so there is no version. A guest's serial port outlives its
//! clients, and one that was killed may leave half a request or an unread reply behind. So each
//! message starts with a newline, lines that do not parse are skipped, and a reply repeats the ID
//! of its request.

use crate::fault::Faults;
use anyhow::{anyhow, ensure, Context, Result};
use clap::ValueEnum;
use ferro_topology::picture::Picture;
use serde::{de::DeserializeOwned, Deserialize, Serialize};
use std::io::{BufRead, BufReader, Read, Write};
use std::time::SystemTime;

/// Room for the picture of the largest topology.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The emulator prints this line once all of its sockets listen.
pub const READY_LINE: &str = "ready";
/// The emulator prints this line for [`Request::Sync`].
pub const SYNC_LINE: &str = "synced";

/// A request to the emulator. The reply is lines of text, or an error.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Request {
    /// Injects all of these faults, or none. `clear` first ends those that are active.
    Inject { faults: Faults, clear: bool },
    /// The seed, and how often each fault has fired.
    Report,
    /// Fails if a fault that had to fire has not.
    CheckFired,
    /// How many objects of each kind each HCA holds.
    Objects,
    /// The QPs that have long been waiting for their peers.
    StalledQps,
    /// A picture of the fabric as it is now.
    Draw(PictureFormat),
    /// Zeroes the error counters of every port that has a cable.
    ClearErrors,
    /// On RoCE: the MTU that the network interfaces should have.
    Mtu,
    /// Prints the pending log lines and then [`SYNC_LINE`]. Fails if the capture has.
    Sync,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
pub enum PictureFormat {
    /// For a browser, which shows the details of what is under the pointer
    Svg,
    /// For Graphviz
    #[value(alias = "gv")]
    Dot,
}

impl PictureFormat {
    pub fn render(self, picture: &Picture<'_>) -> String {
        match self {
            Self::Svg => picture.to_svg(),
            Self::Dot => picture.to_dot(),
        }
    }
}

impl Request {
    /// Adds one fault, given as a spec.
    pub fn inject(spec: impl Into<String>) -> Self {
        Self::Inject {
            faults: Faults::from_specs([spec]),
            clear: false,
        }
    }

    /// Ends every fault, and brings the links back up.
    pub fn clear() -> Self {
        Self::Inject {
            faults: Faults::default(),
            clear: true,
        }
    }
}

/// The client's side: sends a request and waits for its reply.
pub fn ask(mut stream: impl Read + Write, request: &impl Serialize) -> Result<String> {
    let id = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64;
    send(&mut stream, id, request)?;
    let mut reader = BufReader::new(stream);
    loop {
        let message = receive::<Result<String, String>>(&mut reader)?;
        let (reply_id, reply) = message.context("the other end hung up")?;
        if reply_id == id {
            return reply.map_err(|reason| anyhow!(reason));
        }
    }
}

/// The server's side: answers requests until the client hangs up.
pub fn serve<R: DeserializeOwned>(
    stream: impl Read + Write,
    mut answer: impl FnMut(R) -> Result<String>,
) -> Result<()> {
    let mut reader = BufReader::new(stream);
    while let Some((id, request)) = receive(&mut reader)? {
        let reply = answer(request).map_err(|error| format!("{error:#}"));
        send(reader.get_mut(), id, &reply)?;
    }
    Ok(())
}

fn send(stream: &mut impl Write, id: u64, body: &impl Serialize) -> Result<()> {
    let line = format!("\n{}\n", serde_json::to_string(&(id, body))?);
    ensure!(
        line.len() <= MAX_MESSAGE_BYTES,
        "a control message may have at most {MAX_MESSAGE_BYTES} bytes"
    );
    Ok(stream.write_all(line.as_bytes())?)
}

/// The next message and its ID, or `None` at the end of the stream.
fn receive<T: DeserializeOwned>(reader: &mut impl BufRead) -> Result<Option<(u64, T)>> {
    loop {
        let mut line = Vec::new();
        let mut bounded = reader.take(MAX_MESSAGE_BYTES as u64);
        if bounded.read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        if let Ok(message) = serde_json::from_slice(&line) {
            return Ok(Some(message));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{os::unix::net::UnixStream, thread};

    #[test]
    fn a_killed_client_does_not_disturb_the_next() {
        let (mut client, server) = UnixStream::pair().unwrap();
        thread::spawn(|| {
            serve(server, |request| match request {
                Request::CheckFired => Err(anyhow!("not\nfired")),
                other => Ok(format!("{other:?}")),
            })
        });
        send(&mut client, 1, &Request::Objects).unwrap();
        client.write_all(b"\n[2,{\"Inj").unwrap();
        assert_eq!(ask(&client, &Request::Report).unwrap(), "Report");
        let error = ask(&client, &Request::CheckFired).unwrap_err();
        assert_eq!(error.to_string(), "not\nfired");
    }
}
