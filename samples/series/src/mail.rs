// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Patches as mails.

use crate::plan::{Patch, COVER_LETTER, COVER_SUBJECT};
use crate::tree::Tree;
use anyhow::{ensure, Error, Result};
use heck::ToKebabCase;
use std::{fmt, str::FromStr};

/// `NAME <ADDRESS>`, on one line.
#[derive(Clone)]
pub struct Author(String);

impl FromStr for Author {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let parts = text
            .strip_suffix('>')
            .and_then(|rest| rest.split_once(" <"));
        let is_whole = parts.is_some_and(|(_, address)| address.contains('@'));
        ensure!(
            is_whole && !text.contains(char::is_control),
            "it must be NAME <ADDRESS>, on one line"
        );
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Author {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The name and the text of each file: the cover letter, and then the patches.
pub fn series(
    patches: &[Patch],
    author: &Author,
    tree: &mut Tree,
) -> Result<Vec<(String, String)>> {
    let total = patches.len();
    let mail = |number: usize, subject: &str, body: &str| {
        format!(
            "From {:040} Mon Sep 17 00:00:00 2001\n\
             From: {author}\n\
             Subject: [PATCH {number:02}/{total}] {subject}\n\
             MIME-Version: 1.0\n\
             Content-Type: text/plain; charset=UTF-8\n\
             Content-Transfer-Encoding: 8bit\n\n{body}",
            0
        )
    };
    let mut mails = vec![(
        "0000-cover-letter.txt".into(),
        mail(0, COVER_SUBJECT, COVER_LETTER),
    )];
    for (number, patch) in (1..).zip(patches) {
        let diffs = patch.changes.iter().map(|change| tree.apply(change));
        let diffs = diffs.collect::<Result<String>>()?;
        let body = format!(
            "{}\n\nSigned-off-by: {author}\n---\n{diffs}",
            patch.description
        );
        let name = format!(
            "{number:04}-{}.patch",
            patch.subject.to_lowercase().to_kebab_case()
        );
        mails.push((name, mail(number, patch.subject, &body)));
    }
    Ok(mails)
}
