// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reading specs and plans.

use ferro_control::{
    fault::{Fault, Plan},
    Shape,
};
use ferro_topology::Topology;

const PLAN: &str = "version = 1\nseed = 0x10\n\n[[fault]]\nkind = \"drop\"\nprobability = 0.05\n\
                    qp = 0x100\n\n[[fault]]\ntime = \"2s\"\nkind = \"link-down\"\nnode = 1\n";

fn shape() -> Shape {
    Shape::new(2, 1)
}

#[test]
fn a_spec_reads_as_people_type_it() {
    let clean = Fault::parse("complete status=rem_access_err node=1 at=1500us", &shape()).unwrap();
    for spec in [
        " Complete  STATUS=IBV_WC_REM_ACCESS_ERR, node = node1,at=1.5MS ",
        "complete:status=rem-access-err,node=0x1,at=0.0015s",
    ] {
        let text = clean.text.clone();
        assert_eq!(
            Fault {
                text,
                ..Fault::parse(spec, &shape()).unwrap()
            },
            clean
        );
    }
}

#[test]
fn a_plan_means_what_its_specs_do_however_it_is_saved() {
    let specs = ["drop probability=0.05 qp=0x100", "link-down time=2s node=1"];
    let faults = specs
        .map(|spec| Fault::parse(spec, &shape()).unwrap())
        .to_vec();
    let expected = Plan {
        seed: Some(16),
        faults,
    };
    for text in [
        PLAN.into(),
        format!("\u{feff}{}", PLAN.replace('\n', "\r\n\r\n")),
        PLAN.to_uppercase().replace("0X", "0x"),
    ] {
        assert_eq!(
            Plan::parse("plan", &text, &shape()).unwrap(),
            expected,
            "{text}"
        );
    }
}

#[test]
fn a_bad_spec_gets_the_choices() {
    for (spec, says) in [
        ("", "drop, duplicate, delay"),
        ("lose", "one of drop, duplicate"),
        ("drop 5%", "\"5%\" is not KEY=VALUE"),
        ("drop time=1s", "a key of drop is one of node, port, qp"),
        ("drop node=2", "from 0 to 1"),
        ("link-down port=2", "can only be 1"),
        ("drop probability=5", "from 0% to 100%"),
        ("drop probability=nan", "from 0% to 100%"),
        ("drop nth=0", "from 1 up"),
        ("drop nth=1 nth=2", "twice"),
        ("drop nth=1 every=2", "neither"),
        ("delay time=5", "such as 20ms"),
        ("delay time=1e30s", "at most a day"),
        ("drop class=sm", "smp, sa, perf, cm"),
        ("rnr opcode=read", "one of send, write;"),
        ("complete status=success", "RETRY_EXC_ERR"),
        ("fail-command command=create", "create-qp, modify-qp"),
    ] {
        let message = format!("{:#}", Fault::parse(spec, &shape()).unwrap_err());
        assert!(message.contains(says), "{spec}: {message}");
    }
}

#[test]
fn a_bad_plan_gets_the_line() {
    for (old, new, says) in [
        (
            "version = 1",
            "",
            "line 1: a plan starts with `version = 1`",
        ),
        (
            "version = 1",
            "version = 2",
            "line 1: version can only be 1",
        ),
        (
            "seed",
            "sead",
            "line 2: a key of a plan is one of version, seed, fault",
        ),
        ("\"drop\"", "drop", "line 5: not TOML"),
        ("\"drop\"", "\"lose\"", "line 5: the kind is one of drop"),
        ("kind = \"drop\"", "", "line 4: a fault needs a kind"),
        (
            "0.05",
            "[1]",
            "line 6: a value is a string, a number, true or false",
        ),
        (
            "node = 1",
            "node = 7",
            "line 12: node is a number from 0 to 1",
        ),
    ] {
        let error = Plan::parse("plan", &PLAN.replace(old, new), &shape()).unwrap_err();
        assert!(format!("{error:#}").contains(says), "{says}: {error:#}");
    }
}

#[test]
fn a_spec_names_switches_as_the_topology_does() {
    let text = "Switch 8 \"a\" # \"MF0;rack 1:X/U1\"\n[1] \"h\"\n[2] \"b\"\n\
                Switch 8 \"b\" # \"it's \"b\"\"\nCa 1 \"h\"";
    let shape = Shape::of(
        Topology::parse("net", text)
            .unwrap()
            .place_guests(1, &[])
            .unwrap(),
    );
    for (spec, device) in [
        ("drop switch=A port=2", 1),
        ("drop port = 2, switch = \"mf0;rack 1:x/u1\"", 1),
        ("link-down switch='MF0;rack 1:X/U1'", 1),
        ("switch-down switch=0x200001", 2),
        ("degrade adapter=h width=1X speed=sdr", 0),
    ] {
        let fault = Fault::parse(spec, &shape).unwrap();
        assert_eq!(fault.selector.device, Some(device), "{spec}");
        assert_eq!(Fault::parse(&fault.text, &shape).unwrap(), fault);
    }
    for (spec, says) in [
        (
            "drop switch=c",
            "no switch is called \"c\"; there are \"MF0;rack 1:X/U1\" (0x200000)",
        ),
        ("drop switch=a port=9", "from 1 to 8"),
        ("drop switch=a port=3", "port 3 has no cable"),
        ("drop switch=a node=0", "node selects a sender"),
        ("drop switch=a adapter=h", "not both"),
        ("drop switch='a", "a closing ' is missing"),
        ("switch-down", "needs switch=NAME"),
        ("degrade switch=a", "needs a width or a speed"),
        ("degrade width=3x", "1x, 2x, 4x"),
        ("counter node=0", "needs a value or a rate"),
        ("counter name=errors value=1", "one of SymbolErrorCounter, "),
    ] {
        let message = format!("{:#}", Fault::parse(spec, &shape).unwrap_err());
        assert!(message.contains(says), "{spec}: {message}");
    }
}
