// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro-agent PORT`: runs in a guest, and starts the jobs that arrive on a virtio-serial port.

mod job;
mod leader;
mod start;
mod system;

use anyhow::{bail, Result};
use ferro_control::agent::Message;
use job::Jobs;
use std::{ffi::OsStr, fs::File, io::BufReader, process::ExitCode};

fn main() -> Result<ExitCode> {
    match &Vec::from_iter(std::env::args_os().skip(1))[..] {
        [port] => serve(port),
        [option, argv @ ..] if option == leader::OPTION => Ok(leader::lead(argv)?.into()),
        _ => bail!("usage: ferro-agent PORT"),
    }
}

fn serve(path: &OsStr) -> Result<ExitCode> {
    let port = File::options().read(true).write(true).open(path)?;
    let mut requests = BufReader::new(port.try_clone()?);
    let (jobs, mut kernel_log) = (Jobs::new(port), system::KernelLog::open()?);
    loop {
        match Message::read(&mut requests)? {
            (id, Message::Spawn(spawn)) => jobs.start(id, &spawn),
            (id, Message::Reseed(seed)) => {
                system::reseed(&seed)?;
                jobs.send(id, Message::Ready);
            }
            (_, Message::SetTime(nanoseconds)) => system::set_time(nanoseconds)?,
            (_, Message::Log(line)) => kernel_log.write(&line)?,
            (id, message) => jobs.control(id, message),
        }
    }
}
