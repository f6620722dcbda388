// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Draws a topology with the state, traffic and errors of each cable, for Graphviz or as SVG.

mod layout;
mod svg;

use crate::{LinkMode, Topology};
use ferro_ib::management::{PortCounter, PortCounters, PortState};
use html_escape::encode_text;
use std::fmt::Write;

/// One end of a cable in a running fabric.
#[derive(Clone, Copy)]
pub struct PortStatus<'a> {
    pub state: PortState,
    pub mode: LinkMode,
    pub counters: &'a PortCounters,
}

/// How a cable is doing. Of several conditions, the last counts.
#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Idle,
    Busy,
    Congested,
    Errors,
    Degraded,
    Inactive,
    Down,
}

impl Condition {
    const ALL: [Self; 7] = {
        use Condition::*;
        [Idle, Busy, Congested, Errors, Degraded, Inactive, Down]
    };

    /// Its name, its colour, and whether its line is dashed.
    fn style(self) -> (&'static str, &'static str, bool) {
        match self {
            Self::Idle => ("idle", "#b0b0b0", false),
            Self::Busy => ("traffic", "#0072b2", false),
            Self::Congested => ("congested", "#cc79a7", false),
            Self::Degraded => ("degraded", "#e69f00", false),
            Self::Errors => ("errors", "#d00000", false),
            Self::Inactive => ("not active", "#e69f00", true),
            Self::Down => ("down", "#d00000", true),
        }
    }
}

/// A cable as it is drawn.
struct Edge {
    condition: Condition,
    /// In both directions.
    bytes: u64,
    /// What is written beside it, if anything.
    label: String,
    /// Everything about it, in several lines.
    details: String,
}

/// A topology that is ready to be drawn.
pub struct Picture<'a> {
    topology: &'a Topology,
    /// By cable.
    edges: Vec<Edge>,
    most_bytes: u64,
}

impl<'a> Picture<'a> {
    /// `status` has the two ends of a cable, unless the fabric is not running.
    pub fn new(
        topology: &'a Topology,
        status: impl Fn(usize) -> Option<[PortStatus<'a>; 2]>,
    ) -> Self {
        let cables = 0..topology.cables.len();
        let edges = Vec::from_iter(cables.map(|cable| Edge::new(topology, cable, status(cable))));
        Self {
            topology,
            most_bytes: edges.iter().map(|edge| edge.bytes).max().unwrap_or(0),
            edges,
        }
    }

    /// From 1 to 6.
    fn thickness(&self, edge: &Edge) -> f64 {
        let share = edge.bytes as f64 / self.most_bytes.max(1) as f64;
        match edge.condition {
            Condition::Idle | Condition::Busy => 1.0 + 5.0 * share,
            _ => 2.0 + 4.0 * share,
        }
    }

    /// The text in a node's box.
    fn caption(&self, index: usize) -> String {
        let node = &self.topology.nodes[index];
        match index < self.topology.guests {
            true => format!("{}: {}", node.label, node.description),
            false => node.description.clone(),
        }
    }

    fn fill(&self, index: usize) -> &'static str {
        match self.topology.nodes[index].is_switch() {
            true => "#e4e4e4",
            false if index < self.topology.guests => "#bfe3f7",
            false => "#ffffff",
        }
    }

    /// In Graphviz's DOT language.
    pub fn to_dot(&self) -> String {
        // Graphviz reads entities and backslashes in its strings.
        let quoted = |text: &str| format!("{:?}", encode_text(&text.replace('\t', " ")));
        let mut dot = String::from("graph fabric {\n  ranksep=1.5;\n");
        dot += "  node [shape=box, style=filled, fontname=sans];\n";
        dot += "  edge [fontname=sans, fontsize=9];\n";
        let levels = layout::levels(self.topology);
        for (index, node) in self.topology.nodes.iter().enumerate() {
            let (label, fill, guid) = (quoted(&self.caption(index)), self.fill(index), node.guid);
            _ = writeln!(dot, "  \"{guid:#x}\" [label={label}, fillcolor={fill:?}];");
        }
        for (cable, edge) in self.topology.cables.iter().zip(&self.edges) {
            let mut ends = cable.ends;
            ends.sort_by_key(|end| std::cmp::Reverse(levels[end.node]));
            let [upper, lower] = ends.map(|end| self.topology.nodes[end.node].guid);
            let (name, colour, is_dashed) = edge.condition.style();
            _ = writeln!(
                dot,
                "  \"{upper:#x}\" -- \"{lower:#x}\" [taillabel={}, headlabel={}, class={name:?}, \
                 color={colour:?}, style={}, penwidth={:.1}, label={}, tooltip={}];",
                ends[0].port,
                ends[1].port,
                if is_dashed { "dashed" } else { "solid" },
                self.thickness(edge),
                quoted(&edge.label),
                quoted(&edge.details)
            );
        }
        dot + "}\n"
    }
}

impl Edge {
    fn new(topology: &Topology, cable: usize, status: Option<[PortStatus<'_>; 2]>) -> Self {
        let cable = &topology.cables[cable];
        let names = cable.ends.map(|end| topology.port_name(end));
        let mut details = format!("{} to {}: ", names[0], names[1]);
        let Some(ends) = status else {
            return Self {
                condition: Condition::Idle,
                bytes: 0,
                label: String::new(),
                details: format!("{details}{}", cable.mode),
            };
        };
        let states = ends.map(|end| end.state);
        let state = match states {
            _ if states.contains(&PortState::Down) => Some(Condition::Down),
            [PortState::Active, PortState::Active] => None,
            _ => Some(Condition::Inactive),
        };
        let mode = ends[0].mode;
        _ = write!(
            details,
            "{mode}, {}",
            state.map_or("active", |it| it.style().0)
        );
        let (mut bytes, mut errors, mut waits) = (0u64, 0u64, false);
        for (end, name) in ends.iter().zip(&names) {
            let sent = end.counters.get(PortCounter::SentData).saturating_mul(4);
            bytes = bytes.saturating_add(sent);
            _ = write!(details, "\n{name} sent {}", size(sent));
            for &(counter_name, counter) in PortCounter::ALL {
                let count = end.counters.get(counter);
                if count != 0 && !counter.is_traffic() {
                    _ = write!(details, ", {counter_name} {count}");
                    match counter {
                        PortCounter::SendWait => waits = true,
                        _ if counter.summary().is_some() => {}
                        _ => errors = errors.saturating_add(count),
                    }
                }
            }
        }
        let conditions = [
            (bytes != 0).then(|| (Condition::Busy, size(bytes))),
            waits.then(|| (Condition::Congested, "congested".into())),
            (errors != 0).then(|| (Condition::Errors, format!("errors: {errors}"))),
            (mode != cable.mode).then(|| (Condition::Degraded, mode.to_string())),
            state.map(|state| (state, state.style().0.into())),
        ];
        let (conditions, labels): (Vec<_>, Vec<String>) = conditions.into_iter().flatten().unzip();
        Self {
            condition: conditions.last().copied().unwrap_or(Condition::Idle),
            bytes,
            label: labels.join(", "),
            details,
        }
    }
}

fn size(bytes: u64) -> String {
    match bytes.max(1).ilog10() as usize / 3 {
        0 => format!("{bytes} B"),
        power => {
            let number = bytes as f64 / 1000f64.powi(power as i32);
            format!("{number:.1} {}B", &"kMGTPE"[power - 1..power])
        }
    }
}
