// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reads the values of options.

use super::Nodes;
use std::{ffi::OsString, os::unix::ffi::OsStrExt, time::Duration};

/// `None` for a variable to pass on that the caller does not have.
pub fn variable(mut text: OsString) -> Result<Option<OsString>, &'static str> {
    let name = text
        .as_bytes()
        .split(|&byte| byte == b'=')
        .next()
        .unwrap_or_default();
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    if name.first().is_none_or(u8::is_ascii_digit) || !name.iter().all(is_allowed) {
        return Err("expected NAME or NAME=VALUE, with a name of letters, digits and '_'");
    }
    if name.len() == text.len() {
        let Some(value) = std::env::var_os(&text) else {
            return Ok(None);
        };
        text.extend(["=".into(), value]);
    }
    Ok(Some(text))
}

pub fn node(text: &str) -> Result<usize, &'static str> {
    let number = text.strip_prefix("node").unwrap_or(text).parse();
    number.or(Err("expected a node's number, counted from 0"))
}

pub fn nodes(text: &str) -> Result<Nodes, &'static str> {
    match text {
        "all" => Ok(Nodes::All),
        _ => node(text)
            .map(Nodes::One)
            .or(Err("expected a node's number, counted from 0, or all")),
    }
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let positive = duration.filter(|duration| !duration.is_zero());
    positive.ok_or("expected a positive number of seconds")
}
