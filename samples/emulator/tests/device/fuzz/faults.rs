// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Fault specs, plans and control requests, and then traffic under the accepted faults.

use super::{fixture::Fixture, input::Input};
use crate::pair::*;
use ferro_control::{
    fault::{Action, Fault, Faults, Plan, Source, StateChange},
    PictureFormat, Request, Shape,
};

const NUMBERS: [&str; 10] = [
    "1",
    "2",
    "0",
    "3",
    "0x100",
    "0x202",
    "10000",
    "-1",
    "18446744073709551615",
    "node1",
];
const NAMES: [&str; 5] = [
    "switch",
    "'Ferro switch'",
    "0x2fe220000000200",
    "ferro",
    "\"",
];
const TIMES: [&str; 7] = ["1ms", "0s", "1ns", "20 µs", "86400s", "1e30s", "nanms"];
const PROBABILITIES: [&str; 6] = ["0.5", "1", "0", "30 %", "nan", "1e-400"];
/// Faults that match most traffic, which few random ones do.
const BROAD: [&str; 8] = [
    "relax",
    "drop probability=20%",
    "duplicate every=2",
    "reorder probability=0.5",
    "corrupt crc=good",
    "rnr owner=any every=2",
    "complete queue=receive owner=any nth=2",
    "fail-srq owner=any",
];

fn shape() -> Shape {
    Shape::new(2, 2)
}

pub fn run(input: &mut Input<'_>) -> usize {
    let mut fixture = Fixture::new(input);
    // A link may flap 10,000 times in no time.
    fixture.max_quanta = 20_000;
    // A fault may choose the bystanders too.
    fixture.sides[1].add_queues(&fixture.bystanders.0);
    fixture.sides[1].add_queues(&fixture.bystanders.1);
    let (mut accepted, mut known_faults) = (0, Vec::new());
    while !input.is_empty() {
        match input.below(16) {
            0 | 1 => accepted += usize::from(control_request(input, &fixture, &mut known_faults)),
            2 if !known_faults.iter().any(stops_commands) => fixture.modify_subject(input),
            3 => {
                // It may hang, so nothing waits for it.
                let opcode = input.pick(&[Opcode::QueryPort, Opcode::QueryDevice]) as u16;
                let node = &fixture.sides[input.below(2)].node;
                node.submit(with!(CommandHeader { opcode }), &[1, 0, 0, 0, 0, 0, 0, 0]);
                fixture.settle();
            }
            _ => fixture.use_queues(input, false),
        }
    }
    fixture.wait(4);
    fixture.subnet.ask(&Request::clear()).unwrap();
    fixture.sides.iter().for_each(|side| side.check_memory());
    fixture.check_reboot();
    accepted
}

fn stops_commands(fault: &Fault) -> bool {
    matches!(
        fault.action,
        Action::HangCommand(_) | Action::State(StateChange::Fatal)
    )
}

/// A request is carried out whole, or refused with a reason and without any effect.
fn control_request(
    input: &mut Input<'_>,
    fixture: &Fixture,
    known_faults: &mut Vec<Fault>,
) -> bool {
    let (mut faults, mut clear, known) = (Faults::default(), false, known_faults.len());
    loop {
        match input.below(8) {
            0..=3 => {
                let text = spec(input);
                known_faults.extend(Fault::parse(&text, &shape()));
                faults.sources.push(Source::Spec(text));
            }
            4 | 5 => {
                let text = plan(input);
                known_faults.extend(Plan::parse("p", &text, &shape()).unwrap_or_default().faults);
                faults.sources.push(Source::Plan {
                    name: "p".into(),
                    text,
                });
            }
            6 => faults.seed = Some(input.pick(&[0, 1, 7, u64::MAX])),
            _ => clear = true,
        }
        if !input.rarely() {
            break;
        }
    }
    for fault in &known_faults[known..] {
        let again = Fault::parse(&fault.text, &shape());
        assert_eq!(
            again.ok().as_ref(),
            Some(fault),
            "its text means something else"
        );
    }
    let report = || fixture.subnet.ask(&Request::Report).unwrap();
    let before = report();
    let request = Request::Inject { faults, clear };
    let outcome = fixture.subnet.ask(&request);
    for query in [
        Request::Objects,
        Request::StalledQps,
        Request::Draw(PictureFormat::Svg),
    ] {
        fixture.subnet.ask(&query).unwrap();
    }
    if let Err(error) = &outcome {
        let message = format!("{error:#}");
        let is_one_line = !message.is_empty() && !message.contains(char::is_control);
        assert!(is_one_line, "{request:?} gets {message:?}");
        assert_eq!(report(), before, "{request:?}");
    }
    outcome.is_ok()
}

/// One of the words that the refusal of `spec` offers, so that new ones need no list here.
fn offered(input: &mut Input<'_>, spec: &str) -> Option<String> {
    let message = format!("{:#}", Fault::parse(spec, &shape()).err()?);
    let (list, _) = message.split_once("one of ")?.1.split_once(';')?;
    Some(input.pick(&Vec::from_iter(list.split(", "))).into())
}

/// A kind and its settings.
fn fault(input: &mut Input<'_>) -> (String, Vec<(String, String)>) {
    let kind = offered(input, "?").unwrap();
    let settings = (0..input.pick(&[1, 0, 1, 2, 3, 5])).map(|_| {
        let key = offered(input, &format!("{kind} ?=?")).unwrap();
        let value = offered(input, &format!("{kind} {key}=?")).unwrap_or_else(|| {
            let values: &[_] = match &*key {
                "at" | "time" => &TIMES,
                "probability" => &PROBABILITIES,
                "switch" | "adapter" => &NAMES,
                "width" => &["1x", "12", "3x"],
                _ => &NUMBERS,
            };
            input.pick(values).into()
        });
        (key, value)
    });
    let settings = settings.collect();
    (kind, settings)
}

fn spec(input: &mut Input<'_>) -> String {
    if input.below(4) == 1 {
        let text = input.pick(&BROAD).into();
        return edited(input, text);
    }
    let (mut text, settings) = fault(input);
    for (key, value) in settings {
        text.extend([input.pick(&[" ", ",", ": "]), &key, "=", &value]);
    }
    edited(input, text)
}

fn plan(input: &mut Input<'_>) -> String {
    let starts = [
        "version = 1\n",
        "version = 1\nseed = 7\n",
        "\u{feff}version=1\r\n",
        "",
    ];
    let mut text = String::from(input.pick(&starts));
    for _ in 0..input.pick(&[1, 2, 0]) {
        let (kind, settings) = fault(input);
        text += &format!("[[fault]]\nkind = {kind:?}\n");
        for (key, value) in settings {
            let quote = input.pick(&["\"", "'", ""]);
            text += &format!("{key} = {quote}{value}{quote}\n");
        }
    }
    edited(input, text)
}

/// Replaces any number of stretches with the input's own bytes, and most often none.
fn edited(input: &mut Input<'_>, text: String) -> String {
    let mut bytes = text.into_bytes();
    while input.byte() % 4 == 3 {
        let start = input.below(bytes.len() + 1);
        let end = bytes.len().min(start + input.pick(&[0, 1, 4, 255]));
        let most = input.pick(&[1, 0, 2, 8, 255]);
        bytes.splice(start..end, input.bytes(most));
    }
    String::from_utf8_lossy(&bytes).into()
}
