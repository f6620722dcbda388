// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The user's own software: Debian's packages, `native`, and the debuggers.

use crate::harness::Harness;
use crate::support::session::{shared_cases, Case};
use crate::support::user::User;
use crate::support::{contains_in_order, ensure_eq};
use anyhow::{ensure, Result};
use std::fs;

const PACKAGES: &str =
    "--package qperf --package netpipe-mpich2 --package netpipe-openmpi --package tgt \
    --package open-iscsi --package libxxhash-dev";

const MAKEFILE: &str = "CFLAGS = -g\nLDLIBS = -libverbs -lxxhash\nprog: prog.c\n";
const PROGRAM: &str = r#"#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static void report(const char *name, int mistake) {
    char *copy = strdup(name);
    printf("version1 %s %08x\n", name, XXH32(name, strlen(name), 0));
    if (mistake == 'o') copy[strlen(name) + 1] = 0;
    if (mistake == 'c') *(volatile int *)0 = 0;
    free(copy);
}

int main(int argc, char **argv) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = ibv_open_device(devices[0]);
    struct ibv_cq *cq = ibv_create_cq(context, 4, NULL, NULL, 0);
    struct ibv_wc wc;
    if (ibv_poll_cq(cq, 1, &wc) || ibv_destroy_cq(cq)) return 1;
    report(ibv_get_device_name(devices[0]), argc > 1 ? argv[1][0] : 0);
    ibv_free_device_list(devices);
    return ibv_close_device(context);
}
"#;

/// A name, a server that need not exit, and a client that must send at least `MIN_BYTES` by RDMA.
const CLIENTS: [(&str, &str, &str); 4] = [
    ("qperf", "qperf", "qperf node0 -t 1 -m 65536 rc_rdma_write_bw"),
    (
        "mpich",
        "sleep infinity",
        "mpiexec.mpich -hosts node1,node0 -genv UCX_TLS rc_verbs,ud_verbs,self \
         NPmpich2 -l 65536 -u 65536 -p 0 -n 30 -o /tmp/np.out",
    ),
    (
        "netpipe",
        "sleep infinity",
        "mpirun.openmpi --allow-run-as-root --host node1,node0 --mca pml ucx --mca btl self \
         -x UCX_TLS=rc_verbs,ud_verbs,self NPopenmpi -l 65536 -u 65536 -p 0 -n 30 -o /tmp/np.out",
    ),
    (
        "iser",
        "truncate -s 16M /tmp/disk; tgtd -f --iser pool_sz_mb=32 &
         until tgtadm --op show --mode sys >/dev/null 2>&1; do sleep 0.1; done
         tgtadm --lld iser --op new --mode target --tid 1 -T iqn.2026-01.invalid.ferro:disk
         tgtadm --lld iser --op new --mode logicalunit --tid 1 --lun 1 -b /tmp/disk
         tgtadm --lld iser --op bind --mode target --tid 1 -I ALL
         tgtadm --lld iser --op bind --mode target --tid 1 -Q iqn.2026-01.invalid.ferro:node1; touch /tmp/bound; wait",
        "ssh node0 \"until [ -e /tmp/bound ]; do sleep 0.1; done\"
         modprobe --all ib_iser sd_mod; echo InitiatorName=iqn.2026-01.invalid.ferro:node1 >/etc/iscsi/initiatorname.iscsi
         iscsid; target=\"iscsiadm -m node -T iqn.2026-01.invalid.ferro:disk -p 198.51.100.1 -I iser\"
         $target -o new; $target --login; until [ -b /dev/sda ]; do sleep 0.1; done
         head -c 2M /dev/urandom >/tmp/data; dd if=/tmp/data of=/dev/sda bs=256K oflag=direct
         dd if=/dev/sda bs=256K count=8 iflag=direct | cmp - /tmp/data; $target --logout",
    ),
];
const MIN_BYTES: i64 = 1_000_000;

/// What node1's HCA has sent and received, less IPoIB's share.
const RDMA_BYTES: &str =
    "ferro exec --node 1 -- sh -ec 'cd /sys/class/infiniband/ferro0/ports/1/hw_counters
    echo 0 >lifespan; ip=/sys/class/net/ib0/statistics
    echo $(($(cat tx_bytes) + $(cat rx_bytes) - $(cat $ip/tx_bytes) - $(cat $ip/rx_bytes)))'";

const CASES: [(&str, Case); 14] = [
    ("package/qperf", |user| client(user, 0)),
    ("package/mpich", |user| client(user, 1)),
    ("package/netpipe", |user| client(user, 2)),
    ("package/iser", |user| client(user, 3)),
    ("package/unseen-by-others", unseen_by_others),
    ("package/unknown", unknown_package),
    ("native/make-edit-run", make_edit_run),
    ("native/cargo-cmake-pip", cargo_cmake_pip),
    ("native/streams-and-files", streams_and_files),
    ("c++", cxx),
    ("debug/gdb", gdb),
    ("debug/valgrind", valgrind),
    ("debug/asan-and-strace", asan_and_strace),
    ("debug/core", core),
];

pub fn cases(harness: &mut Harness) -> Result<()> {
    shared_cases(harness, &format!("ferro up --nodes 2 {PACKAGES}"), &CASES);
    Ok(())
}

fn client(user: &User, index: usize) -> Result<()> {
    let (name, server, client) = CLIENTS[index];
    let bytes = || anyhow::Ok(user.works(RDMA_BYTES)?.trim().parse::<i64>()?);
    let before = bytes()?;
    let output = user.works(&format!(
        "ferro exec --node all --server 0 --timeout 240 -- sh -ec 'if [ $FERRO_NODE = 0 ]; then {server}; else {client}; fi'"
    ))?;
    let moved = bytes()? - before;
    ensure!(
        moved >= MIN_BYTES,
        "{name} moved {moved} bytes by RDMA:\n{output}"
    );
    Ok(())
}

fn unseen_by_others(user: &User) -> Result<()> {
    let look = "sh -c 'command -v tgtd || ls /usr/include/xxhash.h || echo absent'";
    ensure_eq(
        user.works(&format!("ferro run -- {look}; ferro native -- {look}"))?,
        "absent\nabsent\n".into(),
    )
}

fn unknown_package(user: &User) -> Result<()> {
    // apt would take the second for a regular expression, and the third for a removal.
    for name in ["no-such-package", "qper.", "perftest-"] {
        user.is_refused(
            &format!("ferro run --package {name} -- true"),
            &format!("Debian has no package {name}"),
        )?;
    }
    Ok(())
}

fn build(user: &User) -> Result<()> {
    fs::write(user.file("Makefile"), MAKEFILE)?;
    fs::write(user.file("prog.c"), PROGRAM)?;
    user.works(&format!("ferro native {PACKAGES} -- make"))
        .map(drop)
}

fn make_edit_run(user: &User) -> Result<()> {
    build(user)?;
    let script = format!(
        "ferro exec -- ./prog; sed -i s/version1/version2/ prog.c
         ferro native {PACKAGES} -- make --silent; ferro exec -- ./prog"
    );
    contains_in_order(
        &user.works(&script)?,
        &["version1 ferro0 ", "version2 ferro0 "],
    )
}

/// None of the three needs the network here.
fn cargo_cmake_pip(user: &User) -> Result<()> {
    let script = r#"mkdir ../tools; cd ../tools
        echo 'project(hello CXX)
            add_executable(hello hello.cc)' >CMakeLists.txt
        echo '#include <cstdio>
            int main() { std::puts("cmake"); }' >hello.cc
        mkdir -p wheel/hello-1.dist-info; cd wheel; echo 'print("pip")' >hello.py; : >hello-1.dist-info/RECORD
        printf 'Metadata-Version: 2.1\nName: hello\nVersion: 1\n' >hello-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' >hello-1.dist-info/WHEEL; cd ..
        ferro native -- sh -ec 'cargo new --vcs none rusty; (cd rusty; cargo build --offline)
            cmake -B build .; cmake --build build
            python3 -m zipfile --create hello-1-py3-none-any.whl wheel/*
            python3 -m venv --without-pip venv; pip --python venv install --no-index *.whl' >&2
        ferro exec -- sh -ec 'rusty/target/debug/rusty; build/hello; venv/bin/python -I -m hello'"#;
    ensure_eq(user.works(script)?, "Hello, world!\ncmake\npip\n".into())
}

fn streams_and_files(user: &User) -> Result<()> {
    let script = r#"echo in | MINE=1 ferro native --env MINE -- sh -c 'cat; echo "$MINE[$1]"; pwd >here; exit 7' sh 'a b'"#;
    ensure_eq(
        user.tries(script)?.with_status(7)?.stdout(),
        "in\n1[a b]\n".into(),
    )?;
    user.works(r#"[ "$(cat here)" = "$PWD" ]"#)?;
    user.works(r#"ferro native -- test ! -e "$FERRO_SOURCE/README.md" -a ! -e "/host$PWD" -a ! -e /ferro/cache/roots"#)?;
    user.tries("ferro native -- no-such-tool")?
        .with_status(127)?;
    let lost = user
        .tries("ferro native -- touch /usr/lost")?
        .with_status(1)?;
    lost.stderr_contains("Read-only file system")
}

fn cxx(user: &User) -> Result<()> {
    fs::write(
        user.file("x.cc"),
        "extern \"C\" int puts(const char *);\nint main() { puts(\"c++\"); }\n",
    )?;
    let script = "ferro exec -- sh -ec 'gcc -c x.cc; g++ -o x x.o; ./x; c++ --version >&2; mpicxx --version >&2'";
    ensure_eq(user.works(script)?, "c++\n".into())
}

fn gdb(user: &User) -> Result<()> {
    build(user)?;
    let script = "ferro exec -- gdb -q -batch -ex 'break report' -ex run -ex 'print name' -ex continue ./prog";
    contains_in_order(
        &user.works(script)?,
        &[
            "Breakpoint 1, report",
            "prog.c:8",
            "\"ferro0\"",
            "exited normally",
        ],
    )
}

fn valgrind(user: &User) -> Result<()> {
    build(user)?;
    let run = |argument| {
        user.tries(&format!(
            "ferro exec -- valgrind -q --error-exitcode=9 ./prog {argument}"
        ))
    };
    run("")?.with_status(0)?;
    contains_in_order(
        &run("overflow")?.with_status(9)?.stderr,
        &["Invalid write of size 1", "prog.c:10"],
    )
}

fn asan_and_strace(user: &User) -> Result<()> {
    build(user)?;
    let script = format!(
        "ferro native {PACKAGES} -- gcc -g -fsanitize=address -o checked prog.c -libverbs -lxxhash
         ferro exec -- strace -e trace=ioctl ./prog; ferro exec -- ./checked overflow"
    );
    let report = user.tries(&script)?.with_status(1)?.stderr;
    contains_in_order(
        &report,
        &["RDMA_VERBS_IOCTL", "heap-buffer-overflow", "prog.c:10"],
    )
}

fn core(user: &User) -> Result<()> {
    build(user)?;
    user.tries("ferro exec -- ./prog crash")?.with_status(139)?;
    user.works("! ls core*")?;
    user.tries("ferro exec --node 1 --core -- ./prog crash")?
        .with_status(139)?;
    let script =
        format!("ferro native {PACKAGES} -- gdb -q -batch -ex backtrace prog core.node1.prog.*");
    contains_in_order(
        &user.works(&script)?,
        &["SIGSEGV", "in report", "prog.c:11", "in main"],
    )
}
