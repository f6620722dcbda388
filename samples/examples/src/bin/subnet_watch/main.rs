// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Subscribes to traps at the subnet administrator, and prints its reports.

mod umad;

use anyhow::{ensure, Context as _, Result};
use clap::Parser;
use std::{
    collections::{BTreeSet, VecDeque},
    fs,
    net::Ipv6Addr,
};
use umad::{Agent, Mad, MAD_BYTES};

const SA_CLASS: u8 = 3;
const SA_VERSION: u8 = 2;
const SET: u8 = 0x02;
const REPORT: u8 = 0x06;
const RESPONSE: u8 = 0x80;
const INFORM_INFO: u16 = 3;

// Offsets in a MAD.
const METHOD: usize = 3;
const STATUS: usize = 4;
const TRANSACTION: usize = 12;
const ATTRIBUTE: usize = 16;
const DATA: usize = 56;

const TIMEOUT_MS: i32 = 2000;
const REPORTS_REMEMBERED: usize = 256;

/// Subscribes to traps at the subnet administrator, and prints a line for each report.
#[derive(Parser)]
#[command(name = "subnet_watch", args_override_self = true)]
struct Args {
    /// The RDMA device [default: the first]
    #[arg(short, long)]
    device: Option<String>,
    /// The device's port
    #[arg(short, long, default_value_t = 1)]
    port: u8,
    /// Unsubscribe and exit after this many reports [default: never]
    #[arg(short, long)]
    count: Option<u64>,
    /// The numbers of the traps
    #[arg(default_values_t = [64, 65, 66, 67, 128])]
    traps: Vec<u16>,
}

/// The InformInfo for one generic trap, of any type and from any LID or producer type.
fn inform_info(trap: u16, subscribe: bool) -> [u8; 36] {
    let mut info = [0; 36];
    info[16..18].fill(0xff);
    (info[22], info[23]) = (1, subscribe.into());
    info[24..26].fill(0xff);
    info[26..28].copy_from_slice(&trap.to_be_bytes());
    // Reports go to QP 1, with a response time of 4.096 us * 2^19.
    (info[30], info[31]) = (1, 19);
    info[33..].fill(0xff);
    info
}

fn be16(bytes: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes([bytes[offset], bytes[offset + 1]])
}

fn describe(notice: &[u8]) -> String {
    let (trap, issuer) = (be16(notice, 4), be16(notice, 6));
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
    sm_lid_file: String,
    transactions: u32,
    /// Reports may arrive while a response is awaited.
    reports: VecDeque<String>,
    /// Recent reports, to recognize those that the SA resends when our ReportResp is late.
    seen: VecDeque<Mad>,
}

impl Subscriber {
    /// Read each time, because the master SM may change.
    fn sm_lid(&self) -> Result<u16> {
        let text = fs::read_to_string(&self.sm_lid_file)?;
        let lid = u16::from_str_radix(text.trim().trim_start_matches("0x"), 16)?;
        ensure!(lid != 0, "the port has no subnet manager");
        Ok(lid)
    }

    /// Returns a response MAD, or queues and acknowledges a report.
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
        self.agent.send(self.sm_lid()?, mad, 0)?;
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
        self.agent.send(self.sm_lid()?, request, TIMEOUT_MS)?;
        let response = loop {
            if let Some(response) = self.receive()? {
                break response;
            }
        };
        let (status, echo) = (be16(&response, STATUS), &response[DATA..][..info.len()]);
        ensure!(
            status == 0,
            "the administrator refused: status {status:#06x}"
        );
        ensure!(echo == info, "sent {info:02x?}, but got {echo:02x?}");
        Ok(())
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let first = ferro_verbs::device_names()?.into_iter().next();
    let (device, port) = (args.device.or(first).unwrap_or_default(), args.port);
    let traps = BTreeSet::from_iter(args.traps);
    let sm_lid_file = format!("/sys/class/infiniband/{device}/ports/{port}/sm_lid");
    ensure!(
        fs::exists(&sm_lid_file)?,
        "there is no port {port} on a device {device:?}"
    );
    let mut subscriber = Subscriber {
        agent: Agent::open(&device, port, SA_CLASS, SA_VERSION, REPORT).with_context(|| {
            format!("cannot take reports on port {port} of {device:?}, which only one program may")
        })?,
        sm_lid_file,
        transactions: 0,
        reports: VecDeque::new(),
        seen: VecDeque::new(),
    };
    for &trap in &traps {
        let result = subscriber.set(trap, true);
        result.with_context(|| format!("cannot subscribe to trap {trap}"))?;
    }
    println!("subscribed");
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        println!("{}", subscriber.next_report()?);
    }
    for &trap in &traps {
        let result = subscriber.set(trap, false);
        result.with_context(|| format!("cannot unsubscribe from trap {trap}"))?;
    }
    Ok(())
}
