// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Traffic counters of a port or a counter set. New ones are added at the end.

use core::ffi::CStr;

macro_rules! counters {
    ($($(#[$meta:meta])* $variant:ident = $name:literal,)*) => {
        /// A counter, numbered by its place in [`Counters::values`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $($(#[$meta])* $variant,)*
        }

        /// The counters' names as users see them, in order.
        pub const NAMES: &[&CStr] = &[$($name),*];
    };
}

counters! {
    /// Packets sent, those looped back included.
    TxPackets = c"tx_packets",
    /// Payload bytes sent.
    TxBytes = c"tx_bytes",
    /// Packets received, whatever became of them.
    RxPackets = c"rx_packets",
    /// Payload bytes received.
    RxBytes = c"rx_bytes",
    /// Request packets sent again.
    Retransmissions = c"retransmissions",
    /// Waits for a response that ran out.
    Timeouts = c"timeouts",
    /// Requests that had been received before.
    DuplicateRequests = c"duplicate_requests",
    /// Responses to nothing that is outstanding.
    DuplicateResponses = c"duplicate_responses",
    /// Requests that came after a gap.
    OutOfSequence = c"out_of_sequence",
    /// Responses that came after a gap in the answers to reads and atomics.
    MissedResponses = c"missed_responses",
    /// Receiver-not-ready NAKs sent.
    TxRnrNaks = c"tx_rnr_naks",
    /// PSN sequence NAKs sent.
    TxSequenceNaks = c"tx_sequence_naks",
    /// Invalid-request NAKs sent.
    TxInvalidRequestNaks = c"tx_invalid_request_naks",
    /// Remote-access NAKs sent.
    TxAccessNaks = c"tx_access_naks",
    /// Remote-operation NAKs sent.
    TxOperationNaks = c"tx_operation_naks",
    /// Receiver-not-ready NAKs received.
    RxRnrNaks = c"rx_rnr_naks",
    /// PSN sequence NAKs received.
    RxSequenceNaks = c"rx_sequence_naks",
    /// Invalid-request NAKs received.
    RxInvalidRequestNaks = c"rx_invalid_request_naks",
    /// Remote-access NAKs received.
    RxAccessNaks = c"rx_access_naks",
    /// Remote-operation NAKs received.
    RxOperationNaks = c"rx_operation_naks",
    /// Not sent, because the port is not active.
    DroppedLinkDown = c"dropped_link_down",
    /// Sent to a LID or MAC that no active port has, or on RoCE from an unusable GID.
    DroppedNoRoute = c"dropped_no_route",
    /// Received for a LID or GID that is not this port's.
    DroppedWrongAddress = c"dropped_wrong_address",
    /// Received for a QP that does not exist.
    DroppedUnknownQp = c"dropped_unknown_qp",
    /// Received for a QP that is not ready to receive, or has failed.
    DroppedQpState = c"dropped_qp_state",
    /// Received for a QP of another type.
    DroppedWrongService = c"dropped_wrong_service",
    /// Received on another port, or from another LID, than the QP's path has.
    DroppedWrongPath = c"dropped_wrong_path",
    /// Received from outside the QP's partition.
    DroppedPkey = c"dropped_pkey",
    /// Datagrams received with another Q_Key than the QP's.
    DroppedQkey = c"dropped_qkey",
    /// UC and UD messages that found no receive request.
    DroppedNoReceive = c"dropped_no_receive",
    /// UC messages with a bad key, right or length.
    DroppedRefused = c"dropped_refused",
    /// Received with a wrong CRC.
    DroppedBadCrc = c"dropped_bad_crc",
    /// Sent, and lost to a fault that the user asked for.
    DroppedByFault = c"dropped_by_fault",
    /// Not sent, or on RoCE not received, because the payload exceeds the link's MTU.
    DroppedTooLong = c"dropped_too_long",
    /// RoCE frames received with a bad length, version or opcode.
    DroppedMalformed = c"dropped_malformed",
    /// Packets received with the ECN mark of congestion.
    RxEcnMarked = c"rx_ecn_marked",
    /// Congestion notification packets sent.
    TxCnps = c"tx_cnps",
    /// Congestion notification packets received.
    RxCnps = c"rx_cnps",
    /// Accesses that had to wait for a page.
    PageFaults = c"page_faults",
    /// UC and UD messages whose buffer was not paged in.
    DroppedPageFault = c"dropped_page_fault",
}

layout! {
    /// Every counter of a port or a set. Those that the device does not have are zero.
    struct Counters[384] {
        0 => values: [u64; 48],
    }
}
