// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Why a work request failed, as [`Completion::vendor_error`] gives it.
//!
//! [`Completion::vendor_error`]: crate::completion::Completion::vendor_error

numbered! {
    /// The cause of a failed completion. A successful or flushed one has zero.
    enum Cause: u32 {
        /// No region or window has the key.
        UnknownKey = 0x10,
        /// The key is not registered or bound at present.
        FreeKey = 0x11,
        /// The key belongs to another PD.
        WrongPd = 0x12,
        /// The key lacks a right that the operation needs.
        MissingRight = 0x13,
        /// The bytes are not all inside the region or window.
        OutOfBounds = 0x14,
        /// The window was bound through another QP.
        WrongQp = 0x15,
        /// This kind of region or window does not have the operation.
        WrongKeyKind = 0x16,
        /// The key must be invalidated before it is registered or bound again.
        KeyInUse = 0x17,
        /// The bus refused the access.
        BusError = 0x18,
        /// The address of an atomic operation is not a multiple of 8.
        Misaligned = 0x19,
        /// A page of a region with on-demand paging could not be brought in.
        PageFault = 0x1a,

        /// The opcode is unknown, or this QP may not post it.
        BadOpcode = 0x20,
        /// A flag is unknown, or does not go with the opcode.
        BadFlags = 0x21,
        /// The SGEs or the inline data do not fit in the entry.
        BadCount = 0x22,
        /// The message is too long for the transport, or an atomic's buffer is not 8 bytes.
        BadLength = 0x23,
        /// An operand is out of range.
        BadOperand = 0x24,
        /// A ring has an impossible index, or cannot be reached.
        BadRing = 0x25,
        /// The CQ has overrun or is gone.
        CqFailed = 0x26,

        /// The message is longer than the receive request.
        ReceiveTooShort = 0x30,
        /// The packet does not continue the message under way.
        OpcodeSequence = 0x31,
        /// The payload disagrees with the path MTU or with the message's length.
        PacketLength = 0x32,
        /// The QP's access flags do not allow the operation.
        OperationDisabled = 0x33,
        /// More reads and atomics are outstanding than the QP accepts.
        TooManyReads = 0x34,
        /// The packet names no SRQ in the target's XRCD.
        UnknownSrq = 0x35,

        /// Nothing answered.
        NoResponse = 0x40,
        /// The two ends kept disagreeing about the next PSN.
        PsnSequence = 0x41,
        /// The peer had no receive request posted.
        NoReceive = 0x42,
        /// The peer refused the request with a NAK.
        Refused = 0x43,
        /// The response does not fit the request.
        UnexpectedResponse = 0x44,

        /// A fault that the user asked for chose the status.
        Injected = 0x50,
    }
}

impl From<Cause> for u32 {
    #[inline]
    fn from(cause: Cause) -> Self {
        cause as Self
    }
}
