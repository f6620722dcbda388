// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A user at a shell on the host, in a scratch directory, with this run's cache or a private one.

use crate::support::caller::{Caller, Finished};
use crate::support::output_of;
use crate::support::root::{self, HOST};
use anyhow::{ensure, Result};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

pub struct User {
    caller: Caller,
    cache: PathBuf,
}

impl User {
    /// Shares the cache of this run.
    pub fn new() -> Result<Self> {
        Ok(Self {
            caller: Caller::new()?,
            cache: root::env_path("FERRO_CACHE")?,
        })
    }

    /// Has the cache `cache`, which does not exist yet.
    pub fn with_own_cache() -> Result<Self> {
        let caller = Caller::new()?;
        let cache = caller.directory.join("cache");
        Ok(Self { caller, cache })
    }

    /// Changes to a cache of their own, which has links to this run's root and stock kernel.
    pub fn with_borrowed_cache(mut self) -> Result<Self> {
        let link = r#"cd "$0"; mkdir "$1"; cp -al --parents "roots/${FERRO_ROOT##*/}" \
            linux/*/source linux/*/stock* "$1""#;
        let own = self.caller.directory.join("cache");
        let caches = [&self.cache, &own].map(|cache| root::under_host(cache));
        output_of(Command::new("sh").args(["-ec", link]).args(caches))?;
        self.cache = own;
        Ok(self)
    }

    /// Where a file of their directory appears in the root.
    pub fn file(&self, name: &str) -> PathBuf {
        self.caller.file(name)
    }

    /// Starts a script, whose mounts are its own. `$FERRO_SOURCE` is the clone.
    pub fn start(&self, script: &str, arguments: &[&str]) -> Result<Child> {
        // nsenter undoes the chroot, inside which the kernel refuses to create user namespaces.
        let mut command = Command::new("nsenter");
        command
            .args(["--mount=/proc/self/ns/mnt", "unshare", "--mount-proc"])
            .args(["env", "--chdir"])
            .arg(&self.caller.directory)
            .args(["sh", "-ec", script, "sh"])
            .args(arguments)
            .env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
            .env("FERRO_CACHE", &self.cache);
        if let Ok(certificates) = root::env_path("CARGO_HTTP_CAINFO") {
            let on_host = Path::new("/").join(certificates.strip_prefix(HOST)?);
            command.env("SSL_CERT_FILE", on_host);
        }
        let piped = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(piped.stdin(Stdio::null()).spawn()?)
    }

    pub fn shell(&self, script: &str) -> Result<Finished> {
        Finished::wait(self.start(script, &[])?)
    }

    pub fn ferro(&self, arguments: &[&str]) -> Result<Finished> {
        Finished::wait(self.start(r#"exec "$FERRO_SOURCE/scripts/ferro" "$@""#, arguments)?)
    }

    /// Runs a script that must succeed, and returns its stdout. It has the command `ferro`, and
    /// `ferro up` reaches no cluster of anyone else's.
    pub fn works(&self, script: &str) -> Result<String> {
        Ok(self.tries(script)?.with_status(0)?.stdout())
    }

    /// The same, with any result.
    pub fn tries(&self, script: &str) -> Result<Finished> {
        let prepare = r#"top=${PWD%/*}; export TMPDIR=$top/tmp PATH=$top/bin:$PATH
            [ -e "$TMPDIR" ] || { mkdir "$TMPDIR" "$top/bin"; ln -s "$FERRO_SOURCE/scripts/ferro" "$top/bin"; }
            exec env --default-signal timeout 900 bash -ec "$1""#;
        Finished::wait(self.start(prepare, &[script])?)
    }

    /// Runs a script that Ferro must refuse, with this in its message.
    pub fn is_refused(&self, script: &str, cause: &str) -> Result<()> {
        self.tries(script)?.with_status(125)?.stderr_contains(cause)
    }

    /// Runs a script as an account that is not root. Its home is the directory `tester`.
    pub fn unprivileged(&self, script: &str) -> Result<Finished> {
        let switch = r#"exec "$FERRO_SOURCE/scripts/package/trial/as-user" "$PWD" sh -ec "$1""#;
        Finished::wait(self.start(switch, &[script])?)
    }

    /// Runs a script that includes the demo.
    pub fn demo(&self, script: &str) -> Result<()> {
        shows_demo(self.shell(script)?)
    }
}

/// The demo checks the data and the counters itself.
pub fn shows_demo(finished: Finished) -> Result<()> {
    let shown = finished.with_status(0)?.stdout();
    ensure!(
        shown.contains("every byte correct") && shown.contains("the driver validated"),
        "the demo printed:\n{shown}"
    );
    Ok(())
}
