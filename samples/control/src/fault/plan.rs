// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Plans: faults and a seed in a TOML file.

use super::{spec::Builder, values, Fault};
use crate::Shape;
use anyhow::{anyhow, bail, Context, Result};
use toml::{
    de::{DeTable, DeValue},
    Spanned,
};

const VERSION: u64 = 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub seed: Option<u64>,
    pub faults: Vec<Fault>,
}

#[derive(Clone, Copy)]
enum Key {
    Version,
    Seed,
    Fault,
}

struct PlanFile<'a> {
    name: &'a str,
    text: &'a str,
}

impl Plan {
    /// Errors name the file, as `name`, and the line.
    pub fn parse(name: &str, text: &str, shape: &Shape) -> Result<Self> {
        let file = PlanFile { name, text };
        let document = DeTable::parse(text).map_err(|error| {
            let location = file.location(error.span().map_or(0, |span| span.start));
            anyhow!("{location}: not TOML: {}", error.message())
        })?;
        let mut entries = Vec::from_iter(document.get_ref());
        // Another version may have other keys, so the version is checked first.
        entries.sort_by_key(|(key, _)| (!is(key, "version"), key.span().start));
        if !entries.first().is_some_and(|(key, _)| is(key, "version")) {
            bail!(
                "{}: a plan starts with `version = {VERSION}`",
                file.location(0)
            );
        }
        let mut plan = Self::default();
        for (key, value) in entries {
            let here = || file.location(key.span().start);
            let keys = [
                ("version", Key::Version),
                ("seed", Key::Seed),
                ("fault", Key::Fault),
            ];
            let number = |what, range| values::number(what, &scalar(value.get_ref())?, range);
            match values::choose("a key of a plan", key.get_ref(), &keys).with_context(here)? {
                Key::Version => _ = number("version", VERSION..=VERSION).with_context(here)?,
                Key::Seed => plan.seed = Some(number("seed", 0..=u64::MAX).with_context(here)?),
                Key::Fault => {
                    let DeValue::Array(faults) = value.get_ref() else {
                        bail!("{}: each fault starts with [[fault]]", here());
                    };
                    for fault in faults.iter() {
                        plan.faults.push(file.fault(fault, shape)?);
                    }
                }
            }
        }
        Ok(plan)
    }
}

impl PlanFile<'_> {
    fn location(&self, offset: usize) -> String {
        let before = self.text.bytes().take(offset);
        let line = 1 + before.filter(|&byte| byte == b'\n').count();
        format!("{:?}, line {line}", self.name)
    }

    fn fault(&self, fault: &Spanned<DeValue<'_>>, shape: &Shape) -> Result<Fault> {
        let start = || self.location(fault.span().start);
        let DeValue::Table(table) = fault.get_ref() else {
            bail!("{}: each fault starts with [[fault]]", start());
        };
        let mut entries = Vec::from_iter(table);
        entries.sort_by_key(|(key, _)| (!is(key, "kind"), key.span().start));
        let Some(((key, kind), settings)) = entries.split_first().filter(|(e, _)| is(e.0, "kind"))
        else {
            bail!("{}: a fault needs a kind, such as kind = \"drop\"", start());
        };
        let mut builder = scalar(kind.get_ref())
            .and_then(|kind| Builder::new(&kind, shape))
            .with_context(|| self.location(key.span().start))?;
        for (key, value) in settings {
            scalar(value.get_ref())
                .and_then(|value| builder.set(key.get_ref(), &value))
                .with_context(|| self.location(key.span().start))?;
        }
        builder.finish().with_context(start)
    }
}

fn is(key: &Spanned<impl AsRef<str>>, name: &str) -> bool {
    values::normalize(key.get_ref().as_ref()) == name
}

/// A value as it would stand in a spec.
fn scalar(value: &DeValue<'_>) -> Result<String> {
    Ok(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Float(number) => number.to_string(),
        DeValue::Boolean(answer) => answer.to_string(),
        other => bail!(
            "a value is a string, a number, true or false; not this {}",
            other.type_str()
        ),
    })
}
