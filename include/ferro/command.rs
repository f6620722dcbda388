// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command queue and its commands.
//!
//! The queue is one page of [`COMMAND_SLOTS`] slots, used in turn. The driver fills in a
//! [`CommandHeader`] and a request, then writes the count of commands submitted to the command
//! doorbell. The device executes them in order. For each it writes the reply over the request,
//! then the status, then [`CommandHeader::done`], and raises MSI-X vector 0. A command that fails
//! changes nothing. A command sees the effect of the doorbells that were rung before it.
//!
//! A command that takes a buffer gets it from the pending extent list that its header names. Each
//! command first appends the extents that its header points to, which may be in the slot itself.
//! Every command but a successful [`AddExtents`] leaves its list empty. A ring's extents are whole
//! pages that add up to the ring's size.

use crate::{
    counters::Counters,
    memory::{Access, COPY_BYTES},
    port::{Mac, PortInfo, DESCRIPTION_BYTES, MAD_BYTES},
    qp::{QpAttributes, QpFlags, QpMask, QpShapes, Tables},
    ring::RingShape,
    Layout,
};

/// Slots in the command queue.
pub const COMMAND_SLOTS: u32 = 8;
/// The size of a slot: a header, then the request or the reply.
pub const COMMAND_SLOT_BYTES: usize = 512;
/// Extents that one command may append.
pub const MAX_EXTENTS_PER_COMMAND: u32 = 1024;
/// Pending extent lists, so that each command in flight can have its own.
pub const EXTENT_LISTS: u8 = COMMAND_SLOTS as u8;
/// Stands for no object in a field that may name one. No PD, XRCD, CQ, SRQ or counter set has
/// this number.
pub const NO_OBJECT: u32 = 0;

/// A request, with the opcode that announces it and the reply that it gets.
pub trait Command: Layout {
    /// The opcode in the header.
    const OPCODE: Opcode;
    /// What the device writes back on success.
    type Reply: Layout;
}

macro_rules! commands {
    ($($name:ident = $opcode:literal -> $reply:ty,)*) => {
        numbered! {
            /// Names the request in a slot.
            enum Opcode: u16 {
                $($name = $opcode,)*
            }
        }

        $(
            impl Command for $name {
                const OPCODE: Opcode = Opcode::$name;
                type Reply = $reply;
            }

            const _: () = {
                let room = COMMAND_SLOT_BYTES - size_of::<CommandHeader>();
                assert!(size_of::<$name>() <= room && size_of::<$reply>() <= room);
            };
        )*
    };
}

commands! {
    QueryDevice = 0x01 -> DeviceInfo,
    AddExtents = 0x02 -> Done,
    CreateEventQueue = 0x03 -> Done,
    Allocate = 0x04 -> Created,
    Destroy = 0x05 -> Done,
    SetShadowDoorbell = 0x06 -> Done,
    QueryPort = 0x10 -> PortInfo,
    QueryGid = 0x11 -> Gid,
    QueryPkey = 0x12 -> Pkey,
    QueryCounters = 0x13 -> Counters,
    ModifyPort = 0x14 -> Done,
    SetLink = 0x15 -> Done,
    ProcessMad = 0x16 -> MadReply,
    SetDescription = 0x17 -> Done,
    SetGid = 0x18 -> Done,
    SetNetdev = 0x19 -> Done,
    CreateRegion = 0x20 -> Created,
    ModifyRegion = 0x21 -> Done,
    CreateOdpRegion = 0x22 -> Created,
    MapPages = 0x23 -> Done,
    UnmapPages = 0x24 -> Done,
    FailPageFault = 0x25 -> Done,
    ReplayPageFaults = 0x26 -> Done,
    RevokeRegion = 0x27 -> Done,
    AllocateMemory = 0x28 -> Created,
    ReadMemory = 0x29 -> MemoryData,
    WriteMemory = 0x2a -> Done,
    CreateCq = 0x30 -> Created,
    ResizeCq = 0x31 -> Done,
    ModerateCq = 0x32 -> Done,
    CreateSrq = 0x40 -> Created,
    ModifySrq = 0x41 -> Done,
    QuerySrq = 0x42 -> SrqInfo,
    CreateQp = 0x50 -> Created,
    ModifyQp = 0x51 -> Done,
    QueryQp = 0x52 -> QpAttributes,
    Multicast = 0x53 -> Done,
    CreateCounterSet = 0x60 -> Created,
    BindCounterSet = 0x61 -> Done,
    QueryCounterSet = 0x62 -> Counters,
}

numbered! {
    /// How a command ended.
    enum Status: u32 {
        Success = 0,
        /// The device has no such command or option.
        Unsupported = 1,
        /// A field is out of range or reserved, or the extents do not fit.
        Invalid = 2,
        NoSuchObject = 3,
        /// The device holds as many of these as it can.
        Exhausted = 4,
        /// Another object depends on this one.
        Busy = 5,
        /// The object is not in the state that the command assumes.
        WrongState = 6,
        /// Memory that the command names cannot be reached.
        BadAddress = 7,
    }

    /// The kinds of object that have a number.
    enum ObjectKind: u8 {
        Context = 0,
        Pd = 1,
        Xrcd = 2,
        /// A region or a window, numbered by its key with any tag.
        Region = 3,
        Cq = 4,
        Srq = 5,
        Qp = 6,
        /// A block of device memory, numbered by its offset.
        Memory = 7,
        CounterSet = 8,
    }
}

flags! {
    /// What a device can do beyond the first version of this ABI.
    struct Features: u64 {
        /// It has [`DOORBELL_STRIDE`](crate::registers::DOORBELL_STRIDE).
        DOORBELL_STRIDE = 0,
        /// It has [`EXTENT_LISTS`] pending extent lists, and not only the first.
        EXTENT_LISTS = 1,
        /// It has [`SetShadowDoorbell`].
        SHADOW_DOORBELL = 2,
        /// Its ports are Ethernet and speak RoCEv2. It has [`SetGid`] and [`SetNetdev`].
        ROCE = 3,
        /// It has [`CreateOdpRegion`], and the commands and events that go with it.
        ODP = 4,
        /// It has [`AllocateMemory`], [`ReadMemory`] and [`WriteMemory`].
        DEVICE_MEMORY = 5,
        /// It has [`CreateCounterSet`], [`BindCounterSet`] and [`QueryCounterSet`].
        COUNTER_SETS = 6,
        /// It has [`ModerateCq`].
        CQ_MODERATION = 7,
    }

    /// Options of a CQ.
    struct CqFlags: u32 {
        TIMESTAMPS = 0,
    }

    /// What [`ModifyRegion`] changes.
    struct RegionChanges: u32 {
        /// The IOVA, the length and the extents.
        TRANSLATION = 0,
        PD = 1,
        ACCESS = 2,
    }

    /// What [`ModifySrq`] changes.
    struct SrqChanges: u32 {
        RING = 0,
        LIMIT = 1,
    }
}

layout! {
    /// The start of a command slot.
    struct CommandHeader[32] {
        /// The bus address of an array of [`Extent`](crate::memory::Extent)s.
        0 => extents_address: u64,
        8 => extents: u32,
        /// From the device: a [`Status`].
        12 => status: u32,
        /// From the device, last of all: the count of commands executed, this one included.
        16 => done: u32,
        /// An [`Opcode`].
        20 => opcode: u16,
        /// Not zero while the driver polls for `done`, and so needs no interrupt.
        22 => polling: u8,
        /// Which pending extent list the command uses.
        23 => extent_list: u8,
    }

    /// The reply of a command that returns nothing.
    struct Done[8] {}

    /// The reply of a command that creates an object.
    struct Created[8] {
        /// The object's number, or its key. The device reuses one as late as it can.
        0 => number: u32,
    }

    /// Asks what the device is.
    struct QueryDevice[8] {}

    /// What a device is, and how many objects of each kind it can hold.
    struct DeviceInfo[128] {
        /// A driver ignores those that it does not know.
        0 => features: Features,
        8 => node_guid: u64,
        /// Major, minor and patch level in bits 32, 16 and 0 and up.
        16 => firmware_version: u64,
        24 => max_region_bytes: u64,
        /// Besides the kernel's.
        32 => max_contexts: u32,
        36 => max_pds: u32,
        40 => max_xrcds: u32,
        44 => max_regions: u32,
        48 => max_windows: u32,
        52 => max_cqs: u32,
        56 => max_srqs: u32,
        60 => max_qps: u32,
        64 => max_multicast_groups: u32,
        68 => max_qps_per_group: u32,
        72 => pkeys: u16,
        74 => gids: u16,
        76 => ports: u8,
        /// The queue of asynchronous events included.
        77 => event_queues: u8,
        78 => max_counter_sets: u16,
        /// Where extents reach device memory. The device decodes these addresses itself.
        80 => memory_address: u64,
        88 => memory_bytes: u32,
    }

    /// Only appends to a pending extent list.
    struct AddExtents[8] {}

    /// Starts an event queue in the pending extents. It lasts until the device is reset.
    struct CreateEventQueue[16] {
        0 => ring: RingShape,
        8 => number: u32,
    }

    /// Creates a context, a PD or an XRCD.
    struct Allocate[8] {
        /// An [`ObjectKind`].
        0 => kind: u8,
    }

    /// Destroys an object. Once it is done the device makes no access to the object's memory.
    ///
    /// An object that exists is refused in one case: a region to which a window is bound is busy.
    struct Destroy[8] {
        0 => number: u32,
        /// An [`ObjectKind`].
        4 => kind: u8,
    }

    /// Gives the command queue control words like those of a [`ring`](crate::ring), so that a
    /// device that is polling needs no doorbell. The software index is the count of commands.
    struct SetShadowDoorbell[8] {
        /// Of [`CONTROL_WORDS_BYTES`](crate::ring::CONTROL_WORDS_BYTES), aligned to that size.
        0 => address: u64,
    }

    /// Reads a port's attributes.
    struct QueryPort[8] {
        0 => port: u8,
    }

    /// Reads an entry of a port's GID table.
    struct QueryGid[8] {
        0 => index: u16,
        2 => port: u8,
    }

    /// A GID in the order of the wire; zeros for an empty entry.
    struct Gid[16] {
        0 => bytes: [u8; 16],
    }

    /// Reads an entry of a port's P_Key table.
    struct QueryPkey[8] {
        0 => index: u16,
        2 => port: u8,
    }

    /// A partition key.
    struct Pkey[8] {
        0 => value: u16,
    }

    /// Reads a port's counters, less all that its counter sets have counted.
    struct QueryCounters[8] {
        0 => port: u8,
    }

    /// Changes the capabilities that a port reports.
    struct ModifyPort[16] {
        0 => set_capabilities: u32,
        4 => clear_capabilities: u32,
        8 => port: u8,
    }

    /// Disables or enables a port's link.
    struct SetLink[8] {
        0 => port: u8,
        1 => up: u8,
    }

    /// Puts a Get or Set to the device's own subnet management or performance agent.
    struct ProcessMad[264] {
        0 => mad: [u8; MAD_BYTES],
        256 => port: u8,
        257 => ignore_m_key: u8,
    }

    /// An agent's response. There is none to a request with the wrong M_Key.
    struct MadReply[264] {
        0 => mad: [u8; MAD_BYTES],
        256 => answered: u8,
    }

    /// Sets the text by which the node introduces itself to the subnet.
    struct SetDescription[64] {
        0 => text: [u8; DESCRIPTION_BYTES],
    }

    /// Sets an entry of an Ethernet port's GID table. A GID of zeros empties it.
    struct SetGid[32] {
        /// An IPv6 address, or an IPv4 address mapped to one.
        0 => gid: [u8; 16],
        /// Of the network interface that has the address.
        16 => mac: Mac,
        /// That interface's VLAN id, or [`NO_VLAN`](crate::port::NO_VLAN).
        22 => vlan: u16,
        24 => index: u16,
        26 => port: u8,
    }

    /// Tells an Ethernet port the state of its network interface, which its own state follows.
    struct SetNetdev[8] {
        /// The size of the largest IP packet.
        0 => mtu: u32,
        4 => port: u8,
        /// 1 if the interface is up and has a carrier, else 0.
        5 => up: u8,
    }

    /// Creates a region or a window, and returns its key.
    struct CreateRegion[32] {
        0 => iova: u64,
        8 => bytes: u64,
        16 => pd: u32,
        20 => access: Access,
        /// For a fast region.
        24 => max_pages: u32,
        /// A [`RegionKind`](crate::memory::RegionKind).
        28 => kind: u8,
    }

    /// Changes a mapped region under the same key. It is busy while a window is bound to it.
    struct ModifyRegion[32] {
        0 => iova: u64,
        8 => bytes: u64,
        16 => pd: u32,
        20 => access: Access,
        24 => key: u32,
        28 => changes: RegionChanges,
    }

    /// Takes a mapped region's memory away, and leaves its key free until it is destroyed. It is
    /// busy while a window is bound to it.
    struct RevokeRegion[8] {
        0 => key: u32,
    }

    /// Creates a region with on-demand paging and an empty page table, and returns its key.
    ///
    /// The queue of asynchronous events must have room for a
    /// [`PageFaultEvent`](crate::event::PageFaultEvent) in each entry.
    struct CreateOdpRegion[48] {
        0 => iova: u64,
        8 => bytes: u64,
        16 => pd: u32,
        20 => access: Access,
        /// Where the region's first byte is in its page table: the process's address of it.
        24 => address: u64,
        32 => cookie: u64,
    }

    /// Enters the pending extents, which are whole pages, in a page table from `address` on. This
    /// ends the page faults that wait for one of them, unless they lack the right to write.
    ///
    /// The table is a cache: the device may forget a page, and fault on it again.
    struct MapPages[16] {
        0 => address: u64,
        8 => key: u32,
        12 => writable: u8,
    }

    /// Removes whole pages from a page table. Once it is done the device keeps off them.
    struct UnmapPages[24] {
        0 => address: u64,
        8 => bytes: u64,
        16 => key: u32,
    }

    /// Fails the access that waits for a page fault, unless that has ended.
    struct FailPageFault[24] {
        0 => address: u64,
        8 => key: u32,
        12 => token: u32,
        /// A [`FaultError`](crate::memory::FaultError).
        16 => error: u8,
    }

    /// Raises the event of every page fault again, for a driver that has had to drop one.
    struct ReplayPageFaults[8] {}

    /// Allocates a zeroed block of device memory, and returns its offset.
    struct AllocateMemory[8] {
        0 => bytes: u32,
        /// The offset is a multiple of two to this power.
        4 => alignment: u8,
    }

    /// Reads at most [`COPY_BYTES`] of device memory.
    struct ReadMemory[8] {
        0 => offset: u32,
        4 => bytes: u32,
    }

    /// What was read, and then zeros.
    struct MemoryData[472] {
        0 => data: [u8; COPY_BYTES],
    }

    /// Writes the first `bytes` of `data` to device memory.
    struct WriteMemory[480] {
        0 => offset: u32,
        4 => bytes: u32,
        8 => data: [u8; COPY_BYTES],
    }

    /// Creates a CQ in the pending extents.
    struct CreateCq[32] {
        0 => cookie: u64,
        8 => ring: RingShape,
        16 => event_queue: u32,
        20 => flags: CqFlags,
    }

    /// Moves a CQ to the pending extents, while software keeps off it.
    ///
    /// The device copies the control words and the entries not yet taken, which keep their
    /// indices. If they do not fit the command is invalid.
    struct ResizeCq[16] {
        0 => ring: RingShape,
        8 => cq: u32,
    }

    /// Makes an armed CQ hold its event back until it has `count` new entries, or the first of them
    /// is `period` microseconds old. A count of zero is no limit; a period of zero holds nothing.
    struct ModerateCq[8] {
        0 => cq: u32,
        4 => count: u16,
        6 => period: u16,
    }

    /// Creates an SRQ in the pending extents. An XRC SRQ has an XRCD and a CQ.
    struct CreateSrq[32] {
        0 => cookie: u64,
        8 => ring: RingShape,
        16 => pd: u32,
        20 => xrcd: u32,
        24 => cq: u32,
    }

    /// Moves an SRQ as [`ResizeCq`] does a CQ, keeping its entry size, or sets its limit.
    struct ModifySrq[24] {
        0 => ring: RingShape,
        8 => srq: u32,
        12 => changes: SrqChanges,
        /// Taking a request that leaves fewer than this raises an event and resets it to zero.
        16 => limit: u32,
    }

    /// Reads an SRQ's attributes.
    struct QuerySrq[8] {
        0 => srq: u32,
    }

    /// The attributes of an SRQ.
    struct SrqInfo[16] {
        0 => ring: RingShape,
        8 => limit: u32,
    }

    /// Creates a QP, in the reset state, in the pending extents.
    ///
    /// An XRC target has an XRCD and nothing else. An XRC initiator has no receive CQ. An SMI or
    /// GSI QP is 0 or 1 on the wire; in commands, doorbells and completions it has the number that
    /// this returns.
    struct CreateQp[64] {
        0 => cookie: u64,
        8 => rings: QpShapes,
        /// Whose doorbell page may ring for the QP.
        24 => context: u32,
        28 => pd: u32,
        32 => send_cq: u32,
        36 => receive_cq: u32,
        40 => srq: u32,
        44 => xrcd: u32,
        /// A [`QpType`](crate::qp::QpType).
        48 => qp_type: u8,
        49 => flags: QpFlags,
        /// For an SMI or GSI QP.
        50 => port: u8,
    }

    /// Sets the attributes in `mask`, all or none, by the [`transition`](crate::transition) rules.
    ///
    /// A new primary path brings its port with it. On a move to the reset state the device sets
    /// its words in both rings as they were after creation, and software then zeroes its index.
    struct ModifyQp[144] {
        0 => attributes: QpAttributes,
        128 => qp: u32,
        132 => mask: QpMask,
        /// The state that the driver saw. If the QP has left it the command is refused, unless
        /// it is a move to the reset or error state.
        136 => from: u8,
    }

    /// Reads a QP's attributes.
    struct QueryQp[8] {
        0 => qp: u32,
    }

    /// Attaches a UD QP to a multicast group, or detaches it.
    struct Multicast[24] {
        0 => gid: [u8; 16],
        16 => qp: u32,
        20 => lid: u16,
        22 => attach: u8,
    }

    /// Creates a set of counters for QPs of a port, all zero.
    struct CreateCounterSet[8] {
        0 => port: u8,
    }

    /// Has a QP count in a set from now on, or with [`NO_OBJECT`] in its port's counters.
    struct BindCounterSet[8] {
        0 => qp: u32,
        4 => set: u32,
    }

    /// Reads a counter set.
    struct QueryCounterSet[8] {
        0 => set: u32,
    }
}

impl Features {
    /// What every device of this version has.
    pub const BASIC: Self = Self::KNOWN.without(Self::ROCE);
}

impl DeviceInfo {
    /// The sizes of the tables that QP attributes index.
    pub fn tables(&self) -> Tables {
        Tables {
            ports: self.ports,
            pkeys: self.pkeys,
            gids: self.gids,
            is_roce: self.features.contains(Features::ROCE),
        }
    }
}
