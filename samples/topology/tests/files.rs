// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reading topologies as they really come, writing them, and placing guests in them.

use ferro_topology::{picture::Picture, FatTree, NodeKind, PortId, Topology, MAX_SWITCHES};

/// As `ibnetdiscover --grouping --full` prints a small fabric, of which one node has gone.
const DISCOVERED: &str = r#"#
# Topology file: generated on Fri Jan  1 08:00:00 2027
#
ibwarn: [42] mad_rpc: _do_madrpc failed; dport (DR path slid 0; dlid 0; 0,1,9)

Chassis 1 (guid 0x20000000000aa)

vendid=0x2c9
devid=0xd2f0
sysimgguid=0x20000000000aa		# Chassis 1
switchguid=0x2000000000001(2000000000002)	# Spine 1 Chip 1
Switch	41 "S-0002000000000001"		# "MF0;rack-1:MQM8700/U1" enhanced port 0 lid 4 lmc 0
[1][ext 7]	"H-0002000000000100"[1](2000000000100) 		# "alpha mlx5_0" lid 1 2xHDR s=4 w=16 v=4
[2]	"H-0002000000000200"[2](2000000000222) 		# "alpha "b" #2; 4xSDR" lid 2 4xFDR10
[9]	"S-0002000000000009"[1]		# "gone" lid 9 4xHDR
[41]	"H-0002000000000300"[1](2000000000300) 		# "Mellanox Technologies Aggregation Node" lid 5 4xHDR

Non-Chassis Nodes

devid=0xcf09
caguid=0x2000000000300
Ca	1 "H-0002000000000300"		# "Mellanox Technologies Aggregation Node"
[1](2000000000300) 	"S-0002000000000001"[41]		# lid 5 lmc 0 "MF0;rack-1:MQM8700/U1" lid 4 4xHDR

devid=0x101b
caguid=0x2000000000100
Ca	1 "H-0002000000000100"		# "alpha mlx5_0"
[1](2000000000100) 	"S-0002000000000001"[1][ext 7]		# lid 1 lmc 0 "MF0;rack-1:MQM8700/U1" lid 4 2xHDR

caguid=0x2000000000200
Ca	2 "H-0002000000000200"		# "alpha "b" #2; 4xSDR"
[2](2000000000222) 	"S-0002000000000001"[2]		# lid 2 lmc 0 "MF0;rack-1:MQM8700/U1" lid 4 4xQDR
"#;

const BY_HAND: &str = r#"Switch 8 "left"
[1] "one"[1]
[3] "right"[3]  w=12 e=2
Switch	8	"right"   # the other rack
[3] "left"[3] w=1
[1] "two"
Hca 2 "one"
[1] "left"[1]
Hca 1 "two"
"#;

fn parse(text: &str) -> Topology {
    Topology::parse("net", text).unwrap()
}

fn refusal(text: &str) -> String {
    format!("{:#}", Topology::parse("net", text).unwrap_err())
}

fn modes(topology: &Topology) -> Vec<String> {
    topology
        .cables
        .iter()
        .map(|it| it.mode.to_string())
        .collect()
}

#[test]
fn ibnetdiscovers_output_keeps_everything_but_lids() {
    let topology = parse(DISCOVERED);
    let [switch, _, first, second] = &topology.nodes[..] else {
        panic!("{topology:?}");
    };
    assert_eq!(
        (switch.kind, switch.port_count(), switch.has_enhanced_port_0),
        (NodeKind::Switch, 41, true)
    );
    assert_eq!(
        [
            switch.guid,
            switch.ports[0].guid,
            switch.system_guid,
            first.system_guid
        ],
        [1, 2, 0xaa, 0x100].map(|low| 0x2_0000_0000_0000 + low)
    );
    assert_eq!((second.vendor_id, second.device_id), (0x2c9, Some(0x101b)));
    assert_eq!(second.description, "alpha \"b\" #2; 4xSDR");
    assert_eq!(second.ports[2].guid, 0x2_0000_0000_0222);
    assert_eq!(modes(&topology), ["2xHDR", "4xFDR10", "4xHDR"]);
    assert_eq!(topology.loose_ends, 1);
    let again = parse(&topology.to_string());
    assert_eq!(
        (again.nodes, again.cables),
        (topology.nodes, topology.cables)
    );
}

#[test]
fn a_file_for_ibsim_gets_the_guids_that_ibsim_would_give() {
    let topology = parse(BY_HAND);
    let guids = Vec::from_iter(topology.nodes.iter().map(|node| node.guid));
    assert_eq!(guids, [0x20_0000, 0x20_0001, 0x10_0000, 0x10_0003]);
    assert_eq!(topology.nodes[1].description, "the other rack");
    assert_eq!(modes(&topology), ["4xQDR", "1xQDR", "4xQDR"]);
    let peer = topology.peer(PortId { node: 3, port: 1 });
    assert_eq!(peer, Some(PortId { node: 1, port: 1 }));
    let faster = parse(&format!(
        "width=2\nextspeed=3\n{}",
        BY_HAND.replace(" w=1\n", " w=3 e=7\n")
    ));
    assert_eq!(modes(&faster), ["4xEDR"; 3]);
}

#[test]
fn a_file_reads_alike_however_it_is_saved() {
    for clean in [DISCOVERED, BY_HAND] {
        for text in [
            format!("\u{feff}{}", clean.replace('\n', " \r\n\r\n")),
            clean.replace('\t', "   ").replace('\n', "\n  "),
            clean.replace('\n', "\r"),
            clean.to_uppercase(),
            clean.to_lowercase(),
            clean.trim_end().into(),
        ] {
            let [found, expected] = [&text, clean].map(|it| parse(it).to_string().to_lowercase());
            assert_eq!(found, expected, "{text}");
        }
    }
}

#[test]
fn a_contradiction_gets_its_line_and_its_cause() {
    for (text, old, new, said) in [
        (
            BY_HAND,
            "\"left\"[1]",
            "\"left\"[2]",
            "line 8: \"one\"[1] is cabled to \"left\"[2] here, but to \"left\"[1] on line 2",
        ),
        (
            BY_HAND,
            "\"two\"\nHca",
            "\"one\"\nHca",
            "line 6: \"one\"[1] is cabled to \"right\"[1] here",
        ),
        (
            BY_HAND,
            "[1] \"two\"",
            "[1] \"too\"",
            "line 6: no Switch or Ca has the ID \"too\"",
        ),
        (
            BY_HAND,
            "[1] \"two\"",
            "[9] \"two\"",
            "line 6: \"right\" has no port 9: line 4 gives it 8",
        ),
        (
            BY_HAND,
            "[1] \"two\"",
            "[1] \"right\"[1]",
            "line 6: \"right\"[1] is cabled to itself",
        ),
        (
            BY_HAND,
            "[1] \"two\"",
            "[0] \"two\"",
            "line 6: a port's number is from 1 to 255",
        ),
        (
            BY_HAND,
            "1 \"two\"",
            "1 \"ONE\"",
            "line 9: \"ONE\" is already defined on line 7",
        ),
        (
            BY_HAND,
            "Switch 8",
            "Switch 256",
            "line 1: the number of ports is from 1 to 255; not \"256\"",
        ),
        (BY_HAND, "Switch 8", "Swich 8", "line 1: expected a Switch"),
        (
            BY_HAND,
            "Switch 8 \"left\"\n",
            "",
            "line 1: a port comes before",
        ),
        (BY_HAND, "w=1\n", "w=99\n", "line 5: w=99 is no width"),
        (
            BY_HAND,
            "Hca 1",
            "include \"more\"\nHca 1",
            "line 9: Ferro lacks ibsim's include",
        ),
        (
            DISCOVERED,
            "lid 4 2xHDR",
            "lid 4 4xHDR",
            "line 28: the cable is 4xHDR here, but 2xHDR on line 13",
        ),
        (
            DISCOVERED,
            "lid 4 2xHDR",
            "lid 4 2xZDR",
            "line 28: a speed is one of SDR",
        ),
        (
            DISCOVERED,
            "[2](2000000000222) \t\"",
            "[2](7) \t\"",
            "line 32: \"H-0002000000000200\"[2] has GUID 0x7 here",
        ),
        (
            DISCOVERED,
            "(2000000000222)",
            "(2000000000100)",
            "line 31: \"H-0002000000000200\"[2] has GUID 0x2000000000100, as",
        ),
        (
            DISCOVERED,
            "caguid=0x2000000000200",
            "caguid=0x2000000000001",
            "as the node on line 12 has",
        ),
        (
            DISCOVERED,
            "devid=0x101b",
            "devid=0x1101b",
            "line 25: devid has at most 16 bits",
        ),
    ] {
        let message = refusal(&text.replace(old, new));
        assert!(message.contains(said), "{new}: {message}");
    }
    assert_eq!(refusal("# nothing\n"), "\"net\" has no Switch or Ca");
}

#[test]
fn a_file_may_reach_each_limit_but_not_pass_it() {
    for (kind, ports, most, said) in [
        ("Switch", 1, MAX_SWITCHES, "at most 4096 switches"),
        ("Ca", 1, 40_000, "at most 40000 adapters"),
        ("Switch", 255, 1028, "at most 262144 ports"),
    ] {
        let file =
            |count| String::from_iter((0..count).map(|id| format!("{kind} {ports} \"{id}\"\n")));
        assert_eq!(parse(&file(most)).nodes.len(), most);
        let message = refusal(&file(most + 1));
        assert!(
            message.ends_with(&format!("line {}: a topology has {said}", most + 1)),
            "{message}"
        );
    }
}

#[test]
fn guests_take_the_named_adapters_and_then_the_first_hosts() {
    let place = |guests, names: &[&str]| {
        let names = Vec::from_iter(names.iter().map(|&name| name.into()));
        let topology = parse(DISCOVERED).place_guests(guests, &names);
        let topology = topology.map_err(|error| error.to_string())?;
        let guids = topology.nodes[..guests].iter().map(|node| node.guid as u16);
        Ok::<_, String>(Vec::from_iter(guids.zip(topology.guest_ports())))
    };
    let (first, second) = ((0x100, vec![1]), (0x200, vec![2]));
    assert_eq!(place(2, &[]).unwrap(), [first.clone(), second.clone()]);
    for name in [
        "0x2000000000222",
        "0002:0000:0000:0200",
        "h-0002000000000200",
    ] {
        assert_eq!(place(2, &[name]).unwrap(), [second.clone(), first.clone()]);
    }
    for (guests, names, said) in [
        (3, &[][..], "the topology has 2"),
        (1, &["alpha"], "more than one adapter is called \"alpha\""),
        (1, &["rack-1"], "no adapter is called \"rack-1\"; there are"),
        (2, &["ALPHA mlx5_0", "2000000000100"], "is named twice"),
        (1, &["a", "b"], "needs --nodes 2"),
    ] {
        let message = place(guests, names).unwrap_err();
        assert!(message.contains(said), "{message}");
    }
    assert_eq!(parse(DISCOVERED).find(true, "RACK-1").unwrap(), 0);
    let split = parse(&BY_HAND.replace("[3]", "#")).place_guests(2, &[]);
    assert!(split.unwrap_err().to_string().starts_with("no route leads"));
}

#[test]
fn a_fat_tree_reads_back_with_every_switch_port_in_use() {
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (leaves, spines, pods) = (rng.u16(1..5), rng.u16(1..4), rng.u16(1..4));
        let tree = FatTree {
            pods,
            cores: spines * rng.u16(u16::from(pods > 1)..3),
            cables: rng.u8(1..3),
            ..FatTree::new(u32::from(leaves * pods) * rng.u32(1..4), leaves, spines)
        };
        let text = tree.build().unwrap().to_string();
        let topology = parse(&text);
        assert_eq!(topology.to_string(), text);
        for node in &topology.nodes {
            assert_eq!(
                node.cabled_ports().count(),
                node.port_count().into(),
                "{tree:?}"
            );
        }
    }
    let error = FatTree::new(1000, 2, 2).build().unwrap_err().to_string();
    assert!(
        error.starts_with("each leaf would need 502 ports"),
        "{error}"
    );
}

#[test]
fn a_damaged_file_is_read_or_refused_with_its_line() {
    let mut accepted = 0;
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut text = Vec::from_iter([DISCOVERED, BY_HAND][rng.usize(..2)].chars());
        for _ in 0..rng.u8(1..4) {
            let (at, new) = (
                rng.usize(..text.len()),
                rng.choice(Vec::from_iter("\"[]()#=<&\\019x \né".chars())),
            );
            text.splice(
                at..text.len().min(at + rng.usize(..4)),
                new.filter(|_| rng.bool()),
            );
        }
        match Topology::parse("net", &String::from_iter(text)) {
            Err(error) => assert!(error.to_string().starts_with("\"net\", line "), "{error:#}"),
            Ok(topology) => {
                accepted += 1;
                assert_eq!(
                    parse(&topology.to_string()).cables.len(),
                    topology.cables.len()
                );
                let svg = Picture::new(&topology, |_| None).to_svg();
                assert_eq!(svg.matches('<').count(), svg.matches('>').count());
                _ = topology.place_guests(2, &[]);
            }
        }
    }
    assert!(accepted > 300, "{accepted}");
}
