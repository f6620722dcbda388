// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A bundle, in the barest place that it must work in.

use crate::harness::{Harness, Outcome};
use crate::support::caller::{all_end, descendants, Finished};
use crate::support::root::script;
use crate::support::user::{shows_demo, User};
use crate::support::{contains_in_order, ensure_eq, output_of};
use anyhow::{bail, ensure, Result};
use ferro_cluster::Kernel;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

type Step = fn(&User) -> Result<()>;

const STEPS: [(&str, Step); 6] = [
    ("contents", contents),
    ("demo", |user| {
        shows_demo(Finished::wait(start(user, "\"$ferro\" demo")?)?)
    }),
    ("job-with-fault", job_with_fault),
    ("up-and-exec", up_and_exec),
    ("killed", killed),
    ("refusals", refusals),
];

pub fn cases(harness: &mut Harness) -> Result<()> {
    let mut unpacked = None;
    let has_second_user =
        output_of(Command::new("chroot").args(["--userspec=54321:54321", "/", "true"]));
    for (name, step) in STEPS {
        if has_second_user.is_err() && harness.wants(name) && !harness.lists(name) {
            harness.record(
                name,
                Outcome::Skipped("only root can be another user".into()),
            );
            continue;
        }
        harness.case(name, |harness| {
            harness.build(&Kernel::Stock)?;
            match unpacked.get_or_insert_with(unpack) {
                Ok(user) => step(user),
                Err(error) => bail!("{error:#}"),
            }
        });
    }
    Ok(())
}

fn unpack() -> Result<User> {
    let user = User::new()?;
    user.works("ferro bundle --package libxxhash-dev --output 'the bundle.tar.zst'")?;
    let size = user.file("the bundle.tar.zst").metadata()?.len();
    ensure!(size <= 1_000_000_000, "the bundle has {size} bytes");
    output_of(script("bundle/trial").arg("unpack").arg(user.file("")))?;
    Ok(user)
}

/// Starts a script as a plain user of that system. `$ferro` is the bundle's command.
fn start(user: &User, text: &str) -> Result<Child> {
    let mut trial = script("bundle/trial");
    trial.arg("run").arg(user.file("")).arg(text);
    Ok(trial
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?)
}

fn run(user: &User, text: &str) -> Result<Finished> {
    Finished::wait(start(user, text)?)
}

fn contents(user: &User) -> Result<()> {
    let script = r#"cd "${ferro%/*}"
        unshare -U true 2>&1 | grep 'not permitted' >&2; touch new 2>&1 | grep 'Read-only' >&2
        grep -E '^(ferro|linux-modules-.*|gcc|libxxhash-dev|qemu-system-x86) ' packages.txt
        grep -v '^#' packages.txt | while read -r name _; do [ -s licences/$name ] || echo "no licence: $name"; done"#;
    let list = run(user, script)?.with_status(0)?.stdout();
    contains_in_order(
        &list,
        &[
            "ferro 0.",
            "linux=7.",
            "\ngcc 4:",
            "\nlibxxhash-dev 0.",
            "BSD-2-clause",
            "qemu=1:11.",
        ],
    )?;
    ensure!(!list.contains("no licence"), "{list}");
    Ok(())
}

fn job_with_fault(user: &User) -> Result<()> {
    let script = r#"cp "${ferro%/*}/source/samples/examples/prog.c" .
        "$ferro" run --nodes 2 --timeout 300 --package libxxhash-dev --fault 'drop nth=1 opcode=send owner=user' -- sh -ec '
            gcc -o /tmp/prog prog.c -lrdmacm -libverbs -lxxhash; /tmp/prog
            cat /sys/class/infiniband/ferro0/ports/1/hw_counters/retransmissions >count$FERRO_NODE'
        [ $(cat count1) -gt 0 ]"#;
    let finished = run(user, script)?.with_status(0)?;
    contains_in_order(
        &finished.stdout(),
        &["node0: received \"hello from node1\""],
    )?;
    finished.stderr_contains("owner=user) fired once")
}

/// The user's files are root's in the guest, and stay the user's on the host.
fn up_and_exec(user: &User) -> Result<()> {
    let script = r#""$ferro" up --nodes 2 >&2; trap '"$ferro" down' EXIT; echo >mine
        "$ferro" exec --node 1 -- sh -ec 'stat -c %u:%g mine; touch made; chown 7:7 made'; stat -c %u:%g made
        "$ferro" exec --core -- sh -c 'kill -SEGV $$' || [ -s core.node0.sh.* ]"#;
    ensure_eq(
        run(user, script)?.with_status(0)?.stdout(),
        "0:0\n54321:54321\n".into(),
    )
}

fn killed(user: &User) -> Result<()> {
    let mut launcher = start(
        user,
        r#"exec "$ferro" run --nodes 2 -- sh -c 'echo up; sleep 9999'"#,
    )?;
    let mut line = String::new();
    BufReader::new(launcher.stdout.as_mut().expect("stdout is piped")).read_line(&mut line)?;
    let started = descendants(launcher.id())?;
    launcher.kill()?;
    launcher.wait()?;
    ensure!(
        line.ends_with("up\n") && started.len() == 5,
        "{line:?} from {started:?}"
    );
    all_end(&started)
}

fn refusals(user: &User) -> Result<()> {
    for (arguments, cause) in [
        ("native -- true", "cannot do `native`"),
        ("test", "cannot do `test`"),
        ("bench peers", "cannot do `bench`"),
        ("bundle --output x", "cannot do `bundle`"),
        ("run --kernel debug -- true", "cannot do --kernel debug"),
        ("run --gdb socket -- true", "cannot do --gdb"),
        ("up --package tgt", "cannot add the package tgt"),
    ] {
        run(user, &format!("\"$ferro\" {arguments}"))?
            .with_status(125)?
            .stderr_contains(cause)?;
    }
    Ok(())
}
