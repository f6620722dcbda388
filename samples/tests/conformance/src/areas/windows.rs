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

/// A link, and a window for a region that is closed to peers without it.
struct Scene {
    mw: Mw,
    kind: MwType,
    region: Mr,
    link: Link,
}

impl Scene {
    fn new(rig: &Rig, kind: MwType) -> Result<Self> {
        rig.require_cap(DeviceCaps::MEM_WINDOW)?;
        if kind == MwType::TYPE_2 {
            rig.require_cap(DeviceCaps::MEM_WINDOW_TYPE_2B)?;
        }
        Ok(Self {
            mw: rig.pd.alloc_mw(kind)?,
            kind,
            region: rig.region(2 * PAGE, BINDABLE)?,
            link: rig.link()?,
        })
    }

    /// The queue pair that binds: the responder, unless that is a target and has no send queue.
    fn binder(&self) -> (&Qp, &Cq, &Destination) {
        match self.link.to {
            Destination::Srq(_) => (&self.link.requester, &self.link.send_cq, &self.link.to),
            _ => (&self.link.responder, &self.link.recv_cq, &self.link.to),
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

    /// Binds, expecting `status`, and returns the window's first byte.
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
        self.link.local.write(0, &expected[START..][..LEN]);
        self.link
            .perform(Op::Write(at), self.link.local.sge(0, LEN), Status::SUCCESS);
        self.link.settle();
        same_bytes(&self.region.to_vec(), &expected);
    }

    #[track_caller]
    fn expect_closed(&self, at: Remote) {
        expect_closed(&self.link, &self.region, at);
    }
}

/// Expects a write through `at` to be turned down, which ends a reliable connection.
#[track_caller]
fn expect_closed(link: &Link, memory: &Memory, at: Remote) {
    let before = memory.to_vec();
    link.local.write(0, &pattern::bytes(8, 99));
    if link.requester.kind() == QpType::UC {
        link.perform(Op::Write(at), link.local.sge(0, 8), Status::SUCCESS);
        link.settle();
    } else {
        link.perform(Op::Write(at), link.local.sge(0, 8), Status::REM_ACCESS_ERR);
    }
    same_bytes(&memory.to_vec(), &before);
}

fn check_range(rig: &Rig, kind: MwType) -> Result {
    for shift in [-1, LEN as i64 - 7] {
        let scene = Scene::new(rig, kind)?;
        let at = scene.bind();
        scene.expect_open(at);
        scene.expect_closed(Remote {
            addr: at.addr.wrapping_add_signed(shift),
            ..at
        });
    }
    let scene = Scene::new(rig, kind)?;
    let (link, at) = (
        &scene.link,
        scene.bind_as(scene.binding(Access::REMOTE_READ), Status::SUCCESS),
    );
    link.perform(Op::Read(at), link.local.sge(0, LEN), Status::SUCCESS);
    same_bytes(&link.local.read(0, LEN), &scene.region.read(START, LEN));
    scene.expect_closed(at);
    Ok(())
}

fn type_1_opens_its_range(rig: &Rig) -> Result {
    check_range(rig, MwType::TYPE_1)
}

fn type_2_opens_its_range(rig: &Rig) -> Result {
    check_range(rig, MwType::TYPE_2)
}

const BOTH: [MwType; 2] = [MwType::TYPE_1, MwType::TYPE_2];

fn unbound_opens_nothing(rig: &Rig) -> Result {
    for kind in BOTH {
        let scene = Scene::new(rig, kind)?;
        scene.expect_closed(Remote {
            rkey: scene.mw.rkey(),
            ..scene.region.at(START)
        });
    }
    Ok(())
}

fn type_1_rebind_and_unbind(rig: &Rig) -> Result {
    let scene = Scene::new(rig, MwType::TYPE_1)?;
    let (old, new) = (scene.bind(), scene.bind());
    scene.expect_closed(old);
    scene.link.reconnect()?;
    scene.expect_open(new);
    let empty = Binding {
        len: 0,
        ..scene.binding(Access::REMOTE_WRITE)
    };
    for at in [new, scene.bind_as(empty, Status::SUCCESS)] {
        scene.expect_closed(at);
        scene.link.reconnect()?;
    }
    Ok(())
}

fn invalidate(scene: &Scene, rkey: u32) -> Result<Completion> {
    let (qp, cq, to) = scene.binder();
    qp.post_send(&[SendWr::new(Op::LocalInv(rkey), vec![], to)])?;
    Ok(next(cq))
}

fn type_2_local_invalidate(rig: &Rig) -> Result {
    let scene = Scene::new(rig, MwType::TYPE_2)?;
    let mut at = Remote::default();
    for _ in 0..2 {
        at = scene.bind();
        scene.expect_open(at);
        let wc = invalidate(&scene, at.rkey)?;
        assert_eq!((wc.status, wc.opcode), (Status::SUCCESS, Opcode::LOCAL_INV));
    }
    scene.expect_closed(at);
    Ok(())
}

fn type_2_send_with_invalidate(rig: &Rig) -> Result {
    let scene = Scene::new(rig, MwType::TYPE_2)?;
    let (link, mut at) = (&scene.link, Remote::default());
    for len in [8, 3000] {
        at = scene.bind();
        scene.expect_open(at);
        link.receive(1)?;
        link.perform(
            Op::SendInv(at.rkey),
            link.local.sge(0, len),
            Status::SUCCESS,
        );
        let wc = succeed(&link.recv_cq, 1);
        assert_eq!(
            (wc.invalidated, wc.immediate, wc.byte_len),
            (Some(at.rkey), None, len as u32)
        );
        same_bytes(&link.remote.read(0, len), &link.local.read(0, len));
    }
    scene.expect_closed(at);
    Ok(())
}

/// InfiniBand has no such opcode for UC.
fn send_with_invalidate_is_refused(rig: &Rig) -> Result {
    rig.require_ferro()?;
    let scene = Scene::new(rig, MwType::TYPE_2)?;
    let (link, at) = (&scene.link, scene.bind());
    refused(link.post(&[link.wr(Op::SendInv(at.rkey), vec![])]), EINVAL);
    scene.expect_open(at);
    Ok(())
}

fn type_2_belongs_to_its_qp(rig: &Rig) -> Result {
    let scene = Scene::new(rig, MwType::TYPE_2)?;
    let at = scene.bind();
    expect_closed(&rig.link()?, &scene.region, at);
    scene.expect_open(at);
    Ok(())
}

fn type_2_zero_based(rig: &Rig) -> Result {
    let scene = Scene::new(rig, MwType::TYPE_2)?;
    let at = scene.bind_as(
        scene.binding(Access::REMOTE_WRITE | Access::ZERO_BASED),
        Status::SUCCESS,
    );
    scene.expect_open(Remote { addr: 0, ..at });
    scene.expect_closed(at);
    Ok(())
}

fn type_2_bound_twice(rig: &Rig) -> Result {
    let scene = Scene::new(rig, MwType::TYPE_2)?;
    scene.bind();
    scene.bind_as(scene.binding(Access::REMOTE_WRITE), Status::MW_BIND_ERR);
    Ok(())
}

fn bad_binds(rig: &Rig) -> Result {
    for kind in BOTH {
        let scene = Scene::new(rig, kind)?;
        let good = scene.binding(Access::REMOTE_WRITE);
        let unbindable = rig.pd.register(&scene.region, FULL)?;
        let read_only = rig.pd.register(&scene.region, Access::MW_BIND)?;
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
                offset: scene.region.size() - LEN + 1,
                ..good
            },
        ];
        for (index, binding) in cases.into_iter().enumerate() {
            let _case = Case::new((kind, index));
            let at = scene.bind_as(binding, Status::MW_BIND_ERR);
            scene.link.expect_states(State::RTS, State::ERR);
            scene.link.reconnect()?;
            scene.expect_closed(at);
            scene.link.reconnect()?;
        }
    }
    Ok(())
}

/// Neither a window of type 1 nor a region from `ibv_reg_mr` can be invalidated.
fn bad_invalidations(rig: &Rig) -> Result {
    let scene = Scene::new(rig, MwType::TYPE_1)?;
    let (link, at) = (&scene.link, scene.bind());
    for rkey in [at.rkey, link.remote.at(0).rkey] {
        assert_ne!(invalidate(&scene, rkey)?.status, Status::SUCCESS);
        link.reconnect()?;
        link.receive(1)?;
        link.post(&[link.wr(Op::SendInv(rkey), vec![])])?;
        assert_ne!(next(&link.send_cq).status, Status::SUCCESS);
        assert_ne!(next(&link.recv_cq).status, Status::SUCCESS);
        link.reconnect()?;
    }
    scene.expect_open(at);
    link.check_alive();
    Ok(())
}

fn deallocation_closes(rig: &Rig) -> Result {
    for kind in BOTH {
        let scene = Scene::new(rig, kind)?;
        let at = scene.bind();
        drop(scene.mw);
        expect_closed(&scene.link, &scene.region, at);
    }
    Ok(())
}

/// ibv_dereg_mr(3): the call fails while a window is bound to the region.
fn region_under_a_window(rig: &Rig) -> Result {
    for kind in BOTH {
        let mut scene = Scene::new(rig, kind)?;
        let at = scene.bind();
        scene.region = scene
            .region
            .deregister()
            .err()
            .ok_or("deregistered under a window")?;
        scene.expect_open(at);
    }
    Ok(())
}
