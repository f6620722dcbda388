// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A user with a cluster that is up, for cases to share.

use crate::harness::Harness;
use crate::support::user::User;
use anyhow::{bail, Result};
use ferro_cluster::Kernel;

pub type Case = fn(&User) -> Result<()>;

/// Takes the user's cluster down when dropped.
pub struct Session(pub User);

impl Session {
    /// Runs a script that includes `ferro up`.
    pub fn start(script: &str) -> Result<Self> {
        let session = Self(User::new()?);
        session.0.works(script).map(|_| session)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        _ = self.0.tries("ferro down");
    }
}

/// Declares cases that run in turn after `script`, which runs only if one is selected.
pub fn shared_cases(harness: &mut Harness, script: &str, cases: &[(&str, Case)]) {
    let mut session = None;
    for (name, case) in cases {
        harness.case(name, |harness| {
            harness.build(&Kernel::Stock)?;
            match session.get_or_insert_with(|| Session::start(script)) {
                Ok(Session(user)) => case(user),
                Err(error) => bail!("{error:#}"),
            }
        });
    }
}
