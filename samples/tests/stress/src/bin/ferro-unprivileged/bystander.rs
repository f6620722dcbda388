// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Another user of the same device, which must be unaffected. The cases know its keys and QPNs.

use crate::raw::{RawContext, RawQp};
use anyhow::{bail, ensure, Result};
use ferro_abi::{completion::Queue, ring::Word};
use ferro_stress::loopback::{ensure_same_bytes, ALL_ACCESS};
use ferro_verbs::{Memory, Mr, Qp, QpAttr, QpType, State, PAGE};
use std::{thread, time::Duration};

const CANARY: [u8; 8] = *b"~canary~";
pub const PRIVILEGED_QKEY: u32 = 0x8001_0002;
/// The pause between rounds, which leaves a guest's only CPU mostly to the case.
const PAUSE: Duration = Duration::from_millis(20);

pub fn ensure_no_canary(memory: &Memory) -> Result<()> {
    let found = memory.to_vec().windows(8).any(|bytes| bytes == CANARY);
    ensure!(!found, "the bystander's memory has been read");
    Ok(())
}

#[derive(Clone, Copy)]
pub struct BystanderIds {
    /// A page that `key` gives full access to.
    pub address: u64,
    pub key: u32,
    /// A QP with a WQE posted, whose doorbell has not been rung.
    pub parked_qpn: u32,
    /// A UD QP with [`PRIVILEGED_QKEY`], and a receive request into that page.
    pub datagram_qpn: u32,
}

impl BystanderIds {
    pub fn to_text(self) -> String {
        let (parked, datagram) = (self.parked_qpn, self.datagram_qpn);
        format!("{},{},{parked},{datagram}", self.address, self.key)
    }

    pub fn parse(text: &str) -> Result<Self> {
        let [address, key, parked, datagram] = Vec::from_iter(text.split(','))[..] else {
            bail!("{text:?} is not four numbers");
        };
        Ok(Self {
            address: address.parse()?,
            key: key.parse()?,
            parked_qpn: parked.parse()?,
            datagram_qpn: datagram.parse()?,
        })
    }
}

pub struct Bystander {
    raw: RawContext,
    canaries: Mr,
    busy: Qp,
    parked: (RawQp, RawQp),
    datagram: Qp,
}

impl Bystander {
    pub fn new() -> Result<Self> {
        let raw = RawContext::new()?;
        let loopback = &raw.loopback;
        let canaries = loopback.pd.register(&Memory::new(PAGE)?, ALL_ACCESS)?;
        canaries.write(0, &CANARY.repeat(PAGE / 8));

        let datagram = loopback.pd.create_qp(loopback.init(QpType::UD))?;
        let attr = QpAttr {
            qkey: PRIVILEGED_QKEY,
            ..loopback.towards(&datagram)
        };
        datagram.bring_up(attr, State::RTS)?;
        datagram.post_recv(&[ferro_verbs::RecvWr::new(1, canaries.sge(0, PAGE))])?;

        let parked = raw.pair(QpType::RC, false)?;
        // Once this command returns, the device has made its first scan of the new QPs' rings.
        parked.0.qp.query()?;
        parked.1.receives.post(&raw.plain_receive());
        parked.0.sends.post(&raw.plain_send());
        Ok(Self {
            busy: loopback.self_connected_qp(QpType::RC)?,
            raw,
            canaries,
            parked,
            datagram,
        })
    }

    pub fn ids(&self) -> BystanderIds {
        BystanderIds {
            address: self.canaries.address(),
            key: self.canaries.lkey(),
            parked_qpn: self.parked.0.qp.number(),
            datagram_qpn: self.datagram.number(),
        }
    }

    /// Runs checked traffic until `probe` returns a value, and one round more. Also returns the
    /// rounds.
    pub fn work_until<T>(&self, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<(T, u32)> {
        let mut rounds = 0;
        loop {
            let answer = probe()?;
            self.round()?;
            rounds += 1;
            if let Some(answer) = answer {
                return Ok((answer, rounds));
            }
            thread::sleep(PAUSE);
        }
    }

    fn round(&self) -> Result<()> {
        let (loopback, canaries) = (&self.raw.loopback, CANARY.repeat(PAGE / 8));
        loopback.echo(&self.busy, None)?;
        ensure_same_bytes(&self.canaries.to_vec(), &canaries)?;
        // The key still works, so nobody has invalidated or rebound it.
        ensure_same_bytes(
            &loopback.read_page(&self.busy, self.canaries.at(0))?,
            &canaries,
        )?;
        let taken = self.parked.0.sends.load(Word::DeviceIndex);
        ensure!(taken == 0, "another context has rung for its QP");
        if let Some(event) = loopback.context.next_event(Duration::ZERO)? {
            bail!("it got {:?}", event.kind());
        }
        Ok(())
    }

    /// Shows that the parked WQE needed only its own context's doorbell.
    pub fn finish(self) -> Result<()> {
        self.raw.doorbell.ring(self.parked.0.qp.number());
        let completion = self.parked.0.completion(Queue::Send)?;
        ensure!(completion.status == 0, "{completion:?}");
        Ok(())
    }
}
