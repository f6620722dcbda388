// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Counts of every resource that a verb could leak, in the device, the kernel and this process.

use anyhow::{ensure, Context, Result};
use ferro_control::{GuestPort, Request};
use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fs::{self, File},
    io::{self, Read, Write},
    iter,
    os::fd::FromRawFd,
};

/// `RDMA_NLDEV_CMD_RES_GET`, of the client `RDMA_NL_NLDEV`.
const GET_RESOURCES: u16 = (5 << 10) + 9;
/// `RDMA_NLDEV_ATTR_RES_SUMMARY`. Its entries have a name and a count each.
const SUMMARY: u16 = 15;
const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();

/// Counts by names such as `device qps` and `kernel qp`.
#[derive(Clone, Debug, Default)]
pub struct Counts(BTreeMap<String, u64>);

impl Counts {
    pub fn of(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// Leaves out the counts whose names have this prefix.
    pub fn without(mut self, prefix: &str) -> Self {
        self.0.retain(|name, _| !name.starts_with(prefix));
        self
    }

    pub fn must_equal(&self, before: &Self) -> Result<()> {
        let names: BTreeSet<_> = self.0.keys().chain(before.0.keys()).collect();
        let changed: Vec<_> = (names.into_iter())
            .filter(|name| self.of(name) != before.of(name))
            .map(|name| format!("{name} from {} to {}", before.of(name), self.of(name)))
            .collect();
        ensure!(changed.is_empty(), "counts went: {}", changed.join(", "));
        Ok(())
    }
}

/// Reads the counts. It needs root, and holds the guest's only control port to the emulator.
pub struct ResourceCounter {
    pub emulator: GuestPort,
    pub node: usize,
    netlink: File,
}

impl ResourceCounter {
    pub fn new() -> Result<Self> {
        let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC;
        // SAFETY: `socket` takes no pointer.
        let socket = unsafe { libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_RDMA) };
        ensure!(socket >= 0, "netlink: {}", io::Error::last_os_error());
        Ok(Self {
            // SAFETY: `socket` has just returned this descriptor, so nothing else owns it.
            netlink: unsafe { File::from_raw_fd(socket) },
            emulator: GuestPort::open()?,
            node: env::var("FERRO_NODE").context("FERRO_NODE")?.parse()?,
        })
    }

    pub fn snapshot(&self) -> Result<Counts> {
        let mut counts = Counts::default();
        self.count_in_device(&mut counts)?;
        self.count_in_kernel(&mut counts)?;
        let files = fs::read_dir("/proc/self/fd")?.count();
        counts.0.insert("open files".into(), files as u64);
        counts.0.insert("pinned bytes".into(), pinned_bytes()?);
        Ok(counts)
    }

    fn count_in_device(&self, counts: &mut Counts) -> Result<()> {
        let text = self.emulator.ask(&Request::Objects)?;
        let line = text.lines().nth(self.node).context("no such node")?;
        for (kind, count) in line.split(' ').filter_map(|word| word.split_once('=')) {
            counts.0.insert(format!("device {kind}"), count.parse()?);
        }
        Ok(())
    }

    /// The counts of `rdma resource`, read over netlink because that program starts too slowly.
    fn count_in_kernel(&self, counts: &mut Counts) -> Result<()> {
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
        let request = [
            &(HEADER_BYTES as u32).to_ne_bytes()[..],
            &GET_RESOURCES.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
        ];
        (&self.netlink).write_all(&request.concat())?;
        let mut buffer = [0; 4096];
        loop {
            let length = (&self.netlink).read(&mut buffer)?;
            let mut rest = &buffer[..length];
            while let Some(&length) = rest.first_chunk() {
                let message;
                (message, rest) = rest.split_at(u32::from_ne_bytes(length) as usize);
                let kind = u16::from_ne_bytes([message[4], message[5]]);
                if kind == libc::NLMSG_DONE as u16 {
                    return Ok(());
                }
                ensure!(kind == GET_RESOURCES, "netlink answered {message:?}");
                add_summary(&message[HEADER_BYTES..], counts).context("no resource summary")?;
            }
        }
    }
}

fn add_summary(message: &[u8], counts: &mut Counts) -> Option<()> {
    let (_, summary) = attributes(message).find(|&(kind, _)| kind == SUMMARY)?;
    for (_, entry) in attributes(summary) {
        // Type 0 is padding.
        let mut fields = attributes(entry).filter(|&(kind, _)| kind != 0);
        let name = String::from_utf8_lossy(fields.next()?.1.strip_suffix(&[0])?);
        let count = u64::from_ne_bytes(fields.next()?.1.try_into().ok()?);
        *counts.0.entry(format!("kernel {name}")).or_default() += count;
    }
    Some(())
}

/// The types and contents of netlink attributes.
fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let content = bytes.get(4..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        let kind = u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16;
        Some((kind, content))
    })
}

/// This process's `VmPin`.
pub fn pinned_bytes() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let mut words = status.split_whitespace();
    let kibibytes = words.find(|&word| word == "VmPin:").and(words.next());
    Ok(kibibytes.context("no VmPin")?.parse::<u64>()? * 1024)
}
