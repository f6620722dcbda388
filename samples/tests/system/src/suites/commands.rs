// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The driver's command queue, under many callers and under callers that are killed.

use crate::harness::Harness;
use crate::support::{contains_in_order, static_subnet};
use anyhow::Result;

/// More callers than the queue has slots. Those with large regions send extents ahead.
const CROWD: &str = "for size in 4096 4096 4096 4096 65536 65536 1048576 1048576; do
        ferro-measure ferro0 register $size 40 >/dev/null & all=\"$all $!\"
    done
    for _ in 1 2 3 4; do ferro-measure ferro0 qp 20 >/dev/null & all=\"$all $!\"; done
    for one in $all; do wait $one; done";

/// The command hangs for good, so only a killable wait lets `wait` return before the driver has
/// given up on the device.
const KILLED: &str = "cd /sys/class/infiniband/ferro0/ports/1
    ferro-fault hang-command command=query-port
    cat state & reader=$!
    until grep -q 'Signal\\|wait_for' /proc/$reader/stack; do :; done
    kill -KILL $reader
    wait $reader || echo status $?
    echo gave up $(dmesg | grep -c 'giving up') times";

pub fn cases(harness: &mut Harness) -> Result<()> {
    let config = static_subnet(1);
    harness.guest_case("many-callers", &config, |cluster| {
        cluster.nodes[0].shell(CROWD).map(drop)
    });
    harness.guest_case("a-query-can-be-killed", &config, |cluster| {
        contains_in_order(
            &cluster.nodes[0].shell(KILLED)?,
            &["status 137", "gave up 0 times"],
        )
    });
    harness.shut_down();
    Ok(())
}
