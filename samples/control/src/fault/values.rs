// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The names, numbers and times in a spec, as people type them.

use super::{Class, Errno, Nanos, Operation, Owner, Queue, Transport};
use anyhow::{bail, Context, Result};
use std::ops::RangeInclusive;

pub(super) const OPERATIONS: &[(&str, Operation)] = &[
    ("send", Operation::Send),
    ("write", Operation::Write),
    ("read", Operation::Read),
    ("compare-swap", Operation::CompareSwap),
    ("fetch-add", Operation::FetchAdd),
    ("atomic-write", Operation::AtomicWrite),
    ("flush", Operation::Flush),
];
pub(super) const LOCAL_OPERATIONS: &[(&str, Operation)] = &[
    ("bind", Operation::Bind),
    ("invalidate", Operation::Invalidate),
    ("register", Operation::Register),
];
pub(super) const RESPONSES: &[(&str, Operation)] = &[
    ("read-response", Operation::ReadResponse),
    ("atomic-response", Operation::AtomicResponse),
    ("ack", Operation::Ack),
    ("nak", Operation::Nak),
    ("rnr-nak", Operation::RnrNak),
    ("cnp", Operation::Cnp),
];
pub(super) const TRANSPORTS: &[(&str, Transport)] = &[
    ("rc", Transport::Rc),
    ("uc", Transport::Uc),
    ("ud", Transport::Ud),
    ("xrc", Transport::Xrc),
];
pub(super) const OWNERS: &[(&str, Option<Owner>)] = &[
    ("user", Some(Owner::User)),
    ("kernel", Some(Owner::Kernel)),
    ("any", None),
];
pub(super) const QUEUES: &[(&str, Queue)] = &[("send", Queue::Send), ("receive", Queue::Receive)];
const CLASSES: &[(&str, Class)] = &[
    ("smp", Class::Smp),
    ("sa", Class::Number(0x03)),
    ("perf", Class::Number(0x04)),
    ("cm", Class::Number(0x07)),
    ("any", Class::Any),
];
pub(super) const COMMAND_ERRORS: &[(&str, Errno)] = &[
    ("ENOMEM", Errno::NoMemory),
    ("EINVAL", Errno::Invalid),
    ("EBUSY", Errno::Busy),
    ("EFAULT", Errno::BadAddress),
    ("EOPNOTSUPP", Errno::Unsupported),
];
/// The device's commands. A test in the emulator keeps this list equal to the device ABI's.
pub const COMMANDS: &str = "query-device add-extents create-event-queue allocate destroy \
    set-shadow-doorbell query-port query-gid query-pkey query-counters modify-port set-link \
    process-mad set-description set-gid set-netdev create-region modify-region create-odp-region \
    map-pages unmap-pages fail-page-fault replay-page-faults revoke-region allocate-memory \
    read-memory write-memory create-cq resize-cq moderate-cq create-srq modify-srq query-srq \
    create-qp modify-qp query-qp multicast create-counter-set bind-counter-set query-counter-set";
pub(super) const GENERAL_ERROR: u8 = 21;
/// The errors of `enum ibv_wc_status` that the device reports.
pub const STATUSES: &[(&str, u8)] = &[
    ("LOC_LEN_ERR", 1),
    ("LOC_QP_OP_ERR", 2),
    ("LOC_PROT_ERR", 4),
    ("WR_FLUSH_ERR", 5),
    ("MW_BIND_ERR", 6),
    ("BAD_RESP_ERR", 7),
    ("LOC_ACCESS_ERR", 8),
    ("REM_INV_REQ_ERR", 9),
    ("REM_ACCESS_ERR", 10),
    ("REM_OP_ERR", 11),
    ("RETRY_EXC_ERR", 12),
    ("RNR_RETRY_EXC_ERR", 13),
    ("GENERAL_ERR", GENERAL_ERROR),
];

/// The name of an `enum ibv_wc_status`, without its prefix.
pub fn status_name(status: u8) -> &'static str {
    name_in(STATUSES, status).unwrap_or("SUCCESS")
}

pub fn operation_name(operation: Operation) -> &'static str {
    let mut tables = [OPERATIONS, LOCAL_OPERATIONS, RESPONSES].into_iter();
    (tables.find_map(|table| name_in(table, operation))).unwrap_or_default()
}

fn name_in<T: PartialEq>(table: &[(&'static str, T)], value: T) -> Option<&'static str> {
    table.iter().find(|row| row.1 == value).map(|row| row.0)
}

fn is_separator(character: char) -> bool {
    character.is_whitespace() || character == ',' || character == ':'
}

/// The parts of a spec, without their quotes.
pub(super) fn words(spec: &str) -> Result<Vec<String>> {
    let (mut words, mut rest) = (Vec::<String>::new(), spec);
    while let Some(start) = rest.find(|it| !is_separator(it)) {
        // Spaces may surround an equals sign.
        let follows_sign = spec[..spec.len() - rest.len()].ends_with('=');
        let is_joined =
            rest[..start].trim().is_empty() && (follows_sign || rest[start..].starts_with('='));
        rest = &rest[start..];
        let word;
        (word, rest) = match rest.chars().next() {
            Some(quote @ ('"' | '\'')) if follows_sign => (rest[1..].split_once(quote))
                .with_context(|| format!("a closing {quote} is missing"))?,
            Some('=') => rest.split_at(1),
            _ => rest.split_at(
                rest.find(|it| is_separator(it) || it == '=')
                    .unwrap_or(rest.len()),
            ),
        };
        match words.last_mut().filter(|_| is_joined) {
            Some(last) => last.push_str(word),
            None => words.push(word.into()),
        }
    }
    Ok(words)
}

/// A name as it stands in a spec, unless it has both kinds of quotes.
pub(super) fn quote(name: &str) -> Option<String> {
    if !name.is_empty() && !name.contains(|it| is_separator(it) || "=\"'".contains(it)) {
        return Some(name.into());
    }
    let mark = ['"', '\''].into_iter().find(|&mark| !name.contains(mark))?;
    Some(format!("{mark}{name}{mark}"))
}

/// Gives a word such as `switch=leaf 1` the quotes back that a shell has taken from it.
pub(crate) fn quote_name(word: &str) -> String {
    let named = word.split_once('=').filter(|(key, name)| {
        ["switch", "adapter"].contains(&normalize(key).as_str())
            && !name.contains('=')
            && !name.starts_with(['"', '\''])
    });
    let quoted = named.and_then(|(key, name)| Some(format!("{key}={}", quote(name)?)));
    quoted.unwrap_or(word.into())
}

/// Letter case, hyphens and underscores make no difference to a name.
pub(super) fn normalize(name: &str) -> String {
    name.trim().to_lowercase().replace(['-', '_'], "")
}

pub(super) fn choose<T: Copy>(
    what: &str,
    text: &str,
    choices: &[(impl AsRef<str>, T)],
) -> Result<T> {
    let found = (choices.iter()).find(|choice| normalize(choice.0.as_ref()) == normalize(text));
    found.map(|choice| choice.1).with_context(|| {
        let names = Vec::from_iter(choices.iter().map(|choice| choice.0.as_ref()));
        format!("{what} is one of {}; not {text:?}", names.join(", "))
    })
}

pub(super) fn status(text: &str) -> Result<u8> {
    let name = text.to_uppercase();
    let name = name.strip_prefix("IBV_WC_").unwrap_or(text);
    choose("status", name, STATUSES)
}

pub(super) fn command(text: &str) -> Result<&'static str> {
    let names = COMMANDS.split(' ').map(|name| (name, name));
    choose("command", text, &Vec::from_iter(names))
}

pub(super) fn class(text: &str) -> Result<Class> {
    match number("class", text, 0..=255) {
        Ok(number) => Ok(Class::Number(number as u8)),
        Err(_) => choose("class, unless it is a number below 256,", text, CLASSES),
    }
}

/// Decimal, or hexadecimal after `0x`.
pub fn number(what: &str, text: &str, range: RangeInclusive<u64>) -> Result<u64> {
    let lower = text.trim().to_lowercase();
    let parsed = match lower.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => lower.parse(),
    };
    match (parsed, *range.start(), *range.end()) {
        (Ok(number), ..) if range.contains(&number) => Ok(number),
        (_, least, u64::MAX) => bail!("{what} is a whole number from {least} up; not {text:?}"),
        (_, least, most) if least == most => bail!("{what} can only be {least}; not {text:?}"),
        (_, least, most) => bail!("{what} is a number from {least} to {most}; not {text:?}"),
    }
}

pub(super) fn probability(text: &str) -> Result<f64> {
    let value = match text.trim().strip_suffix('%') {
        Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0),
        None => text.trim().parse(),
    };
    (value.ok().filter(|value| (0.0..=1.0).contains(value)))
        .with_context(|| format!("probability is from 0 to 1, or from 0% to 100%; not {text:?}"))
}

pub(crate) fn time(what: &str, text: &str) -> Result<Nanos> {
    const DAY: f64 = 86_400e9;
    let lower = text.trim().to_lowercase();
    let units = [
        ("ns", 1.0),
        ("us", 1e3),
        ("µs", 1e3),
        ("ms", 1e6),
        ("s", 1e9),
    ];
    let nanos = units.into_iter().find_map(|(unit, scale)| {
        Some(lower.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale)
    });
    let nanos = nanos.filter(|nanos| (0.0..=DAY).contains(nanos));
    nanos.map(|nanos| nanos.round() as Nanos).with_context(|| {
        format!("{what} is a time of at most a day in ns, us, ms or s, such as 20ms; not {text:?}")
    })
}
