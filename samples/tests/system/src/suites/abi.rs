// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The driver handles older and newer providers as `provider.rst` says.

use crate::harness::Harness;
use crate::support::static_subnet;
use anyhow::{ensure, Result};

const EPROTONOSUPPORT: i32 = 93;
const EOPNOTSUPP: i32 = 95;

/// No features, version 1 and the reserved bytes: the current request and reply.
const CURRENT: &str = "0000000000000000 01000000 00000000";

/// A name, a request and the room for a reply; then the errno and what the driver writes.
const EXCHANGES: [(&str, &str, u8, i32, &str); 10] = [
    ("current", CURRENT, 16, 0, CURRENT),
    ("short-request", "0000000000000000 01000000", 16, 0, CURRENT),
    (
        "long-request-of-zeros",
        "0000000000000000 01000000 00000000 0000000000000000",
        16,
        0,
        CURRENT,
    ),
    (
        "long-request-in-use",
        "0000000000000000 01000000 00000000 0000000000000001",
        16,
        EOPNOTSUPP,
        CURRENT,
    ),
    (
        "reserved-bytes-in-use",
        "0000000000000000 01000000 01000000",
        16,
        EOPNOTSUPP,
        CURRENT,
    ),
    (
        "unknown-features",
        "ffffffffffffffff 01000000 00000000",
        16,
        0,
        CURRENT,
    ),
    ("short-reply", CURRENT, 12, 0, "0000000000000000 01000000"),
    (
        "long-reply",
        CURRENT,
        24,
        0,
        "0000000000000000 01000000 00000000 0000000000000000",
    ),
    (
        "newer-version",
        "0000000000000000 02000000 00000000",
        16,
        EPROTONOSUPPORT,
        CURRENT,
    ),
    ("no-version", "", 16, EPROTONOSUPPORT, CURRENT),
];

/// Without netlink, libibverbs reads the driver's version from sysfs, where a bind mount can fake it.
const FAKE_VERSION_2: &str = "echo 2 >/tmp/version &&
    mount --bind /tmp/version /sys/class/infiniband_verbs/uverbs0/abi_version &&
    ! strace -o /dev/null -e inject=socket:error=EAFNOSUPPORT ibv_devinfo 2>&1";

pub fn cases(harness: &mut Harness) -> Result<()> {
    let config = static_subnet(1);
    for (name, request, room, errno, written) in EXCHANGES {
        harness.guest_case(name, &config, |cluster| {
            let command = [
                "ferro-get-context",
                &request.replace(' ', ""),
                &room.to_string(),
            ];
            let seen = cluster.nodes[0].run(command)?;
            let expected = format!("{errno} {:e<64}\n", written.replace(' ', ""));
            ensure!(seen == expected, "expected {expected}but got  {seen}");
            Ok(())
        });
    }
    harness.guest_case("a-mismatch-names-both-versions", &config, |cluster| {
        let output = cluster.nodes[0].run(["unshare", "--mount", "sh", "-c", FAKE_VERSION_2])?;
        ensure!(
            output.contains("ABI of 2 (supports 1 to 1)"),
            "ibv_devinfo printed: {output}"
        );
        Ok(())
    });
    Ok(())
}
