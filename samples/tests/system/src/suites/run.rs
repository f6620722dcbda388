// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What `scripts/ferro run` and `shell` promise, tried from the host as a user would.

use crate::harness::Harness;
use crate::support::caller::{descendants, Caller};
use crate::support::user::User;
use crate::support::{contains_in_order, ensure_eq};
use anyhow::{ensure, Result};
use ferro_cluster::Kernel;
use rustix::process::{kill_process, Pid, Signal};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::{Duration, Instant};

type Case = fn(&Caller) -> Result<()>;

const CASES: [(&str, Case); 14] = [
    ("arguments-streams-status", arguments_streams_status),
    ("input-and-shares", input_and_shares),
    ("verbs-program", verbs_program),
    ("several-nodes", several_nodes),
    ("missing-command", missing_command),
    ("refusals", refusals),
    ("timeout", timeout),
    ("failure-ends-the-others", failure_ends_the_others),
    ("kernel-warning", kernel_warning),
    ("kernel-panic", kernel_panic),
    ("signals-side-by-side", signals_side_by_side),
    ("shell", shell),
    ("help", help),
    ("enter", enter),
];

pub fn cases(harness: &mut Harness) -> Result<()> {
    for (name, case) in CASES {
        harness.case(name, |harness| {
            harness.build(&Kernel::Stock)?;
            case(&Caller::new()?)
        });
    }
    Ok(())
}

fn arguments_streams_status(caller: &Caller) -> Result<()> {
    // The background process keeps stdout open, which must not keep the run going.
    let script = r#"printf '[%s]' "$@"; printf oops >&2; sleep 9999 & exit 42"#;
    let words = ["", "a b", "$HOME;*", "'\"\\", "x\ny", "--nodes", "é"];
    let finished = caller.run(
        &[&["--", "sh", "-c", script, "sh"], &words[..]].concat(),
        b"",
    )?;
    ensure_eq(
        finished.stdout(),
        words.map(|word| format!("[{word}]")).concat(),
    )?;
    ensure_eq((finished.status, finished.stderr), (42, "oops".into()))
}

fn input_and_shares(caller: &Caller) -> Result<()> {
    let input: Vec<u8> = (0..1_000_003_u32).map(|i| (i ^ (i >> 8)) as u8).collect();
    fs::create_dir(caller.file("../more"))?;
    fs::write(caller.file("../more/in"), "shared\n")?;
    // What is written beside the shares would be lost, so it must fail.
    let script = "tee copy; pwd >../more/out; cat ../more/in >&2
        if touch ../lost 2>/dev/null; then exit 1; fi; touch /tmp/own ~/own";
    let finished = caller.run(&["--share", "../more", "--", "sh", "-ec", script], &input)?;
    ensure_eq((finished.status, finished.stderr), (0, "shared\n".into()))?;
    ensure!(
        finished.stdout == input && fs::read(caller.file("copy"))? == input,
        "the data changed"
    );
    ensure_eq(
        fs::read_to_string(caller.file("../more/out"))?,
        format!("{}\n", caller.directory.display()),
    )
}

fn verbs_program(caller: &Caller) -> Result<()> {
    let source = r#"
        #include <infiniband/verbs.h>
        #include <stdio.h>
        int main(void) {
            struct ibv_device *device = ibv_get_device_list(NULL)[0];
            struct ibv_port_attr port;
            if (ibv_query_port(ibv_open_device(device), 1, &port)) return 1;
            printf("%s %s %d\n", ibv_get_device_name(device), ibv_port_state_str(port.state), port.lid);
        }"#;
    fs::write(caller.file("port.c"), source)?;
    let script = "gcc port.c -libverbs; ./a.out; ulimit -l; ip route show default";
    let finished = caller
        .run(&["--", "sh", "-ec", script], b"")?
        .with_status(0)?;
    ensure_eq(finished.stdout(), "ferro0 active 1\nunlimited\n".into())
}

fn several_nodes(caller: &Caller) -> Result<()> {
    // node0 fails too, but only once node1's command has been gone for longer than the grace period.
    let script = r#"echo $FERRO_NODE/$FERRO_NODES $(cat /sys/class/infiniband/ferro0/ports/1/lid)
        if [ $FERRO_NODE = 1 ]; then printf bye >&2; echo $$ >pid; exit 3; fi
        until [ -s pid ]; do sleep 0.1; done
        ssh node1 "while [ -e /proc/$(cat pid) ]; do sleep 0.1; done; sleep 6; hostname"; exit 4"#;
    let finished = caller
        .run(
            &["--nodes", "2", "--keep-going", "--", "sh", "-c", script],
            b"",
        )?
        .with_status(3)?;
    let stdout = finished.stdout();
    let mut lines: Vec<_> = stdout.lines().collect();
    lines.sort_unstable();
    ensure_eq(
        lines,
        vec!["node0: 0/2 0x1", "node0: node1", "node1: 1/2 0x2"],
    )?;
    ensure_eq(finished.stderr, "node1: bye\n".into())
}

fn missing_command(caller: &Caller) -> Result<()> {
    caller
        .run(&["--", "no-such-tool"], b"")?
        .with_status(127)?
        .stderr_contains("no-such-tool: command not found")
}

fn refusals(caller: &Caller) -> Result<()> {
    for (option, value, cause) in [
        ("--nodes", "17", "from 1 to 16"),
        ("--share", "absent", "not a directory"),
        ("--share", "/usr", "would hide"),
    ] {
        caller
            .run(&[option, value, "--", "true"], b"")?
            .with_status(125)?
            .stderr_contains(cause)?;
    }
    Ok(())
}

/// Nobody reads the capture, and a send waits for ever.
fn timeout(caller: &Caller) -> Result<()> {
    ensure!(
        Command::new("mkfifo")
            .arg(caller.file("fifo"))
            .status()?
            .success(),
        "no FIFO"
    );
    let _unread = File::options()
        .read(true)
        .write(true)
        .open(caller.file("fifo"))?;
    let script = "ibv_rc_pingpong -s 300000 & ferro-await listener 18515; ibv_rc_pingpong -s 300000 localhost";
    let options = [
        "--timeout",
        "10",
        "--capture",
        "fifo",
        "--fault",
        "rnr after=1",
    ];
    let finished = caller.run(&[&options[..], &["sh", "-c", script]].concat(), b"")?;
    contains_in_order(
        &finished.with_status(124)?.stderr,
        &[
            "timed out after 10 s; still running on node0",
            "send of 300000 bytes",
            "has waited",
            "its pipe was not read in time",
        ],
    )
}

/// node1's status is 124, which must not be mistaken for a timeout.
fn failure_ends_the_others(caller: &Caller) -> Result<()> {
    let script = "[ $FERRO_NODE = 0 ] && exec sleep 9999
        ferro-await --timeout 1 listener 9
        echo '<4>WARNING: made up by the test' >/dev/kmsg; exit 124";
    let finished = caller.run(&["--nodes", "2", "--sm=static", "sh", "-c", script], b"")?;
    contains_in_order(
        &finished.with_status(124)?.stderr,
        &[
            "ferro-await: waited 1 s on node1 for a listener on TCP port 9",
            "the command failed on node1 with status 124, so it is killed on node0",
            "WARNING: made up by the test",
        ],
    )
}

fn kernel_warning(caller: &Caller) -> Result<()> {
    let script = "echo '<4>WARNING: made up by the test' >/dev/kmsg";
    caller
        .run(&["--", "sh", "-c", script], b"")?
        .with_status(125)?
        .stderr_contains("WARNING: made up by the test")
}

fn kernel_panic(caller: &Caller) -> Result<()> {
    let script = "echo c >/proc/sysrq-trigger";
    caller
        .run(&["--", "sh", "-c", script], b"")?
        .with_status(125)?
        .stderr_contains("sysrq_handle_crash")
}

fn signals_side_by_side(caller: &Caller) -> Result<()> {
    let start = |signal| {
        Ok((
            signal,
            caller.start(&["--", "sh", "-c", "echo up; sleep 9999"])?,
        ))
    };
    let mut runs = [Signal::INT, Signal::TERM, Signal::KILL]
        .map(start)
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    for (_, run) in &mut runs {
        let mut line = String::new();
        BufReader::new(run.stdout.as_mut().expect("stdout is piped")).read_line(&mut line)?;
        ensure_eq(line, "up\n".into())?;
    }
    for (signal, mut run) in runs {
        let started = descendants(run.id())?;
        for program in ["qemu-system-x86", "ferro-emulator"] {
            ensure!(
                started.iter().any(|process| process.name == program),
                "no {program} in {started:?}"
            );
        }
        kill_process(Pid::from_child(&run), signal)?;
        ensure!(
            !run.wait()?.success(),
            "a run ended by {signal:?} succeeded"
        );
        let deadline = Instant::now() + Duration::from_secs(60);
        while let Some(process) = started.iter().find(|process| process.is_running()) {
            ensure!(Instant::now() < deadline, "{process:?} outlived {signal:?}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    Ok(())
}

fn shell(caller: &Caller) -> Result<()> {
    // The terminal echoes what is typed, so the expected output must not appear in the input.
    let finished = caller
        .shell("echo $((6 * 7)) $(tty) $(stty size); exit 5\n")?
        .with_status(5)?;
    ensure!(
        finished.stdout().contains("42 /dev/pts/0 31 97"),
        "the shell printed {:?}",
        finished.stdout()
    );
    Ok(())
}

/// Help needs no cache.
fn help(_: &Caller) -> Result<()> {
    let user = User::with_own_cache()?;
    for (arguments, usage) in [
        (&["--help"][..], "Usage: scripts/ferro [COMMAND]"),
        (&["run", "--help"], "--nodes <N>"),
        (&["help", "bench"], "--rounds <N>"),
    ] {
        contains_in_order(&user.ferro(arguments)?.with_status(0)?.stdout(), &[usage])?;
    }
    ensure!(!user.file("cache").exists(), "the help made a cache");
    Ok(())
}

/// What cargo needs of a runner: the program gets its arguments and directory, and its status
/// comes back. The `host` suite runs an integration test in the same environment.
fn enter(caller: &Caller) -> Result<()> {
    let program = "#!/bin/sh\ncat \"$1\"; pwd; test -d \"$FERRO_RUNTIME/debian\" && exit 7";
    fs::write(caller.file("program"), program)?;
    fs::set_permissions(caller.file("program"), fs::Permissions::from_mode(0o755))?;
    fs::write(caller.file("in put"), "read from ")?;
    let finished = caller.ferro("enter", &["./program", "in put"])?;
    let expected = format!("read from {}\n", caller.directory.display());
    ensure_eq(finished.with_status(7)?.stdout(), expected)?;
    let missing = caller.ferro("enter", &["./absent"])?;
    missing
        .with_status(125)?
        .stderr_contains("./absent is not a program")
}
