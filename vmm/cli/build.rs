//! Links the binaries statically where the C library allows it.
//!
//! The ordinary way, `-C target-feature=+crt-static`, can only be set from a config file, which
//! `cargo install` ignores, and only with `--target`, which moves the binaries. So this puts linker
//! scripts in front of the shared libraries that rustc asks for, each of which names the static
//! one. `CALVE_LINK=dynamic` turns it off.
//!
//! It saves about 230 µs each time calve is executed, or 6% of a 3.9 ms restore. That is the
//! difference between two builds of an empty Rust program, with and without these scripts: 613 µs
//! against 388 µs from spawn to exit, each the minimum of 4,000 interleaved runs, on an AMD EPYC
//! (Zen 3) with glibc 2.36.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const ARCHIVES: [(&str, &str); 7] = [
    ("c", "-l:libc.a -l:libgcc_eh.a -l:libgcc.a"),
    ("gcc_s", "-l:libgcc_eh.a -l:libgcc.a"),
    ("dl", "-l:libdl.a"),
    ("m", "-l:libm.a"),
    ("pthread", "-l:libpthread.a"),
    ("rt", "-l:librt.a"),
    ("util", "-l:libutil.a"),
];

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=CALVE_LINK");
    let variable = |name| env::var(name).unwrap_or_default();
    if variable("CALVE_LINK") == "dynamic"
        || variable("CARGO_CFG_TARGET_ENV") != "gnu"
        || variable("CARGO_CFG_TARGET_FEATURE").contains("crt-static")
        || variable("HOST") != variable("TARGET")
    {
        return Ok(());
    }
    if !["libc.a", "libm.a", "libgcc_eh.a", "rcrt1.o"].into_iter().all(is_installed) {
        println!("cargo::warning=no static C library: calve will work, but start more slowly");
        return Ok(());
    }
    let directory = PathBuf::from(variable("OUT_DIR"));
    for (library, archives) in ARCHIVES {
        fs::write(directory.join(format!("lib{library}.so")), format!("GROUP({archives})\n"))?;
    }
    println!("cargo::rustc-link-arg-bins=-L{}", directory.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
    if applies_packed_relocations() {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
    Ok(())
}

/// Packed relocations are a thirtieth of the size, and every start applies some 10,000. Before
/// version 2.36, glibc's static start-up code would skip them without a word.
fn applies_packed_relocations() -> bool {
    let output = Command::new("getconf").arg("GNU_LIBC_VERSION").output();
    let version = output.map(|it| String::from_utf8_lossy(&it.stdout).into_owned());
    let minor =
        |text: String| text.trim().strip_prefix("glibc 2.")?.split('.').next()?.parse().ok();
    version.ok().and_then(minor).is_some_and(|minor: u32| minor >= 36)
}

/// The compiler repeats the bare name of a file that it cannot find.
fn is_installed(file: &str) -> bool {
    let compiler = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());
    let found = Command::new(compiler).arg(format!("-print-file-name={file}")).output();
    found.is_ok_and(|found| Path::new(String::from_utf8_lossy(&found.stdout).trim()).is_absolute())
}
