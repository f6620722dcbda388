// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Clusters that stay up: `up`, `exec`, `status` and `down`, and `shell` and `fault` by name.

use crate::harness::Harness;
use crate::support::session::{shared_cases, Case, Session};
use crate::support::user::User;
use crate::support::{contains_in_order, ensure_eq, eventually};
use anyhow::{ensure, Result};
use std::collections::HashSet;

/// `cat` ends only if the cluster keeps none of its caller's descriptors.
const UP: &str = "set -o pipefail
    ferro up --nodes 2 --env FROM_UP=1 --env BOTH=up --faults <(echo version = 1) 3>&1 | cat";

const CASES: [(&str, Case); 15] = [
    ("status", status),
    ("own-identity", own_identity),
    ("own-connection-ids", own_connection_ids),
    ("exec/streams-and-status", streams_and_status),
    ("exec/env", env),
    ("exec/refusals", refusals),
    ("exec/interrupted", interrupted),
    ("exec/slow-reader", slow_reader),
    ("exec/server", server),
    ("exec/terminal", terminal),
    ("exec/kernel-warning", kernel_warning),
    ("shares/other-directory", other_directory),
    ("shares/mmap-locks-modes", mmap_locks_modes),
    ("shell", shell),
    ("fault-and-down", fault_and_down),
];

/// How a cluster may come to an end, and what `status` must then say.
const CRASHES: [(&str, &str, &str); 3] = [
    (
        "panic",
        "ferro exec -- sh -c 'echo c >/proc/sysrq-trigger' || [ $? = 125 ]",
        "node0's kernel crashed",
    ),
    (
        "qemu-killed",
        "kill -KILL $(named qemu-system-x86)",
        "node0's QEMU ended",
    ),
    (
        "server-killed",
        "kill -KILL $(named ferro)",
        "its process was killed",
    ),
];

/// `named NAME` prints the IDs of the processes so called that belong to this user's cluster.
const NAMED: &str = r#"named() {
        local process
        for process in /proc/[0-9]*; do
            [[ $(cat $process/comm 2>&1) == $1 ]] || continue
            ! readlink $process/cwd $process/fd/* | grep -qF "$TMPDIR/" || echo ${process#/proc/}
        done
    }"#;

pub fn cases(harness: &mut Harness) -> Result<()> {
    shared_cases(harness, UP, &CASES);
    for (name, trigger, cause) in CRASHES {
        harness.case(&format!("crash/{name}"), |_| crash(trigger, cause));
    }
    harness.case("down-when-stuck", |_| down_when_stuck());
    Ok(())
}

fn down_when_stuck() -> Result<()> {
    let Session(user) = &Session::start("ferro up")?;
    let down = user.tries(&format!("{NAMED}\nkill -STOP $(named ferro); ferro down"))?;
    down.with_status(0)?
        .stderr_contains("is killed: it does not answer")?;
    nothing_is_left(user)
}

fn status(user: &User) -> Result<()> {
    let shown = user.works("ferro status")?;
    contains_in_order(
        &shown,
        &["\"default\" is up: 2 nodes", "accelerator: ", "a b,c=$d"],
    )?;
    ensure!(
        shown.contains(" tcg\n") || shown.contains(" kvm\n"),
        "{shown}"
    );
    user.tries("ferro status --name other")?.with_status(1)?;
    // Only its owner can reach it.
    ensure_eq(user.works("stat -c %a $TMPDIR/ferro-*")?, "700\n".into())?;
    user.is_refused(
        r#"TMPDIR=$PWD/open; mkdir -p -m 777 "$TMPDIR/ferro-$(id -u)"; ferro status"#,
        "only you can use",
    )
}

/// Both nodes are copies of one guest, which may have been saved long ago.
fn own_identity(user: &User) -> Result<()> {
    let facts = user.works(
        "ferro exec --node all -- sh -ec 'hostname; head -c 16 /dev/urandom | md5sum
            cat /proc/sys/kernel/random/boot_id /etc/machine-id /sys/class/net/eth0/address
            ip -brief address show eth0'",
    )?;
    let values = HashSet::<_>::from_iter(
        facts
            .lines()
            .filter_map(|line| Some(line.split_once(": ")?.1)),
    );
    ensure!(values.len() == 12, "some are the same:\n{facts}");
    let times = user.works("date +%s.%N; ferro exec --node 1 -- date +%s.%N; date +%s.%N")?;
    let [before, guest, after] = Vec::from_iter(times.lines().flat_map(str::parse::<f64>))[..]
    else {
        anyhow::bail!("{times}");
    };
    // The margin is for a host so busy that the time reached the guest late.
    ensure!(before - 1.0 < guest && guest < after + 1.0, "{times}");
    Ok(())
}

/// ib_cm draws the base of its IDs as it loads. Each node's first request goes to a closed port.
fn own_connection_ids(user: &User) -> Result<()> {
    let shown = user.works(
        "ferro exec --node all -- sh -ec 'cd /sys/kernel/tracing; mount -t tracefs tracefs .; cd $PWD
            echo 1 >events/ib_cma/icm_send_req/enable
            ! rping -c -a node$FERRO_NODE-ib -C 1 2>/dev/null; grep -om1 local_id=[0-9]* trace'",
    )?;
    let ids = HashSet::<_>::from_iter(shown.lines().filter_map(|line| line.split('=').nth(1)));
    ensure!(ids.len() == 2, "{shown}");
    Ok(())
}

fn streams_and_status(user: &User) -> Result<()> {
    let script = r#"echo in | ferro exec --node 1 -- sh -c 'cat; hostname; printf "[%s]" "$@" >&2; exit 42' sh '' 'a b' '$x'"#;
    let finished = user.tries(script)?.with_status(42)?;
    ensure_eq(
        (finished.stdout(), finished.stderr),
        ("in\nnode1\n".into(), "[][a b][$x]".into()),
    )?;
    user.tries("ferro exec -- no-such-tool")?.with_status(127)?;
    user.tries("ferro exec -- /etc/hosts")?.with_status(126)?;
    let timed_out = user
        .tries("ferro exec --timeout 0.5 -- sleep 7771")?
        .with_status(124)?;
    timed_out.stderr_contains("still running on node0")?;
    has_ended(user, "7771")
}

fn has_ended(user: &User, seconds: &str) -> Result<()> {
    eventually(|| {
        user.tries(&format!("ferro exec -- pgrep -fx 'sleep {seconds}'"))?
            .with_status(1)
            .map(drop)
    })
}

fn env(user: &User) -> Result<()> {
    let script = r#"MINE='a b' HIDDEN=1 ferro exec --env MINE --env BOTH='x=$y' --env UNSET -- \
        sh -c 'echo "$FROM_UP,$MINE,$BOTH,${HIDDEN-no},${UNSET-no},$FERRO_NODE"'"#;
    ensure_eq(user.works(script)?, "1,a b,x=$y,no,no,0\n".into())
}

fn refusals(user: &User) -> Result<()> {
    for (script, cause) in [
        ("ferro up", "is already up"),
        ("ferro exec --node 2 -- true", "there is no node2"),
        ("ferro exec --name other -- true", "\"other\" is not up"),
        ("ferro exec --server 0 -- true", "no node to wait for"),
        ("ferro shell --name default --nodes 2", "joins cluster"),
        ("ferro run --share /lib -- true", "would hide"),
        ("cd /; ferro exec -- true", "would hide"),
    ] {
        user.is_refused(script, cause)?;
    }
    Ok(())
}

/// `timeout` puts its child in another process group. The bystander must not notice.
fn interrupted(user: &User) -> Result<()> {
    let script = "set -m; mkfifo go started
        ferro exec -- sh -c 'echo waiting; read word; echo $word' <>go >bystander & bystander=$!
        for signal in INT TERM KILL; do
            ferro exec -- sh -c 'timeout 9000 sh -c \"echo started; exec sleep 7772\"; :' >started &
            read <started; kill -$signal $!; wait $! || echo $?
        done
        echo undisturbed >go; wait $bystander; cat bystander";
    ensure_eq(
        user.works(script)?,
        "130\n143\n137\nwaiting\nundisturbed\n".into(),
    )?;
    has_ended(user, "7772")
}

/// The first command's output is not read until the second has ended.
fn slow_reader(user: &User) -> Result<()> {
    let script = "ferro exec -- head -c 8000000 /dev/zero | {
            head -c 100000 >/dev/null; ferro exec -- head -c 3000000 /dev/zero </dev/null | wc -c; wc -c
        }";
    ensure_eq(user.works(script)?, "3000000\n7900000\n".into())
}

fn server(user: &User) -> Result<()> {
    let pair = "ferro exec --node all --server 0 -- sh -c '[ $FERRO_NODE = 0 ] && exec sleep 7773; exit $0'";
    ensure_eq(
        user.tries(&format!("{pair} 0"))?.with_status(0)?.stderr,
        String::new(),
    )?;
    user.tries(&format!("{pair} 3"))?.with_status(3)?;
    has_ended(user, "7773")?;
    // One that is left in the background stays for later commands.
    user.works("ferro exec -- sh -c 'sleep 7774 &'; ferro exec -- pkill -fx 'sleep 7774'")
        .map(drop)
}

fn terminal(user: &User) -> Result<()> {
    let script = r#"echo 'for fd in 0 1 2; do [ -t $fd ] && printf T || printf -; done; echo' >which
        ferro exec -- sh which
        cat >typed <<'END'
            stty rows 31 cols 97; before=$(stty -g)
            ferro exec -- sh -c 'sh which; stty size; echo $TERM'
            ferro exec -- sh which 2>/dev/null
            ferro exec -- sh which </dev/null
            ferro exec --node all -- sh which
            ferro exec -- sh -c 'sleep 7775 >/dev/null 2>&1 &'; ferro exec -- pkill -fx 'sleep 7775'
            ferro exec -- no-such-tool || echo status $?
            (until [ -e busy ]; do sleep 0.1; done; printf '\3' >keyboard) &
            ferro exec -- sh -c 'trap "exit 9" INT; touch busy; while :; do sleep 1; done' || echo status $?
            [ $before = $(stty -g) ] && echo restored
END
        mkfifo keyboard; TERM=vt220 script -qec 'bash -e typed' /dev/null <>keyboard"#;
    let screen = user.works(script)?;
    contains_in_order(
        &screen,
        &[
            "---\nTTT\r\n31 97\r\nvt220\r\nTT-\r\n-TT\r\n",
            "node1: -TT\r\n",
            "status 127",
            "status 9",
            "restored",
        ],
    )
}

fn kernel_warning(user: &User) -> Result<()> {
    let warn = "ferro exec --node 1 -- sh -c 'echo \"<4>WARNING: made up by the test\" >/dev/kmsg'";
    user.is_refused(warn, "node1's kernel reported a bug: WARNING: made up")?;
    ensure_eq(
        user.tries("ferro exec -- true")?.with_status(0)?.stderr,
        String::new(),
    )?;

    // A report belongs to the command that has printed it, even while that is still running.
    let script = r#"mkfifo report end
        ferro exec -- sh -c 'echo "<4>WARNING: again" >/dev/kmsg; read line' <>end 2>report &
        exec 3<report; grep -q again <&3; ferro exec -- true; echo >end; wait $! || echo $?"#;
    ensure_eq(user.works(script)?, "125\n".into())
}

/// A directory that was not shared at the start, and then another in its place.
fn other_directory(user: &User) -> Result<()> {
    let script = "for text in first second; do
            rm -rf ../other; mkdir ../other; echo $text >../other/in
            (cd ../other; ferro exec --node 1 -- cp in out; cat out)
        done
        ferro exec -- sh -c '! touch ../lost'";
    ensure_eq(user.works(script)?, "first\nsecond\n".into())
}

fn mmap_locks_modes(user: &User) -> Result<()> {
    let program = r#"
import fcntl, mmap, os
file = os.open("mapped", os.O_RDWR)
with mmap.mmap(file, 0, mmap.MAP_SHARED) as memory:
    memory[:5] = b"guest"
for lock in fcntl.flock, fcntl.lockf:
    lock(file, fcntl.LOCK_EX)
    if os.fork() == 0:
        try:
            lock(os.open("mapped", os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("held", flush=True)
        os._exit(0)
    os.wait()
"#;
    std::fs::write(user.file("map.py"), program)?;
    let script = "echo 'host. data' >mapped; ferro exec --node 1 -- cat mapped
        ferro exec -- sh -ec 'python3 map.py; chmod 751 mapped; ln -s mapped link'
        ferro exec --node 1 -- sh -ec 'cat link; stat -c %a mapped'; cat mapped; stat -c %a mapped";
    ensure_eq(
        user.works(script)?,
        "host. data\nheld\nheld\nguest data\n751\nguest data\n751\n".into(),
    )
}

fn shell(user: &User) -> Result<()> {
    let script = "ferro exec -- sh -c 'echo same >/tmp/cluster'
        echo 'cat /tmp/cluster' | ferro shell; echo 'cat /tmp/cluster' | ferro shell --name default";
    ensure_eq(user.works(script)?, "same\nsame\n".into())
}

fn fault_and_down(user: &User) -> Result<()> {
    let script =
        "ferro fault drop nth=1 opcode=send owner=user; ferro fault --name default rnr qp=0x777
        ferro exec --node all -- sh -c '[ $FERRO_NODE = 0 ] && exec ibv_rc_pingpong -n 5
            ssh node0 ferro-await listener 18515; ibv_rc_pingpong -n 5 node0'";
    user.tries(script)?
        .with_status(0)?
        .stderr_contains("owner=user) hit node1")?;
    let down = user.tries("ferro down")?.with_status(125)?;
    contains_in_order(
        &down.stderr,
        &["owner=user) fired", "(rnr qp=0x777) had to fire"],
    )?;
    nothing_is_left(user)
}

fn nothing_is_left(user: &User) -> Result<()> {
    user.tries("ferro status")?.with_status(1)?;
    ensure_eq(
        user.works("find $TMPDIR -mindepth 2; find . -type s")?,
        String::new(),
    )?;
    has_no_process(user)
}

fn has_no_process(user: &User) -> Result<()> {
    eventually(|| ensure_eq(user.works(&format!("{NAMED}; named '*'"))?, String::new()))
}

fn crash(trigger: &str, cause: &str) -> Result<()> {
    let Session(user) = &Session::start("ferro up --control socket")?;
    user.works(&format!("{NAMED}\n{trigger}"))?;
    has_no_process(user)?;
    contains_in_order(
        &user.tries("ferro status")?.with_status(125)?.stdout(),
        &["has crashed", cause],
    )?;
    user.is_refused("ferro exec -- true", cause)?;
    user.tries("ferro down")?
        .with_status(0)?
        .stderr_contains("had crashed")?;
    nothing_is_left(user)
}
