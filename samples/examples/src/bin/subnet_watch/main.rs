// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Subscribes to traps at the subnet administrator, and prints its reports.

mod umad;

use anyhow::{ensure, Context as _, Result};
use lexopt::prelude::*;
use std::{collections::VecDeque, fs, net::Ipv6Addr, process};
use umad::{Agent, Mad, MAD_BYTES};

const USAGE: &str = "\
Usage: subnet_watch [OPTIONS] [TRAP...]

Subscribes to each TRAP (default: 64 65 66 67 128), and prints a line for each report.

  -d, --device NAME  the RDMA device (default: the first)
  -p, --port N       its port (default: 1)
  -c, --count N      unsubscribe and exit after N reports (default: never)";

const SA_CLASS: u8 = 3;
const SA_VERSION: u8 = 2;
const SET: u8 = 0x02;
const REPORT: u8 = 0x06;
const RESPONSE: u8 = 0x80;
const INFORM_INFO: u16 = 3;

// Offsets in a datagram.
const METHOD: usize = 3;
const STATUS: usize = 4;
const TRANSACTION: usize = 12;
const ATTRIBUTE: usize = 16;
const DATA: usize = 56;

const TIMEOUT_MS: i32 = 2000;
const REPORTS_REMEMBERED: usize = 256;

struct Args {
    device: String,
    port: u8,
    count: u64,
    traps: Vec<u16>,
}

fn arguments() -> Result<Args> {
    let mut args = Args {
        device: ferro_verbs::device_names()?
            .into_iter()
            .next()
            .unwrap_or_default(),
        port: 1,
        count: u64::MAX,
        traps: Vec::new(),
    };
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Short('d') | Long("device") => args.device = parser.value()?.string()?,
            Short('p') | Long("port") => args.port = parser.value()?.parse()?,
            Short('c') | Long("count") => args.count = parser.value()?.parse()?,
            Short('h') | Long("help") => {
                println!("{USAGE}");
                process::exit(0);
            }
            Value(trap) => args.traps.push(trap.parse()?),
            _ => return Err(argument.unexpected().into()),
        }
    }
    if args.traps.is_empty() {
        args.traps = vec![64, 65, 66, 67, 128];
    }
    args.traps.sort_unstable();
    args.traps.dedup();
    Ok(args)
}

/// Asks for one generic trap, of any type and from any LID or kind of producer.
fn inform_info(trap: u16, subscribe: bool) -> [u8; 36] {
    let mut info = [0; 36];
    info[16..18].fill(0xff);
    (info[22], info[23]) = (1, subscribe.into());
    info[24..26].fill(0xff);
    info[26..28].copy_from_slice(&trap.to_be_bytes());
    // QP 1 takes the reports, and answers within 4.096 us times two to the 19th.
    (info[30], info[31]) = (1, 19);
    info[33..].fill(0xff);
    info
}

fn word(bytes: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes([bytes[offset], bytes[offset + 1]])
}

fn describe(notice: &[u8]) -> String {
    let (trap, issuer) = (word(notice, 4), word(notice, 6));
    let gid = Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|i| notice[16 + i]));
    let meaning = match trap {
        64 => format!("port {gid} is in service"),
        65 => format!("port {gid} is out of service"),
        66 => format!("group {gid} was created"),
        67 => format!("group {gid} was deleted"),
        128 => "a link of the switch changed state".into(),
        _ => format!("details {:02x?}", &notice[10..64]),
    };
    format!("trap {trap} from LID {issuer}: {meaning}")
}

struct Subscriber {
    agent: Agent,
    manager_lid_file: String,
    transactions: u32,
    /// Reports may arrive while a response is awaited.
    reports: VecDeque<String>,
    /// The latest reports. One is sent again if its acknowledgement is late.
    seen: VecDeque<Mad>,
}

impl Subscriber {
    /// The manager may change at any time.
    fn manager_lid(&self) -> Result<u16> {
        let text = fs::read_to_string(&self.manager_lid_file)?;
        let lid = u16::from_str_radix(text.trim().trim_start_matches("0x"), 16)?;
        ensure!(lid != 0, "the port has no subnet manager");
        Ok(lid)
    }

    /// Returns a response, or keeps and acknowledges a report.
    fn receive(&mut self) -> Result<Option<Mad>> {
        let mut mad = self.agent.receive()?;
        if mad[METHOD] != REPORT {
            return Ok(Some(mad));
        }
        if !self.seen.contains(&mad) {
            self.reports.push_back(describe(&mad[DATA..]));
            self.seen.push_front(mad);
            self.seen.truncate(REPORTS_REMEMBERED);
        }
        mad[METHOD] |= RESPONSE;
        self.agent.send(self.manager_lid()?, mad, 0)?;
        Ok(None)
    }

    fn next_report(&mut self) -> Result<String> {
        loop {
            if let Some(report) = self.reports.pop_front() {
                return Ok(report);
            }
            self.receive()?;
        }
    }

    fn set(&mut self, trap: u16, subscribe: bool) -> Result<()> {
        let info = inform_info(trap, subscribe);
        let mut request = [0; MAD_BYTES];
        self.transactions += 1;
        request[..4].copy_from_slice(&[1, SA_CLASS, SA_VERSION, SET]);
        request[TRANSACTION..][..4].copy_from_slice(&self.transactions.to_be_bytes());
        request[ATTRIBUTE..][..2].copy_from_slice(&INFORM_INFO.to_be_bytes());
        request[DATA..][..info.len()].copy_from_slice(&info);
        self.agent.send(self.manager_lid()?, request, TIMEOUT_MS)?;
        let response = loop {
            if let Some(response) = self.receive()? {
                break response;
            }
        };
        let (status, echo) = (word(&response, STATUS), &response[DATA..][..info.len()]);
        ensure!(
            status == 0,
            "the administrator refused: status {status:#06x}"
        );
        ensure!(echo == info, "sent {info:02x?}, but got {echo:02x?}");
        Ok(())
    }
}

fn main() -> Result<()> {
    let Args {
        device,
        port,
        count,
        traps,
    } = arguments()?;
    let manager_lid_file = format!("/sys/class/infiniband/{device}/ports/{port}/sm_lid");
    ensure!(
        fs::exists(&manager_lid_file)?,
        "there is no port {port} on a device {device:?}"
    );
    let mut subscriber = Subscriber {
        agent: Agent::open(&device, port, SA_CLASS, SA_VERSION, REPORT).with_context(|| {
            format!("cannot take reports on port {port} of {device:?}, which only one program may")
        })?,
        manager_lid_file,
        transactions: 0,
        reports: VecDeque::new(),
        seen: VecDeque::new(),
    };
    for &trap in &traps {
        let outcome = subscriber.set(trap, true);
        outcome.with_context(|| format!("cannot subscribe to trap {trap}"))?;
    }
    println!("subscribed");
    for _ in 0..count {
        println!("{}", subscriber.next_report()?);
    }
    for &trap in &traps {
        let outcome = subscriber.set(trap, false);
        outcome.with_context(|| format!("cannot unsubscribe from trap {trap}"))?;
    }
    Ok(())
}
