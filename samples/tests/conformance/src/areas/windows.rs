// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Memory windows of both types, and invalidation.

use super::prelude::*;

tests! {
    type_1_opens_its_range: RELIABLE,
    type_2_opens_its_range,
    unbound_opens_nothing,
    type_1_rebind_and_unbind,
    type_2_local_invalidate,
    type_2_send_with_invalidate,
    send_with_invalidate_is_refused: UC,
    type_2_belongs_to_its_qp,
    type_2_zero_based,
    type_2_bound_twice,
    bad_binds,
    bad_invalidations,
    deallocation_closes,
    region_under_a_window,
}

const START: usize = 100;
const LEN: usize = 5000;
const BINDABLE: Access = Access::LOCAL_WRITE.union(Access::MW_BIND);

/// A QP pair, and an MW for an MR that has no remote access of its own.
struct MwFixture {
    mw: Mw,
    kind: MwType,
    region: Mr,
    pair: QpPair,
}

impl MwFixture {
    fn new(dev: &Device, kind: MwType) -> Result<Self> {
        dev.require_cap(DeviceCaps::MEM_WINDOW)?;
        if kind == MwType::TYPE_2 {
            dev.require_cap(DeviceCaps::MEM_WINDOW_TYPE_2B)?;
        }
        Ok(Self {
            mw: dev.pd.alloc_mw(kind)?,
            kind,
            region: dev.region(2 * PAGE, BINDABLE)?,
            pair: dev.pair()?,
        })
    }

    /// The QP that binds: the responder, unless that is an XRC target, which has no SQ.
    fn binder(&self) -> (&Qp, &Cq, &Destination) {
        match self.pair.to {
            Destination::Srq(_) => (&self.pair.requester, &self.pair.send_cq, &self.pair.to),
            _ => (&self.pair.responder, &self.pair.recv_cq, &self.pair.to),
        }
    }

    fn binding(&self, access: Access) -> Binding<'_> {
        Binding {
            mr: &self.region,
            offset: START,
            len: LEN,
            access,
        }
    }

    /// Binds, expecting `status`, and returns the remote address of the MW's first byte.
    #[track_caller]
    fn bind_as(&self, binding: Binding<'_>, status: Status) -> Remote {
        let (qp, cq, to) = self.binder();
        let mut rkey = self.mw.rkey() ^ 0x5a;
        if self.kind == MwType::TYPE_1 {
            qp.bind(7, &self.mw, binding).unwrap();
            rkey = self.mw.rkey();
        } else {
            let bind = Op::Bind {
                mw: &self.mw,
                rkey,
                binding,
            };
            qp.post_send(&[SendWr::new(bind, vec![], to).id(7)])
                .unwrap();
        }
        let wc = expect(cq, 7, status);
        if status == Status::SUCCESS {
            assert_eq!(wc.opcode, Opcode::BIND_MW);
            self.mw.set_rkey(rkey);
        }
        Remote {
            rkey,
            ..binding.mr.at(binding.offset)
        }
    }

    #[track_caller]
    fn bind(&self) -> Remote {
        self.bind_as(self.binding(Access::REMOTE_WRITE), Status::SUCCESS)
    }

    /// Expects a write through `at` to fill the window's range and nothing else.
    #[track_caller]
    fn expect_open(&self, at: Remote) {
        let mut expected = self.region.to_vec();
        let seed = self.region.read_u64(START);
        pattern::fill(&mut expected[START..][..LEN], seed);
        self.pair.local.write(0, &expected[START..][..LEN]);
        self.pair
            .post_and_expect(Op::Write(at), self.pair.local.sge(0, LEN), Status::SUCCESS);
        self.pair.sync_responder();
        assert_same_bytes(&self.region.to_vec(), &expected);
    }

    #[track_caller]
    fn expect_closed(&self, at: Remote) {
        expect_closed(&self.pair, &self.region, at);
    }
}

/// Expects a write through `at` to be rejected, which fails a reliable connection.
#[track_caller]
fn expect_closed(pair: &QpPair, memory: &Memory, at: Remote) {
    let before = memory.to_vec();
    pair.local.write(0, &pattern::bytes(8, 99));
    if pair.requester.kind() == QpType::UC {
        pair.post_and_expect(Op::Write(at), pair.local.sge(0, 8), Status::SUCCESS);
        pair.sync_responder();
    } else {
        pair.post_and_expect(Op::Write(at), pair.local.sge(0, 8), Status::REM_ACCESS_ERR);
    }
    assert_same_bytes(&memory.to_vec(), &before);
}

fn check_range(dev: &Device, kind: MwType) -> Result {
    for shift in [-1, LEN as i64 - 7] {
        let fixture = MwFixture::new(dev, kind)?;
        let at = fixture.bind();
        fixture.expect_open(at);
        fixture.expect_closed(Remote {
            addr: at.addr.wrapping_add_signed(shift),
            ..at
        });
    }
    let fixture = MwFixture::new(dev, kind)?;
    let (pair, at) = (
        &fixture.pair,
        fixture.bind_as(fixture.binding(Access::REMOTE_READ), Status::SUCCESS),
    );
    pair.post_and_expect(Op::Read(at), pair.local.sge(0, LEN), Status::SUCCESS);
    assert_same_bytes(&pair.local.read(0, LEN), &fixture.region.read(START, LEN));
    fixture.expect_closed(at);
    Ok(())
}

fn type_1_opens_its_range(dev: &Device) -> Result {
    check_range(dev, MwType::TYPE_1)
}

fn type_2_opens_its_range(dev: &Device) -> Result {
    check_range(dev, MwType::TYPE_2)
}

const BOTH: [MwType; 2] = [MwType::TYPE_1, MwType::TYPE_2];

fn unbound_opens_nothing(dev: &Device) -> Result {
    for kind in BOTH {
        let fixture = MwFixture::new(dev, kind)?;
        fixture.expect_closed(Remote {
            rkey: fixture.mw.rkey(),
            ..fixture.region.at(START)
        });
    }
    Ok(())
}

fn type_1_rebind_and_unbind(dev: &Device) -> Result {
    let fixture = MwFixture::new(dev, MwType::TYPE_1)?;
    let (old, new) = (fixture.bind(), fixture.bind());
    fixture.expect_closed(old);
    fixture.pair.reconnect()?;
    fixture.expect_open(new);
    let empty = Binding {
        len: 0,
        ..fixture.binding(Access::REMOTE_WRITE)
    };
    for at in [new, fixture.bind_as(empty, Status::SUCCESS)] {
        fixture.expect_closed(at);
        fixture.pair.reconnect()?;
    }
    Ok(())
}

fn invalidate(fixture: &MwFixture, rkey: u32) -> Result<Completion> {
    let (qp, cq, to) = fixture.binder();
    qp.post_send(&[SendWr::new(Op::LocalInv(rkey), vec![], to)])?;
    Ok(next_completion(cq))
}

fn type_2_local_invalidate(dev: &Device) -> Result {
    let fixture = MwFixture::new(dev, MwType::TYPE_2)?;
    let mut at = Remote::default();
    for _ in 0..2 {
        at = fixture.bind();
        fixture.expect_open(at);
        let wc = invalidate(&fixture, at.rkey)?;
        assert_eq!((wc.status, wc.opcode), (Status::SUCCESS, Opcode::LOCAL_INV));
    }
    fixture.expect_closed(at);
    Ok(())
}

fn type_2_send_with_invalidate(dev: &Device) -> Result {
    let fixture = MwFixture::new(dev, MwType::TYPE_2)?;
    let (pair, mut at) = (&fixture.pair, Remote::default());
    for len in [8, 3000] {
        at = fixture.bind();
        fixture.expect_open(at);
        pair.receive(1)?;
        pair.post_and_expect(
            Op::SendInv(at.rkey),
            pair.local.sge(0, len),
            Status::SUCCESS,
        );
        let wc = expect_success(&pair.recv_cq, 1);
        assert_eq!(
            (wc.invalidated, wc.immediate, wc.byte_len),
            (Some(at.rkey), None, len as u32)
        );
        assert_same_bytes(&pair.remote.read(0, len), &pair.local.read(0, len));
    }
    fixture.expect_closed(at);
    Ok(())
}

/// InfiniBand has no such opcode for UC.
fn send_with_invalidate_is_refused(dev: &Device) -> Result {
    dev.require_ferro()?;
    let fixture = MwFixture::new(dev, MwType::TYPE_2)?;
    let (pair, at) = (&fixture.pair, fixture.bind());
    expect_errno(pair.post(&[pair.wr(Op::SendInv(at.rkey), vec![])]), EINVAL);
    fixture.expect_open(at);
    Ok(())
}

fn type_2_belongs_to_its_qp(dev: &Device) -> Result {
    let fixture = MwFixture::new(dev, MwType::TYPE_2)?;
    let at = fixture.bind();
    expect_closed(&dev.pair()?, &fixture.region, at);
    fixture.expect_open(at);
    Ok(())
}

fn type_2_zero_based(dev: &Device) -> Result {
    let fixture = MwFixture::new(dev, MwType::TYPE_2)?;
    let at = fixture.bind_as(
        fixture.binding(Access::REMOTE_WRITE | Access::ZERO_BASED),
        Status::SUCCESS,
    );
    fixture.expect_open(Remote { addr: 0, ..at });
    fixture.expect_closed(at);
    Ok(())
}

fn type_2_bound_twice(dev: &Device) -> Result {
    let fixture = MwFixture::new(dev, MwType::TYPE_2)?;
    fixture.bind();
    fixture.bind_as(fixture.binding(Access::REMOTE_WRITE), Status::MW_BIND_ERR);
    Ok(())
}

fn bad_binds(dev: &Device) -> Result {
    for kind in BOTH {
        let fixture = MwFixture::new(dev, kind)?;
        let good = fixture.binding(Access::REMOTE_WRITE);
        let unbindable = dev.pd.register(&fixture.region, FULL_ACCESS)?;
        let read_only = dev.pd.register(&fixture.region, Access::MW_BIND)?;
        let cases = [
            Binding {
                mr: &unbindable,
                ..good
            },
            Binding {
                mr: &read_only,
                ..good
            },
            Binding {
                offset: fixture.region.size() - LEN + 1,
                ..good
            },
        ];
        for (index, binding) in cases.into_iter().enumerate() {
            let _case = Case::new((kind, index));
            let at = fixture.bind_as(binding, Status::MW_BIND_ERR);
            fixture.pair.expect_states(State::RTS, State::ERR);
            fixture.pair.reconnect()?;
            fixture.expect_closed(at);
            fixture.pair.reconnect()?;
        }
    }
    Ok(())
}

/// Neither a window of type 1 nor a region from `ibv_reg_mr` can be invalidated.
fn bad_invalidations(dev: &Device) -> Result {
    let fixture = MwFixture::new(dev, MwType::TYPE_1)?;
    let (pair, at) = (&fixture.pair, fixture.bind());
    for rkey in [at.rkey, pair.remote.at(0).rkey] {
        assert_ne!(invalidate(&fixture, rkey)?.status, Status::SUCCESS);
        pair.reconnect()?;
        pair.receive(1)?;
        pair.post(&[pair.wr(Op::SendInv(rkey), vec![])])?;
        assert_ne!(next_completion(&pair.send_cq).status, Status::SUCCESS);
        assert_ne!(next_completion(&pair.recv_cq).status, Status::SUCCESS);
        pair.reconnect()?;
    }
    fixture.expect_open(at);
    pair.check_traffic();
    Ok(())
}

fn deallocation_closes(dev: &Device) -> Result {
    for kind in BOTH {
        let fixture = MwFixture::new(dev, kind)?;
        let at = fixture.bind();
        drop(fixture.mw);
        expect_closed(&fixture.pair, &fixture.region, at);
    }
    Ok(())
}

/// ibv_dereg_mr(3): the call fails while a window is bound to the region.
fn region_under_a_window(dev: &Device) -> Result {
    for kind in BOTH {
        let mut fixture = MwFixture::new(dev, kind)?;
        let at = fixture.bind();
        fixture.region = fixture
            .region
            .deregister()
            .err()
            .ok_or("deregistered under a window")?;
        fixture.expect_open(at);
    }
    Ok(())
}
