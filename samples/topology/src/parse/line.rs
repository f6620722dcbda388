// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One line of a topology file.

use crate::{names::parse_guid, LinkMode, NodeKind};
use anyhow::{anyhow, bail, ensure, Context, Result};
use ferro_ib::management::{Speed, Width};

/// The starts of `ibnetdiscover --grouping`'s headings, of its messages, and of ibsim's debug flag.
const IGNORED: [&str; 7] = [
    "chassis ",
    "non-chassis",
    "hostname:",
    "ibwarn:",
    "src/",
    "dr path",
    "pdebug",
];

pub enum Line<'a> {
    Ignored,
    /// `NAME=VALUE`, with the name in lower case.
    Setting(String, &'a str),
    Node(NodeLine<'a>),
    Port(PortLine<'a>),
}

pub struct NodeLine<'a> {
    pub kind: NodeKind,
    pub ports: u8,
    pub id: &'a str,
    pub description: Option<&'a str>,
    pub has_enhanced_port_0: bool,
}

pub struct PortLine<'a> {
    pub port: u8,
    pub guid: Option<u64>,
    pub peer: &'a str,
    pub peer_port: u8,
    pub peer_guid: Option<u64>,
    /// What `ibnetdiscover` saw.
    pub mode: Option<LinkMode>,
    /// What ibsim is to enable.
    pub enabled: Enabled,
}

/// ibsim's masks of widths and speeds, each as the best that it has.
#[derive(Clone, Copy, Default)]
pub struct Enabled {
    width: Option<Width>,
    speed: Option<Speed>,
    extended_speed: Option<Speed>,
}

impl Enabled {
    /// Says whether `name` is one of the masks.
    pub fn set(&mut self, name: &str, value: &str) -> Result<bool> {
        let best_speed = |speeds: &[Speed]| match number(value)? {
            0 => Ok(None),
            mask => (speeds.get(mask.ilog2() as usize).copied().map(Some))
                .with_context(|| format!("{name}={value} is no mask of speeds")),
        };
        match name {
            "w" | "width" => {
                let mask = u8::try_from(number(value)?).ok().filter(|&mask| mask < 32);
                let mut widths = Width::ALL.into_iter();
                // ibsim's own examples say that 4 is 4X.
                let best = mask.and_then(|mask| match mask {
                    4 => Some(Width::X4),
                    _ => widths.rfind(|width| mask & width.bit() != 0),
                });
                self.width = Some(best.with_context(|| format!("{name}={value} is no width"))?);
            }
            "s" | "speed" => self.speed = best_speed(&Speed::ALL[..3])?,
            "e" | "extspeed" => self.extended_speed = best_speed(&Speed::ALL[4..8])?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// `None` if it says nothing.
    pub fn mode(self) -> Option<LinkMode> {
        let speed = self.extended_speed.or(self.speed);
        (self.width.is_some() || speed.is_some()).then(|| LinkMode {
            width: self.width.unwrap_or(LinkMode::DEFAULT.width),
            speed: speed.unwrap_or(LinkMode::DEFAULT.speed),
        })
    }
}

/// Decimal, or hexadecimal after `0x`.
pub fn number(text: &str) -> Result<u64> {
    let lower = text.trim().to_lowercase();
    match lower.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => lower.parse(),
    }
    .map_err(|_| anyhow!("{:?} is no number", text.trim()))
}

/// Takes what `rest` has between these characters, if it starts with the first.
fn enclosed<'a>(rest: &mut &'a str, open: char, close: char) -> Result<Option<&'a str>> {
    let Some(opened) = rest.trim_start().strip_prefix(open) else {
        return Ok(None);
    };
    let (inside, after) =
        (opened.split_once(close)).with_context(|| format!("a closing {close} is missing"))?;
    *rest = after;
    Ok(Some(inside))
}

/// Takes a GUID in parentheses, if one is next.
pub fn guid_in_parentheses(rest: &mut &str) -> Result<Option<u64>> {
    let parse = |text| parse_guid(text).with_context(|| format!("{text:?} is no GUID"));
    let guid = enclosed(rest, '(', ')')?.map(parse).transpose()?;
    Ok(guid.filter(|&guid| guid != 0))
}

fn port_number(what: &str, text: &str) -> Result<u8> {
    let number = text.trim().parse().ok().filter(|&number| number != 0);
    number.with_context(|| format!("{what} is from 1 to 255; not {:?}", text.trim()))
}

/// Takes `[PORT]`, a chassis's `[ext PORT]` and `(GUID)`, each if it is there.
fn port_and_guid(rest: &mut &str) -> Result<(Option<u8>, Option<u64>)> {
    let port = enclosed(rest, '[', ']')?;
    enclosed(rest, '[', ']')?;
    let port = port.map(|text| port_number("a port's number", text));
    Ok((port.transpose()?, guid_in_parentheses(rest)?))
}

fn id<'a>(rest: &mut &'a str) -> Result<&'a str> {
    enclosed(rest, '"', '"')?.context("expected a node's ID in double quotes")
}

impl<'a> Line<'a> {
    pub fn parse(line: &'a str) -> Result<Self> {
        let line = line.trim();
        if line.is_empty() || line.starts_with('#') {
            return Ok(Self::Ignored);
        }
        if line.starts_with('[') {
            return PortLine::parse(line).map(Self::Port);
        }
        let rest = line.trim_start_matches(char::is_alphabetic);
        let word = line[..line.len() - rest.len()].to_lowercase();
        let is_ignored = |start: &&str| line.to_lowercase().starts_with(start);
        let kind = match (word.as_str(), rest.trim_start().strip_prefix('=')) {
            ("switch", None) => NodeKind::Switch,
            ("ca" | "hca", None) => NodeKind::Hca,
            ("rt", None) => NodeKind::Router,
            _ if IGNORED.iter().any(is_ignored) => return Ok(Self::Ignored),
            ("include" | "module" | "do", _) => bail!("Ferro lacks ibsim's {word} statement"),
            (_, Some(value)) => {
                return Ok(Self::Setting(
                    word,
                    value.split('#').next().unwrap_or(value),
                ))
            }
            _ => bail!(
                "expected a Switch, Ca, Hca or Rt, a [port] or a setting; not {:?}",
                String::from_iter(line.chars().take(40))
            ),
        };
        NodeLine::parse(kind, rest).map(Self::Node)
    }
}

impl<'a> NodeLine<'a> {
    fn parse(kind: NodeKind, line: &'a str) -> Result<Self> {
        let (ports, mut rest) = line.split_at(line.find('"').unwrap_or(line.len()));
        let (id, comment) = (id(&mut rest)?, rest.split_once('#'));
        let comment = comment.map_or("", |(_, comment)| comment.trim());
        let lower = comment.to_ascii_lowercase();
        // A description may have quotes of its own. Old files have none around it.
        let end = match comment.strip_prefix('"') {
            Some(quoted) => quoted.rfind('"').context("a closing \" is missing")? + 1,
            None => [" enhanced port ", " base port ", " lid "]
                .into_iter()
                .find_map(|detail| lower.find(detail))
                .unwrap_or(comment.len()),
        };
        let description = &comment[..end];
        Ok(Self {
            kind,
            ports: port_number("the number of ports", ports)?,
            id,
            description: (end != 0).then(|| description.strip_prefix('"').unwrap_or(description)),
            has_enhanced_port_0: lower[end..].contains("enhanced"),
        })
    }
}

impl<'a> PortLine<'a> {
    fn parse(mut rest: &'a str) -> Result<Self> {
        let (port, guid) = port_and_guid(&mut rest)?;
        let peer = id(&mut rest)?;
        let (peer_port, peer_guid) = port_and_guid(&mut rest)?;
        let (options, comment) = rest.split_once('#').unwrap_or((rest, ""));
        let mut enabled = Enabled::default();
        for option in options.split_whitespace() {
            let (name, value) = option.split_once('=').unwrap_or_default();
            ensure!(
                enabled.set(&name.to_lowercase(), value)?,
                "expected w=, s=, e= or a comment after the port; not {option:?}"
            );
        }
        // The mode follows the peer's description and LID. A tool that did not know it printed "???".
        let details = comment.rsplit('"').next().unwrap_or_default();
        let is_mode = |word: &&str| {
            let (width, speed) = word.split_once(['x', 'X']).unwrap_or_default();
            width.parse::<u8>().is_ok_and(|lanes| lanes != 0) && speed.to_uppercase().contains("DR")
        };
        let mode = details.split_whitespace().find(is_mode).map(str::parse);
        Ok(Self {
            port: port.context("expected a port's number")?,
            guid,
            peer,
            peer_port: peer_port.unwrap_or(1),
            peer_guid,
            mode: mode.transpose().map_err(|cause: String| anyhow!(cause))?,
            enabled,
        })
    }
}
