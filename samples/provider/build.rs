// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Makes a symbol that libibverbs lacks an error at link time, and not when the provider is loaded.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,defs");
}
