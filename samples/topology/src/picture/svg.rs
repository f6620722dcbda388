// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A picture as SVG, which needs no Graphviz and suits thousands of nodes.

use super::{layout::Layout, Condition, Picture};
use crate::PortId;
use html_escape::encode_text;
use std::{collections::HashSet, fmt::Write};

const ROW_HEIGHT: f64 = 200.0;
const SWITCH: (f64, f64) = (150.0, 26.0);
const ADAPTER: (f64, f64) = (20.0, 190.0);
/// The room that a label's character takes.
const CHARACTER: (f64, f64) = (6.5, 14.0);
/// The most characters that fit in a box.
const CAPTION: [usize; 2] = [30, 23];
/// Labels of cables that are only busy would cover each other, unless they carry this share.
const LABELLED_SHARE: f64 = 0.05;

impl Picture<'_> {
    /// Each node and cable shows its details under the pointer.
    pub fn to_svg(&self) -> String {
        let layout = Layout::new(self.topology);
        let top = |node: usize| ROW_HEIGHT * (layout.rows - layout.levels[node]) as f64 - 60.0;
        let (width, height) = (layout.width, ROW_HEIGHT * layout.rows as f64 + ADAPTER.1);
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
             viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='11'>\n\
             <rect width='100%' height='100%' fill='white'/>\n"
        );
        for (place, condition) in Condition::ALL.into_iter().enumerate() {
            let (x, name) = (20 + 110 * place, condition.style().0);
            let stroke = stroke(condition, 3.0);
            _ = writeln!(svg, "<path d='M{x} 20h30' {stroke}/>");
            _ = writeln!(svg, "<text x='{}' y='24'>{name}</text>", x + 36);
        }

        // The ports of a switch are spread along its box, so that parallel cables stay apart.
        let point = |end: PortId, other: PortId| {
            let (node, x) = (&self.topology.nodes[end.node], layout.across[end.node]);
            let size = if node.is_switch() { SWITCH } else { ADAPTER };
            let share = (f64::from(end.port) - 0.5) / f64::from(node.port_count()) - 0.5;
            let is_upper = layout.levels[end.node] > layout.levels[other.node];
            (
                x + share * size.0,
                top(end.node) + f64::from(is_upper) * size.1,
            )
        };
        let mut order = Vec::from_iter(self.topology.cables.iter().zip(&self.edges));
        order.sort_by_key(|(_, edge)| edge.condition as u8);
        let mut labels = Vec::new();
        for (cable, edge) in order {
            let [a, b] = cable.ends;
            let ((x1, y1), (x2, y2)) = (point(a, b), point(b, a));
            // A cable within a row is an arc above it.
            let rise = match layout.levels[a.node] == layout.levels[b.node] {
                true => 40.0 + 160.0 * (x1 - x2).abs() / width,
                false => 0.0,
            };
            let (x, y) = ((x1 + x2) / 2.0, (y1 + y2) / 2.0 - rise);
            _ = writeln!(
                svg,
                "<path d='M{x1:.0} {y1}Q{x:.0} {y:.0} {x2:.0} {y2}' {}><title>{}</title></path>",
                stroke(edge.condition, self.thickness(edge)),
                encode_text(&edge.details)
            );
            let is_minor = (edge.bytes as f64) < LABELLED_SHARE * self.most_bytes as f64;
            if !(edge.label.is_empty() || (edge.condition == Condition::Busy && is_minor)) {
                labels.push((edge.label.as_str(), [(x1, y1), (x, y), (x2, y2)]));
            }
        }

        for (index, node) in self.topology.nodes.iter().enumerate() {
            let ((wide, high), angle) = match node.is_switch() {
                true => (SWITCH, 0),
                false => (ADAPTER, 90),
            };
            let (x, y, caption) = (layout.across[index], top(index), self.caption(index));
            let fitting = caption.chars().take(CAPTION[usize::from(node.is_switch())]);
            _ = writeln!(
                svg,
                "<g transform='translate({x:.0} {})'><title>{}, GUID {:#x}</title><rect x='{}' \
                 y='{}' width='{wide}' height='{high}' rx='3' fill='{}' stroke='#444'/><text y='4' \
                 text-anchor='middle' transform='rotate({angle})'>{}</text></g>",
                y + high / 2.0,
                encode_text(&caption),
                node.guid,
                -wide / 2.0,
                -high / 2.0,
                self.fill(index),
                encode_text(&String::from_iter(fitting))
            );
        }
        svg + &place_labels(labels.into_iter().rev(), width) + "</svg>\n"
    }
}

/// Puts each label on its cable's curve, as near the middle as it can be without covering an earlier
/// one. One that finds no room is left to the tooltip.
fn place_labels<'a>(
    labels: impl Iterator<Item = (&'a str, [(f64, f64); 3])>,
    width: f64,
) -> String {
    let (mut svg, mut taken) = (String::new(), HashSet::new());
    for (text, [start, control, end]) in labels {
        let length = CHARACTER.0 * text.len() as f64;
        for t in [0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8] {
            let on_curve =
                |a: f64, b: f64, c: f64| (1.0 - t) * ((1.0 - t) * a + 2.0 * t * b) + t * t * c;
            let left =
                (on_curve(start.0, control.0, end.0) - length / 2.0).clamp(2.0, width - length);
            let column = (left / CHARACTER.0) as usize;
            let row = (on_curve(start.1, control.1, end.1) / CHARACTER.1).round();
            let cells = (column..=column + text.len()).map(|column| (column, row as usize));
            if cells.clone().all(|cell| !taken.contains(&cell)) {
                taken.extend(cells);
                _ = writeln!(
                    svg,
                    "<text x='{:.0}' y='{}' text-anchor='middle' stroke='white' stroke-width='3' \
                     paint-order='stroke'>{text}</text>",
                    left + length / 2.0,
                    row * CHARACTER.1 + 4.0
                );
                break;
            }
        }
    }
    svg
}

fn stroke(condition: Condition, thickness: f64) -> String {
    let (_, colour, is_dashed) = condition.style();
    let dashes = if is_dashed {
        " stroke-dasharray='6 4'"
    } else {
        ""
    };
    format!("fill='none' stroke='{colour}' stroke-width='{thickness:.1}'{dashes}")
}
