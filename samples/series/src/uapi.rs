// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The driver-provider ABI as a C header.

use ferro_abi::{qp::QpShapes, ring::RingShape, user::*, Declaration, Layout};
use heck::ToSnakeCase;

pub const PATH: &str = "include/uapi/rdma/ferro-abi.h";

/// Each comes after those that it contains.
const STRUCTURES: [Declaration; 10] = [
    RingShape::DECLARATION,
    QpShapes::DECLARATION,
    ContextRequest::DECLARATION,
    ContextReply::DECLARATION,
    RingRequest::DECLARATION,
    SrqReply::DECLARATION,
    QpRequest::DECLARATION,
    AhReply::DECLARATION,
    MemoryCopy::DECLARATION,
    Refusal::DECLARATION,
];

pub fn header() -> String {
    let structures = STRUCTURES.iter().map(structure).collect::<String>();
    format!(
        "/* SPDX-License-Identifier: ((GPL-2.0 WITH Linux-syscall-note) OR MIT) */\n\
         /* Generated from include/ferro/user.rs. Reserved bytes must be zero. */\n\n\
         #ifndef FERRO_ABI_USER_H\n\
         #define FERRO_ABI_USER_H\n\n\
         #include <linux/types.h>\n\n\
         #define FERRO_UVERBS_ABI_VERSION {USER_ABI_VERSION}\n\
         #define FERRO_DOORBELL_MMAP_OFFSET {DOORBELL_MMAP_OFFSET}\n\
         #define FERRO_MEMORY_COPY_METHOD {MEMORY_COPY_METHOD:#x}\n\
         #define FERRO_MEMORY_COPY_HANDLE {MEMORY_COPY_HANDLE:#x}\n\
         #define FERRO_MEMORY_COPY_ALIGNMENT {MEMORY_COPY_ALIGNMENT}\n\
         {structures}\n\
         #endif /* FERRO_ABI_USER_H */\n"
    )
}

fn structure(declaration: &Declaration) -> String {
    let comment = |indent: &str, doc: &str| match doc {
        "" => String::new(),
        _ => format!("{indent}/*{doc} */\n"),
    };
    let mut text = format!(
        "\n{}{} {{\n",
        comment("", declaration.doc),
        c_type(declaration.name)
    );
    let reserved = match declaration.reserved_bytes {
        // checkpatch takes a last array of one element for a flexible one.
        1 => "u8".into(),
        bytes => format!("[u8; {bytes}]"),
    };
    let reserved = (declaration.reserved_bytes != 0).then_some(("reserved", &reserved[..], ""));
    for (name, rust_type, doc) in declaration.fields.iter().copied().chain(reserved) {
        let array = rust_type.trim_matches(['[', ']']).split_once(';');
        let (element, length) = array.map_or((rust_type, String::new()), |(element, length)| {
            (element, format!("[{}]", length.trim()))
        });
        text += &format!(
            "{}\t{} {name}{length};\n",
            comment("\t", doc),
            c_type(element.trim())
        );
    }
    text + "};\n"
}

fn c_type(rust_type: &str) -> String {
    match rust_type {
        // A plain `__u64` has a smaller alignment in 32-bit programs.
        "u64" => "__aligned_u64".into(),
        "u8" | "u16" | "u32" => format!("__{rust_type}"),
        name => format!("struct ferro_{}", name.to_snake_case()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{fs, mem::offset_of, process::Command};

    /// C's assertions that each structure is laid out as Rust's.
    macro_rules! assertions {
        ($($c:ident = $rust:ident { $($field:ident)* })*) => {[$(
            format!(
                "_Static_assert(sizeof(struct {0}) == {1} && _Alignof(struct {0}) == {2}, \"{0}\");\n",
                stringify!($c), size_of::<$rust>(), align_of::<$rust>(),
            ),
            $(format!(
                "_Static_assert(offsetof(struct {0}, {1}) == {2} && sizeof((struct {0}){{}}.{1}) == {3}, \"{1}\");\n",
                stringify!($c), stringify!($field), offset_of!($rust, $field), size_of_val(&$rust::default().$field),
            ),)*
        )*].concat()};
    }

    #[test]
    fn c_lays_the_structures_out_as_rust_does() {
        let assertions = assertions! {
            ferro_ring_shape = RingShape { depth entry_bytes }
            ferro_qp_shapes = QpShapes { send receive }
            ferro_context_request = ContextRequest { features version reserved }
            ferro_context_reply = ContextReply { features version reserved }
            ferro_ring_request = RingRequest { address ring }
            ferro_srq_reply = SrqReply { number reserved }
            ferro_qp_request = QpRequest { address rings }
            ferro_ah_reply = AhReply { destination_mac hop_limit reserved }
            ferro_memory_copy = MemoryCopy { offset address bytes write reserved }
            ferro_refusal = Refusal { text }
        };
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("layout.c");
        fs::write(&file, header() + "#include <stddef.h>\n" + &assertions).unwrap();
        for width in ["-m64", "-m32"] {
            let mut cc = Command::new("cc");
            cc.args([
                width,
                "-fsyntax-only",
                "-Wpadded",
                "-Werror",
                "-I/usr/include/x86_64-linux-gnu",
            ]);
            assert!(cc.arg(&file).status().unwrap().success(), "{width}");
        }
    }

    #[test]
    fn no_structure_of_the_abi_is_missing() {
        let source = include_str!("../../../include/ferro/user.rs");
        let names = source
            .lines()
            .filter_map(|line| line.trim().strip_prefix("struct ")?.split('[').next());
        let declared = STRUCTURES[2..].iter().map(|declaration| declaration.name);
        assert_eq!(Vec::from_iter(names), Vec::from_iter(declared));
    }
}
