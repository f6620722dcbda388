// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Generates bindings for libibverbs and librdmacm, with C wrappers for the inline verbs.

use std::{env, path::PathBuf, process::Command};

/// librdmacm's header, which includes libibverbs'.
const HEADER: &str = "/usr/include/rdma/rdma_cma.h";

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let run = |program: &str, args: &[&str]| {
        let status = Command::new(program).args(args).current_dir(&out).status();
        let status = status.unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
        assert!(status.success(), "{program} failed: {status}");
    };

    run(
        "bindgen",
        &[
            HEADER,
            "--output=verbs.rs",
            "--allowlist-item=(ibv|IBV|rdma|RDMA)_.*|ib_uverbs_advise_mr_advice|___ibv_query_port",
            "--no-prepend-enum-name",
            "--no-doc-comments",
            "--with-derive-default",
            "--wrap-unsafe-ops",
            "--wrap-static-fns",
            "--wrap-static-fns-path=inline",
        ],
    );
    run("cc", &["-O2", "-fPIC", "-c", "inline.c"]);
    run("ar", &["rcs", "libverbs_inline.a", "inline.o"]);

    println!("cargo::rerun-if-changed={HEADER}");
    println!("cargo::rustc-link-search={}", out.display());
    println!("cargo::rustc-link-lib=static=verbs_inline");
    println!("cargo::rustc-link-lib=ibverbs");
    println!("cargo::rustc-link-lib=rdmacm");
}
