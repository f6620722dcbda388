// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reading specs and plans.

use ferro_control::{
    fault::{Fault, Plan},
    Shape,
};

const SHAPE: Shape = Shape::new(2, 1);
const PLAN: &str = "version = 1\nseed = 0x10\n\n[[fault]]\nkind = \"drop\"\nprobability = 0.05\n\
                    qp = 0x100\n\n[[fault]]\ntime = \"2s\"\nkind = \"link-down\"\nnode = 1\n";

#[test]
fn a_spec_reads_as_people_type_it() {
    let clean = Fault::parse("complete status=rem_access_err node=1 at=1500us", SHAPE).unwrap();
    for spec in [
        " Complete  STATUS=IBV_WC_REM_ACCESS_ERR, node = node1,at=1.5MS ",
        "complete:status=rem-access-err,node=0x1,at=0.0015s",
    ] {
        let text = clean.text.clone();
        assert_eq!(
            Fault {
                text,
                ..Fault::parse(spec, SHAPE).unwrap()
            },
            clean
        );
    }
}

#[test]
fn a_plan_means_what_its_specs_do_however_it_is_saved() {
    let specs = ["drop probability=0.05 qp=0x100", "link-down time=2s node=1"];
    let faults = specs
        .map(|spec| Fault::parse(spec, SHAPE).unwrap())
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
            Plan::parse("plan", &text, SHAPE).unwrap(),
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
        let message = format!("{:#}", Fault::parse(spec, SHAPE).unwrap_err());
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
        let error = Plan::parse("plan", &PLAN.replace(old, new), SHAPE).unwrap_err();
        assert!(format!("{error:#}").contains(says), "{says}: {error:#}");
    }
}
