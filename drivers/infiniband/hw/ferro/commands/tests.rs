// SPDX-License-Identifier: GPL-2.0

//! The command queue, with a model of a device behind it.

use super::{extents::*, *};
use ferro_abi::command::{Allocate, CreateRegion, QueryDevice, QueryPkey};
use kernel::sync::atomic::Relaxed;

const ADDRESS: u64 = 0x1_0000_0000;
const NO_EXTENTS: Extents<'static> = Extents::InSlot(&[]);

/// Answers each command with a number: the first word of its request, plus the bytes of its buffer.
struct Model {
    memory: KVVec<Atomic<u32>>,
    announced: Atomic<u32>,
    executed: Atomic<u32>,
    /// The bytes in each pending extent list.
    lists: [Atomic<u32>; TAGS],
    is_stalled: Atomic<bool>,
    is_running: Atomic<bool>,
    status: Atomic<u32>,
    /// How many commands had their extents outside their slots.
    tables_read: Atomic<u32>,
    cut_offs: Atomic<u32>,
}

impl Model {
    fn get<T: ferro_abi::Layout>(&self, offset: usize) -> Result<T> {
        let mut value = T::default();
        self.read(offset, value.as_mut_bytes()).map(|()| value)
    }

    fn execute_next(&self) -> Result {
        let index = self.executed.fetch_add(1, Relaxed);
        let slot = slot_of(index) * COMMAND_SLOT_BYTES;
        let header: CommandHeader = self.get(slot)?;
        let table = (header.extents_address - ADDRESS) as usize;
        let is_in_slot = (slot..slot + COMMAND_SLOT_BYTES).contains(&table);
        self.tables_read.fetch_add((!is_in_slot).into(), Relaxed);
        let list = &self.lists[usize::from(header.extent_list)];
        for place in 0..header.extents as usize {
            let extent: Extent = self.get(table + place * size_of::<Extent>())?;
            // The tests' extents follow each other, so one that is lost or repeated shows.
            (list.fetch_add(extent.bytes as u32, Relaxed) == extent.address as u32)
                .then_some(())
                .ok_or(EFAULT)?;
        }
        if header.opcode != Opcode::AddExtents as u16 {
            let number = self.load(slot + BODY)? + list.xchg(0, Relaxed);
            self.write(slot + BODY, number.as_bytes())?;
        }
        let finished = CommandHeader {
            status: self.status.load(Relaxed),
            done: index.wrapping_add(1),
            ..header
        };
        self.write(slot, finished.as_bytes())
    }

    fn resume(&self) {
        self.is_stalled.store(false, Relaxed);
        self.ring(self.announced.load(Relaxed));
    }
}

impl Device for Model {
    const DEADLINE: Delta = Delta::from_millis(50);

    fn address(&self) -> u64 {
        ADDRESS
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result {
        for (at, byte) in (offset..).zip(bytes) {
            *byte = self.load(at)?.to_le_bytes()[at % 4];
        }
        Ok(())
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result {
        for (at, &byte) in (offset..).zip(bytes) {
            let mut word = self.load(at)?.to_le_bytes();
            word[at % 4] = byte;
            self.memory[at / 4].store(u32::from_le_bytes(word), Relaxed);
        }
        Ok(())
    }

    fn load(&self, offset: usize) -> Result<u32> {
        Ok(self.memory.get(offset / 4).ok_or(EINVAL)?.load(Relaxed))
    }

    fn ring(&self, count: u32) {
        self.announced.store(count, Relaxed);
        while !self.is_stalled.load(Relaxed) && self.executed.load(Relaxed) != count {
            // A command that makes no sense is never done.
            let _ = self.execute_next();
        }
    }

    fn is_running(&self) -> bool {
        self.is_running.load(Relaxed)
    }

    fn cut_off(&self, _: fmt::Arguments<'_>) {
        self.cut_offs.fetch_add(1, Relaxed);
    }
}

type Queue = CommandQueue<Model>;

/// A queue whose counts are about to wrap.
fn new_queue(is_stalled: bool) -> Result<Pin<KBox<Queue>>> {
    const START: u32 = u32::MAX - 2;

    let mut memory = KVVec::with_capacity(MEMORY_BYTES / 4, GFP_KERNEL)?;
    for _ in 0..MEMORY_BYTES / 4 {
        memory.push(Atomic::new(0), GFP_KERNEL)?;
    }
    let model = Model {
        memory,
        announced: Atomic::new(START),
        executed: Atomic::new(START),
        lists: core::array::from_fn(|_| Atomic::new(0)),
        is_stalled: Atomic::new(is_stalled),
        is_running: Atomic::new(true),
        status: Atomic::new(Status::Success as u32),
        tables_read: Atomic::new(0),
        cut_offs: Atomic::new(0),
    };
    let queue = KBox::pin_init(CommandQueue::new(model), GFP_KERNEL)?;
    let mut state = queue.state.lock();
    (state.submitted, state.reaped) = (START, START);
    drop(state);
    Ok(queue)
}

/// A command whose reply is `number`, from start to end.
fn echo(queue: &Queue, number: u8) -> Result<u32> {
    let command = Allocate {
        kind: number,
        ..Default::default()
    };
    Ok(queue.run(command, core::iter::empty())?.number)
}

/// The same command in flight.
struct InFlight<'a>(Tag<'a, Model>, u32);

impl<'a> InFlight<'a> {
    fn submit(queue: &'a Queue, number: u32) -> Result<Self> {
        let tag = Tag::claim(queue, Killable::Never)?;
        let index = tag.submit(Opcode::QueryPkey, number.as_bytes(), NO_EXTENTS, 4)?;
        Ok(Self(tag, index))
    }

    fn finish(self) -> Result<u32> {
        let mut reply = 0u32;
        self.0
            .wait(self.1, Opcode::QueryPkey, reply.as_mut_bytes())?;
        Ok(reply)
    }

    /// Does what a caller that is killed in its sleep does.
    fn abandon(&self) -> bool {
        self.0
            .ask_for_interrupt(&mut self.0.queue.state.lock(), self.1);
        self.0.abandon()
    }
}

fn free_tags(queue: &Queue) -> usize {
    let state = queue.state.lock();
    let is_free = |entry: &&Entry| entry.phase == Phase::Free;
    state.entries.iter().filter(is_free).count()
}

/// Registers `count` extents of two bytes each, and returns the length that the device saw.
fn register(queue: &Queue, count: usize, mut between: impl FnMut(u64)) -> Result<u32> {
    let extents = (0..count as u64).map(|place| {
        between(place);
        Extent {
            address: 2 * place,
            bytes: 2,
            reserved: [],
        }
    });
    Ok(queue.run(CreateRegion::default(), extents)?.number)
}

#[kunit_tests(ferro_commands)]
mod cases {
    use super::*;

    #[test]
    fn each_of_a_full_queues_commands_gets_its_own_reply() -> Result {
        let queue = new_queue(true)?;
        let commands: [_; TAGS] = core::array::from_fn(|n| InFlight::submit(&queue, n as u32));
        assert_eq!(free_tags(&queue), 0);
        queue.device.resume();
        for (number, command) in commands.into_iter().enumerate().rev() {
            assert_eq!(command?.finish(), Ok(number as u32));
        }
        assert_eq!(free_tags(&queue), TAGS);
        Ok(())
    }

    #[test]
    fn a_slow_caller_keeps_its_reply_while_its_slot_is_reused() -> Result {
        let queue = new_queue(false)?;
        let slow = InFlight::submit(&queue, 1000)?;
        for number in 0..3 * TAGS as u8 {
            assert_eq!(echo(&queue, number), Ok(number.into()));
        }
        assert_eq!(slow.finish(), Ok(1000));
        Ok(())
    }

    #[test]
    fn a_refusal_becomes_an_errno_and_the_queue_goes_on() -> Result {
        let queue = new_queue(false)?;
        for (status, expected) in [
            (Status::Busy as u32, Err(EBUSY)),
            (Status::WrongState as u32, Err(EAGAIN)),
            (99, Err(EPROTO)),
            (Status::Success as u32, Ok(5)),
        ] {
            queue.device.status.store(status, Relaxed);
            assert_eq!(echo(&queue, 5), expected);
        }
        Ok(())
    }

    #[test]
    fn a_killed_callers_tag_comes_back_when_its_command_is_done() -> Result {
        let queue = new_queue(true)?;
        assert!(InFlight::submit(&queue, 1)?.abandon());
        let next = InFlight::submit(&queue, 2)?;
        assert_eq!(free_tags(&queue), TAGS - 2);
        queue.device.resume();
        queue.interrupt();
        assert_eq!(free_tags(&queue), TAGS - 1);
        assert_eq!(next.finish(), Ok(2));
        Ok(())
    }

    #[test]
    fn the_last_caller_stays_to_watch_the_deadline() -> Result {
        let queue = new_queue(true)?;
        for _ in 1..TAGS {
            assert!(InFlight::submit(&queue, 1)?.abandon());
        }
        let last = InFlight::submit(&queue, 2)?;
        assert!(!last.abandon());
        assert_eq!(last.finish(), Err(EIO));
        assert_eq!(echo(&queue, 3), Err(EIO));
        Ok(())
    }

    #[test]
    fn a_buffer_arrives_whole_in_the_fewest_commands() -> Result {
        for (count, commands, tables) in [
            (0, 1, 0),
            (1, 1, 0),
            (SLOT_EXTENTS, 1, 0),
            (SLOT_EXTENTS + 1, 1, 1),
            (TABLE_EXTENTS, 1, 1),
            (TABLE_EXTENTS + 1, 2, 1),
            (2 * TABLE_EXTENTS + SLOT_EXTENTS + 1, 3, 3),
        ] {
            let queue = new_queue(false)?;
            let before = queue.device.executed.load(Relaxed);
            assert_eq!(register(&queue, count, |_| {}), Ok(2 * count as u32));
            assert_eq!(
                queue.device.executed.load(Relaxed).wrapping_sub(before),
                commands
            );
            assert_eq!(queue.device.tables_read.load(Relaxed), tables);
        }
        Ok(())
    }

    #[test]
    fn other_buffers_pass_a_long_one() -> Result {
        let queue = new_queue(false)?;
        let (count, mut other) = (TABLE_EXTENTS + 2 * SLOT_EXTENTS, Err(EAGAIN));
        let long = register(&queue, count, |place| {
            if place as usize == count - 1 {
                other = register(&queue, count, |_| {});
            }
        });
        assert_eq!([long, other], [Ok(2 * count as u32); 2]);
        Ok(())
    }

    #[test]
    fn a_device_that_hangs_is_cut_off_once_and_fails_every_caller() -> Result {
        let queue = new_queue(true)?;
        let behind = InFlight::submit(&queue, 1)?;
        assert_eq!(
            queue.run(QueryDevice::default(), core::iter::empty()),
            Err(EIO)
        );
        assert_eq!(behind.finish(), Err(EIO));
        queue.give_up(fmt!("again"));
        assert_eq!(
            (queue.is_dead(), queue.device.cut_offs.load(Relaxed)),
            (true, 1)
        );
        Ok(())
    }

    #[test]
    fn a_dead_device_gets_no_more_commands() -> Result {
        let queue = new_queue(true)?;
        queue.device.is_running.store(false, Relaxed);
        assert_eq!(echo(&queue, 1), Err(EIO));
        let announced = queue.device.announced.load(Relaxed);
        queue.device.resume();
        queue.interrupt();
        assert_eq!(
            queue.run(QueryPkey::default(), core::iter::empty()),
            Err(EIO)
        );
        assert_eq!(register(&queue, 2 * TABLE_EXTENTS, |_| {}), Err(EIO));
        assert_eq!(queue.device.announced.load(Relaxed), announced);
        assert_eq!(free_tags(&queue), TAGS);
        Ok(())
    }
}
