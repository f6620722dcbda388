// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Another user of the same device, whose keys and numbers are known to all.

use crate::raw::{End, User};
use anyhow::{bail, ensure, Result};
use ferro_abi::{completion::Queue, ring::Word};
use ferro_stress::loopback::{same_bytes, ALL_RIGHTS};
use ferro_verbs::{Memory, Mr, Qp, QpAttr, QpType, State, PAGE};
use std::{thread, time::Duration};

const CANARY: [u8; 8] = *b"~canary~";
pub const PRIVILEGED_QKEY: u32 = 0x8001_0002;
/// Leaves the only CPU of a guest to the case for most of the time.
const PAUSE: Duration = Duration::from_millis(20);

pub fn has_no_canary(memory: &Memory) -> Result<()> {
    let found = memory.to_vec().windows(8).any(|bytes| bytes == CANARY);
    ensure!(!found, "the bystander's memory has been read");
    Ok(())
}

#[derive(Clone, Copy)]
pub struct Secrets {
    /// A page that its key opens to everything.
    pub address: u64,
    pub key: u32,
    /// A QP with a request that waits for its doorbell.
    pub parked_qpn: u32,
    /// A UD QP with [`PRIVILEGED_QKEY`], and a receive request into that page.
    pub datagram_qpn: u32,
}

impl Secrets {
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
    user: User,
    canaries: Mr,
    busy: Qp,
    parked: (End, End),
    datagram: Qp,
}

impl Bystander {
    pub fn new() -> Result<Self> {
        let user = User::new()?;
        let rig = &user.rig;
        let canaries = rig.pd.register(&Memory::new(PAGE)?, ALL_RIGHTS)?;
        canaries.write(0, &CANARY.repeat(PAGE / 8));

        let datagram = rig.pd.create_qp(rig.init(QpType::UD))?;
        let attr = QpAttr {
            qkey: PRIVILEGED_QKEY,
            ..rig.towards(&datagram)
        };
        datagram.bring_up(attr, State::RTS)?;
        datagram.post_recv(&[ferro_verbs::RecvWr::new(1, canaries.sge(0, PAGE))])?;

        let parked = user.pair(QpType::RC, false)?;
        // After this command the device has had its look at the new QPs' rings.
        parked.0.qp.query()?;
        parked.1.receives.post(&user.plain_receive());
        parked.0.sends.post(&user.plain_send());
        Ok(Self {
            busy: rig.looped_qp(QpType::RC)?,
            user,
            canaries,
            parked,
            datagram,
        })
    }

    pub fn secrets(&self) -> Secrets {
        Secrets {
            address: self.canaries.address(),
            key: self.canaries.lkey(),
            parked_qpn: self.parked.0.qp.number(),
            datagram_qpn: self.datagram.number(),
        }
    }

    /// Does rounds of checked traffic until there is an answer, and one more. Counts them.
    pub fn work_until<T>(&self, mut ask: impl FnMut() -> Result<Option<T>>) -> Result<(T, u32)> {
        let mut rounds = 0;
        loop {
            let answer = ask()?;
            self.round()?;
            rounds += 1;
            if let Some(answer) = answer {
                return Ok((answer, rounds));
            }
            thread::sleep(PAUSE);
        }
    }

    fn round(&self) -> Result<()> {
        let (rig, canaries) = (&self.user.rig, CANARY.repeat(PAGE / 8));
        rig.echo(&self.busy, None)?;
        same_bytes(&self.canaries.to_vec(), &canaries)?;
        // The key still works, so nobody has invalidated or rebound it.
        same_bytes(&rig.read_page(&self.busy, self.canaries.at(0))?, &canaries)?;
        let taken = self.parked.0.sends.load(Word::DeviceIndex);
        ensure!(taken == 0, "another context has rung for its QP");
        if let Some(event) = rig.context.next_event(Duration::ZERO)? {
            bail!("it got {:?}", event.kind());
        }
        Ok(())
    }

    /// Shows that the parked request lacked nothing but the right doorbell.
    pub fn finish(self) -> Result<()> {
        self.user.doorbell.ring(self.parked.0.qp.number());
        let completion = self.parked.0.completion(Queue::Send)?;
        ensure!(completion.status == 0, "{completion:?}");
        Ok(())
    }
}
