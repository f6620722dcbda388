// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Describing page faults.

use crate::hca::page_faults::{FaultState, PageFault, PageFaults};
use ferro_abi::{cause::Cause, memory::FaultError};

/// Describes the HCA's last failed page fault, if that is the cause.
pub(super) fn describe_failure(faults: &PageFaults, cause: Cause) -> Option<String> {
    let fault = faults
        .take_failure()
        .filter(|_| cause == Cause::PageFault)?;
    let reason = match fault.state {
        FaultState::Failed(Some(FaultError::BadAddress)) => {
            "the process has no readable memory there, or has ended"
        }
        FaultState::Failed(Some(FaultError::ReadOnly)) => "the process may only read that page",
        FaultState::Failed(Some(FaultError::NoMemory)) => "the guest ran out of memory",
        _ => "a fault chose this outcome",
    };
    Some(format!("{} failed: {reason}", name(&fault)))
}

/// Describes a fault that has yet to end.
pub(super) fn describe_pending(fault: &PageFault) -> String {
    let reason = match fault.state {
        FaultState::Delayed(_) => "a fault delays",
        _ => "the guest has not resolved",
    };
    format!("{}, which {reason}", name(fault))
}

fn name(fault: &PageFault) -> String {
    let access = if fault.is_write { "write" } else { "read" };
    format!(
        "a page fault to {access} {:#x} in the ODP region with key {:#x}",
        fault.address, fault.key
    )
}
