// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A cluster's directory of sockets and logs, which only its owner can enter.
//!
//! The process that runs the cluster keeps the directory locked, so one that is not locked belongs
//! to a cluster that has crashed.

use crate::socket::{is_abandoned, short_path};
use anyhow::{anyhow, bail, ensure, Context, Result};
use rustix::fs::{flock, FlockOperation};
use rustix::process::{kill_process, Pid, Signal};
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{symlink, DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fmt, io, str::FromStr};

const NAMED: &str = "cluster-";
const UNNAMED: &str = "run-";
/// Why a cluster crashed. It is all that stays of the directory.
const CAUSE: &str = "crash";
/// The ID of the process that has the lock, and the pid namespace in which that holds.
const OWNER: &str = "owner";
/// How long a cluster that was asked to stop may take, before it is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_NAME_LENGTH: usize = 64;

/// What this process must remove before it exits.
static TEMPORARY: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// The name of a cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Name(String);

impl Default for Name {
    fn default() -> Self {
        Self("default".into())
    }
}

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        ensure!(
            (1..=MAX_NAME_LENGTH).contains(&text.len()) && text.chars().all(is_allowed),
            "expected up to {MAX_NAME_LENGTH} letters, digits, '-', '_' and '.'"
        );
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "cluster {:?}", self.0)
    }
}

/// What has become of a named cluster.
#[derive(Debug, PartialEq)]
pub enum State {
    /// There is none.
    Absent,
    /// It is starting or running, in this directory.
    Running(PathBuf),
    /// It ended by itself, for this reason.
    Crashed(String),
}

impl Name {
    /// Looks the cluster up.
    pub fn state(&self) -> Result<State> {
        Ok(Home::lock()?.state(self))
    }

    /// Forgets the cluster if it has crashed.
    pub fn remove_crashed(&self) -> Result<()> {
        let home = Home::lock()?;
        if let State::Crashed(_) = home.state(self) {
            fs::remove_dir_all(home.of(self))?;
        }
        Ok(())
    }

    /// The user's named clusters, running or crashed.
    pub fn all() -> Result<Vec<Self>> {
        let mut names = Vec::from_iter(Home::lock()?.entries(NAMED));
        names.sort();
        Ok(names.into_iter().map(Self).collect())
    }
}

/// The directory of all of the user's clusters, locked.
struct Home {
    path: PathBuf,
    _lock: File,
}

/// The user's own directory among the temporary files.
pub(crate) fn home() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let path = std::path::absolute(env::temp_dir().join(format!("ferro-{user}")))?;
    let made = DirBuilder::new().mode(0o700).create(&path);
    let found = fs::symlink_metadata(&path).map_err(|error| made.err().unwrap_or(error));
    let found = found
        .with_context(|| format!("cannot make {path:?}; set TMPDIR to a writable directory"))?;
    ensure!(
        found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0,
        "{path:?} must be a directory that only you can use; remove it, or set TMPDIR"
    );
    Ok(path)
}

impl Home {
    /// Also removes what killed runs have left.
    fn lock() -> Result<Self> {
        let path = home()?;
        let lock = File::open(&path)?;
        rustix::io::retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
        let home = Self { path, _lock: lock };
        let runs = home
            .entries(UNNAMED)
            .map(|id| home.path.join(format!("{UNNAMED}{id}")));
        for left in runs.filter(|run| !is_locked(run)) {
            remove(&left);
        }
        Ok(home)
    }

    fn entries<'a>(&self, prefix: &'a str) -> impl Iterator<Item = String> + 'a {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries
            .filter_map(move |entry| Some(entry.file_name().to_str()?.strip_prefix(prefix)?.into()))
    }

    fn of(&self, name: &Name) -> PathBuf {
        self.path.join(format!("{NAMED}{}", name.0))
    }

    fn state(&self, name: &Name) -> State {
        let path = self.of(name);
        let cause = fs::read_to_string(path.join(CAUSE));
        if cause.is_err() && is_locked(&path) {
            return State::Running(path);
        }
        if !path.exists() {
            return State::Absent;
        }
        let cause = cause.unwrap_or("its process was killed".into());
        leave_cause(&path, &cause);
        State::Crashed(cause)
    }
}

fn pid_namespace() -> String {
    let link = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    link.display().to_string()
}

/// Waits until a cluster's process has gone. It is killed if that takes long, or if it was not
/// `asked` to stop.
pub fn end_owner(directory: &Path, asked: bool) -> Result<()> {
    // The directory goes before the process does.
    let Ok(lock) = File::open(directory) else {
        return Ok(());
    };
    let exits_within = |timeout| {
        let deadline = Instant::now() + timeout;
        while flock(&lock, FlockOperation::NonBlockingLockShared).is_err() {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        true
    };
    if !exits_within(if asked { EXIT_TIMEOUT } else { Duration::ZERO }) {
        let owner = fs::read_to_string(directory.join(OWNER))?;
        let id = owner.strip_suffix(&format!(" {}", pid_namespace()));
        let pid = id.and_then(|id| Pid::from_raw(id.parse().ok()?));
        kill_process(
            pid.context("its process is in another pid namespace")?,
            Signal::KILL,
        )?;
        ensure!(exits_within(EXIT_TIMEOUT), "its process survived SIGKILL");
    }
    Ok(())
}

fn is_locked(directory: &Path) -> bool {
    let try_lock = |file| flock(file, FlockOperation::NonBlockingLockShared);
    File::open(directory).is_ok_and(|file| try_lock(file).is_err())
}

/// Removes the sockets that the user asked for elsewhere, unless another cluster has taken them.
fn remove_public_sockets(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry
            .path()
            .extension()
            .is_some_and(|kind| kind == "public")
        {
            let is_stale = |socket: &PathBuf| {
                let is_socket = socket
                    .symlink_metadata()
                    .is_ok_and(|found| found.file_type().is_socket());
                is_socket && (is_locked(directory) || is_abandoned(socket))
            };
            _ = entry
                .path()
                .read_link()
                .ok()
                .filter(is_stale)
                .map(fs::remove_file);
        }
    }
}

fn remove(directory: &Path) {
    remove_public_sockets(directory);
    _ = fs::remove_dir_all(directory);
}

fn leave_cause(directory: &Path, cause: &str) {
    remove_public_sockets(directory);
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        _ = fs::remove_file(entry.path());
    }
    _ = fs::write(directory.join(CAUSE), cause);
}

/// Removes this process's directories. For an exit that runs no destructors.
pub fn remove_all_own() {
    TEMPORARY
        .lock()
        .unwrap()
        .drain(..)
        .for_each(|path| remove(&path));
}

/// The directory of a cluster that this process runs. Dropping it removes it.
pub struct Directory {
    path: PathBuf,
    lock: File,
}

impl Directory {
    /// Makes the directory, in place of that of a crashed cluster with the same name.
    pub fn new(name: Option<&Name>) -> Result<Self> {
        let home = Home::lock()?;
        let path = match name {
            Some(name) => {
                match home.state(name) {
                    State::Running(_) => bail!(
                        "{name} is already up; end it with `ferro down`, or choose another --name"
                    ),
                    State::Crashed(_) => fs::remove_dir_all(home.of(name))?,
                    State::Absent => {}
                }
                fs::create_dir(home.of(name))?;
                home.of(name)
            }
            None => tempfile::TempDir::with_prefix_in(UNNAMED, &home.path)?.keep(),
        };
        let lock = File::open(&path)?;
        flock(&lock, FlockOperation::LockExclusive)?;
        TEMPORARY.lock().unwrap().push(path.clone());
        let directory = Self { path, lock };
        let owner = format!("{} {}", std::process::id(), pid_namespace());
        fs::write(directory.path.join(OWNER), owner)
            .with_context(|| format!("cannot write in {:?}", home.path))?;
        Ok(directory)
    }

    /// Where it is. The cluster's processes run here, and name its files without a path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Keeps the directory, with nothing in it but the cause of the cluster's crash.
    pub fn record_crash(&self, cause: &str) {
        TEMPORARY.lock().unwrap().retain(|path| *path != self.path);
        let _home = Home::lock();
        leave_cause(&self.path, cause);
    }

    /// Listens on a socket, in place of one that an earlier boot may have left.
    pub(crate) fn listen(&self, name: &str) -> io::Result<UnixListener> {
        _ = fs::remove_file(self.path.join(name));
        UnixListener::bind(short_path(&self.lock).join(name))
    }

    /// Gives a file a name here, which needs no quoting on a command line.
    pub(crate) fn link(&self, name: &str, target: &Path) -> io::Result<()> {
        match symlink(target, self.path.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            other => other,
        }
    }

    /// Prepares for a socket at the path that the user gave to `--OPTION`, and returns a short
    /// name for it. The socket goes when the directory does.
    pub(crate) fn public_socket(&self, option: &str, file: &Path) -> Result<PathBuf> {
        let path = output_path(file, option)?;
        if let Ok(metadata) = fs::symlink_metadata(&path) {
            let is_socket = metadata.file_type().is_socket();
            ensure!(is_socket, "--{option} {file:?} exists, and is no socket");
            ensure!(is_abandoned(&path), "--{option} {file:?} is in use");
            fs::remove_file(&path)?;
        }
        let (parent, name) = path
            .parent()
            .zip(path.file_name())
            .context("no file name")?;
        self.link(&format!("{option}.public"), &path)?;
        self.link(&format!("{option}.parent"), parent)?;
        Ok(Path::new(&format!("{option}.parent")).join(name))
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        let mut temporary = TEMPORARY.lock().unwrap();
        if let Some(index) = temporary.iter().position(|path| *path == self.path) {
            remove(&temporary.swap_remove(index));
        }
    }
}

/// Resolves a file that the user wants created, and gave to `--OPTION`.
pub fn output_path(file: &Path, option: &str) -> Result<PathBuf> {
    let path =
        std::path::absolute(file).map_err(|error| anyhow!("--{option} {file:?}: {error}"))?;
    ensure!(!path.is_dir(), "--{option} {file:?} is a directory");
    let has_parent = path.parent().is_some_and(Path::is_dir);
    ensure!(
        has_parent,
        "--{option} {file:?}: there is no such directory"
    );
    Ok(path)
}
