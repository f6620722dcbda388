// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The Debian packages and the recipes of `installing.rst`, on a plain system with no checkout.

mod debian;

use crate::harness::Harness;
use crate::support::root::{self, script, stock_release, SOURCE};
use crate::support::user::User;
use crate::support::{ensure_eq, output_of};
use anyhow::{bail, ensure, Context, Result};
use debian::{from_manual, System};
use ferro_cluster::{runtime, Kernel, LinkLayer};
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

/// What a booting system does for the devices that it finds.
const COLDPLUG: &str = "/usr/lib/systemd/systemd-udevd --daemon
    udevadm trigger --action=add --subsystem-match=pci --attr-match=vendor=0x1af4
    udevadm settle --timeout=300";

/// What udev would run. The debug kernel lacks features that udev needs.
const BY_MODALIAS: &str = "modprobe $(cat /sys/bus/pci/devices/0000:01:00.0/modalias)";

/// A system with the packages installed.
struct Installed {
    system: System,
    before: BTreeSet<String>,
}

type Step = fn(&Installed) -> Result<()>;

const STEPS: [(&str, Step); 7] = [
    ("install", contents),
    ("dependencies", dependencies),
    ("man-pages", man_pages),
    ("completions", completions),
    ("command", command),
    ("own-qemu", own_qemu),
    ("purge", purge),
];

// Both are batches, since scripts/ferro makes the plain root only for a filter that names the suite.
pub fn cases(harness: &mut Harness) -> Result<()> {
    harness.batch(|harness, _| {
        harness.build(&Kernel::Stock)?;
        let mut installed = None;
        for (name, step) in STEPS {
            harness.case(name, |_| match installed.get_or_insert_with(install) {
                Ok(installed) => step(installed),
                Err(error) => bail!("{error:#}"),
            });
        }
        harness.case("refusals", |_| refusals());
        Ok(())
    })
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    harness.batch(|harness, _| {
        harness.build(&Kernel::Stock)?;
        harness.case("own-qemu-roce", |_| own_qemu_roce());
        harness.case("own-kernel", |_| own_kernel());
        harness.case("cloud-kernel", |_| cloud_kernel());
        harness.case("installed-demo", |_| installed_demo());
        Ok(())
    })
}

/// Runs `ferro package`, and moves what it made to `directory`.
fn package(user: &User, options: &[&str], directory: &Path) -> Result<()> {
    let arguments = [&["package", "--no-build", "--output", "new debs"], options].concat();
    let printed = user.ferro(&arguments)?.with_status(0)?.stdout();
    ensure_eq(printed.lines().count(), 4)?;
    fs::create_dir_all(directory)?;
    for path in printed.lines().map(Path::new) {
        let name = path.file_name().context("an empty line")?;
        fs::copy(root::under_host(path), directory.join(name))?;
    }
    Ok(())
}

fn install() -> Result<Installed> {
    let system = System::new()?;
    package(&User::new()?, &[], &system.root.join("root/debs"))?;
    let before = system.files()?;
    system.shell(&from_manual("apt install")?)?;
    Ok(Installed { system, before })
}

fn contents(Installed { system, .. }: &Installed) -> Result<()> {
    let listing = system.shell("for deb in debs/*; do dpkg-deb --contents $deb; done")?;
    let modes = ["drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--", "lrwxrwxrwx"];
    for line in listing.lines() {
        let is_plain = |mode| line.starts_with(&format!("{mode} root/root "));
        ensure!(modes.into_iter().any(is_plain), "odd mode or owner: {line}");
    }
    let names = "$(dpkg-query -Wf '${Package} ' 'ferro*')";
    ensure_eq(system.shell(&format!("dpkg --verify {names}"))?, "".into())?;
    let notices =
        format!("for name in {names}; do grep -l GPL-2 /usr/share/doc/$name/copyright; done");
    ensure_eq(system.shell(&notices)?.lines().count(), 4)?;

    let kinds = output_of(Command::new("sh").current_dir(&system.root).args([
        "-c",
        "file usr/bin/ferro-emulator usr/lib/*/libibverbs/libferro-* usr/lib/modules/*/updates/*",
    ]))?;
    ensure!(
        kinds.matches(", stripped").count() == 2
            && kinds.matches("ELF").count() == 3
            && !kinds.contains("debug_info"),
        "{kinds}"
    );
    Ok(())
}

/// Edits one package in a copy of dpkg's status, and checks which dependency apt then finds unmet.
fn dependencies(Installed { system, .. }: &Installed) -> Result<()> {
    for (edit, broken) in [
        ("", None),
        (
            "/^Package: libibverbs1$/,/^$/s/^Version: .*/&+deb13u9/",
            None,
        ),
        (
            "/^Package: libibverbs1$/,/^$/s/^Version: /&1/",
            Some("ferro-provider : Depends: libibverbs1"),
        ),
        (
            "s/^Package: linux-modules-.*/&-other/",
            Some(": Depends: linux-modules-"),
        ),
    ] {
        let checked = system.shell(&format!(
            "mkdir /tmp/other; trap 'rm -r /tmp/other' EXIT
             sed '{edit}' /var/lib/dpkg/status >/tmp/other/status
             apt-get check -o Dir::State::status=/tmp/other/status -o Dir::Cache::pkgcache="
        ));
        match (checked, broken) {
            (Ok(_), None) => {}
            (Err(error), Some(cause)) if error.to_string().contains(cause) => {}
            (other, _) => bail!("after {edit:?}, apt said {other:?}"),
        }
    }
    Ok(())
}

fn man_pages(Installed { system, .. }: &Installed) -> Result<()> {
    let options = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| c != '-' && !c.is_ascii_alphabetic());
        let options = words.filter(|word| word.starts_with("--"));
        options.map(Into::into).collect()
    };
    for program in [
        "ferro",
        "ferro run",
        "ferro up",
        "ferro exec",
        "ferro native",
        "ferro bundle",
        "ferro shell",
        "ferro fault",
        "ferro build",
        "ferro package",
        "ferro-emulator",
    ] {
        let name = program.replace(' ', "-");
        let help = options(&system.shell(&format!("{program} --help"))?);
        let page = options(&system.shell(&format!("man --no-hyphenation {name}"))?);
        let missing = Vec::from_iter(help.difference(&page));
        ensure!(
            !help.is_empty() && missing.is_empty(),
            "man {program} lacks {missing:?}"
        );
    }
    Ok(())
}

fn completions(Installed { system, .. }: &Installed) -> Result<()> {
    let complete = "source /usr/share/bash-completion/completions/ferro
        COMP_WORDS=(ferro run --nod); COMP_CWORD=2; _ferro ferro --nod run; echo $COMPREPLY";
    ensure_eq(
        system.shell(&format!("bash -c '{complete}'"))?,
        "--nodes\n".into(),
    )?;
    let installed = "cd /usr/share; for program in ferro ferro-emulator; do
        for file in bash-completion/completions/$program zsh/vendor-completions/_$program \\
            fish/vendor_completions.d/$program.fish; do grep -l capture-limit $file; done; done";
    ensure_eq(system.shell(installed)?.lines().count(), 6)
}

/// The link in `/usr/bin` finds the source, whose lock file is complete.
fn command(Installed { system, .. }: &Installed) -> Result<()> {
    let help = output_of(Command::new(runtime::file("programs/ferro")?).arg("--help"))?;
    ensure_eq(system.shell("ferro --help")?, help)?;
    system.shell("test -s /usr/share/doc/ferro/Documentation/installing.rst")?;
    let read =
        "cd usr/share/ferro/*; ls Kbuild drivers; cd samples; cargo tree --locked --workspace";
    let mut shell = Command::new("sh");
    output_of(shell.current_dir(&system.root).args(["-ec", read])).map(drop)
}

fn own_qemu(Installed { system, .. }: &Installed) -> Result<()> {
    system.pingpong(&system.kernel(&stock_release()?), COLDPLUG, LinkLayer::Ib)
}

fn own_qemu_roce() -> Result<()> {
    let Installed { system, .. } = install()?;
    let load = format!(
        "{COLDPLUG}; modprobe virtio_net; udevadm settle --timeout=300
         /busybox ip link set $(cd /sys/class/net; echo e*) up"
    );
    system.pingpong(&system.kernel(&stock_release()?), &load, LinkLayer::Roce)
}

fn purge(Installed { system, before }: &Installed) -> Result<()> {
    let mentions = || system.shell("cat /usr/lib/modules/*/modules.alias | grep -cw ferro || :");
    ensure_eq(mentions()?, "1\n".into())?;
    system.shell(&from_manual("apt purge")?)?;
    ensure_eq(mentions()?, "0\n".into())?;
    let after = system.files()?;
    let changed = Vec::from_iter(before.symmetric_difference(&after));
    ensure!(changed.is_empty(), "left behind, or lost: {changed:?}");
    Ok(())
}

fn refusals() -> Result<()> {
    let user = User::new()?;
    fs::write(user.file("text"), "not a module\n")?;
    let module = runtime::file("module-stock/ferro.ko")?;
    fs::copy(module, user.file("ferro.ko"))?;
    for (options, cause) in [
        ("--kernel=6.12.48+deb13-amd64", "give it to --module"),
        ("--module=absent", "no such file"),
        ("--module=text", "not an uncompressed ferro.ko"),
        ("--module=ferro.ko --kernel=7.3.0", "is for Linux"),
        ("--output=text/debs", "cannot write packages"),
    ] {
        let arguments = Vec::from_iter(
            ["package", "--no-build", "--output=debs"]
                .into_iter()
                .chain(options.split(' ')),
        );
        user.ferro(&arguments)?
            .with_status(125)?
            .stderr_contains(cause)?;
    }
    ensure!(!user.file("debs").exists(), "a refusal left a directory");
    Ok(())
}

/// The debug kernel's tree stands in for the user's own.
fn own_kernel() -> Result<()> {
    let (user, system) = (User::new()?, System::new()?);
    let tree = output_of(script("setup/kernel").arg("debug"))?;
    let tree = Path::new(tree.trim_end());
    let release = fs::read_to_string(tree.join("include/config/kernel.release"))?;
    let release = release.trim_end();
    let mut copy = Command::new("cp");
    output_of(
        copy.arg("-rT")
            .arg(tree.join("installed"))
            .arg(&system.root),
    )?;

    let out = system.root.join("tmp/out");
    let mut make = Command::new("sh");
    make.current_dir(SOURCE)
        .env("LLVM", "1")
        .env("KERNEL", tree);
    make.env("OUT", &out).env("GUEST", &system.root);
    output_of(make.args(["-ec", &from_manual("make -C")?]))?;

    fs::copy(out.join("ferro.ko"), user.file("ferro.ko"))?;
    let debs = system.root.join("root/debs");
    package(&user, &["--module", "ferro.ko"], &debs)?;
    let depends = system.shell("dpkg-deb --field debs/ferro-modules-* Depends")?;
    ensure!(
        depends.ends_with(&format!("linux-image-{release}\n")),
        "{depends}"
    );
    system.shell("apt install ./debs/ferro-provider_* ./debs/ferro-emulator_*")?;
    system.pingpong(
        &tree.join("arch/x86/boot/bzImage"),
        BY_MODALIAS,
        LinkLayer::Ib,
    )
}

fn cloud_kernel() -> Result<()> {
    let (user, system) = (User::new()?, System::new()?);
    let flavour = |name| Ok::<_, anyhow::Error>(stock_release()?.replace("-amd64", name));
    user.ferro(&[
        "package",
        "--no-build",
        "--kernel",
        &flavour("-absent-amd64")?,
    ])?
    .with_status(125)?
    .stderr_contains("Debian has no kernel")?;

    let release = flavour("-cloud-amd64")?;
    package(
        &user,
        &["--kernel", &release],
        &system.root.join("root/debs"),
    )?;
    for file in ["etc/resolv.conf", "etc/hosts"] {
        // A host may lack either.
        let _ = fs::copy(Path::new("/").join(file), system.root.join(file));
    }
    system.shell(&format!(
        "apt update; apt install --no-install-recommends ./debs/*.deb linux-binary-unsigned-{release}"
    ))?;
    system.pingpong(&system.kernel(&release), COLDPLUG, LinkLayer::Ib)
}

/// The packaged command builds everything anew, from a tree that it cannot write to.
fn installed_demo() -> Result<()> {
    let user = User::new()?;
    package(&user, &[], &user.file("debs"))?;
    let mut unpack = Command::new("sh");
    unpack.current_dir(user.file(""));
    output_of(unpack.args(["-c", "dpkg-deb --extract debs/ferro_*.deb system"]))?;
    user.with_borrowed_cache()?
        .demo("mount --bind -o ro system system; system/usr/bin/ferro demo")
}
