//! Running the driver crates' tests on a host that differs from ours in every way that it can:
//! 32-bit, big-endian PowerPC under qemu-user, with pages of 64 KiB.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use cargo_metadata::{Metadata, Package};

use super::toolchain::Toolchain;
use crate::debian::{self, Apt};
use crate::{cache, process};

const TARGET: &str = "powerpc-unknown-linux-gnu";
const PAGE_SHIFT: &str = "16";
/// QEMU is linked statically, and the other packages hold only what runs on PowerPC.
const PACKAGES: [&str; 5] = [
    "qemu-user",
    "libc6-powerpc-cross",
    "libc6-dev-powerpc-cross",
    "libgcc-s1-powerpc-cross",
    "libgcc-14-dev-powerpc-cross",
];

pub fn test(metadata: &Metadata, drivers: &[&Package]) -> Result<()> {
    // The simulator needs the pinned Rust.
    let rustc = |argument| process::output(Command::new("rustc").arg(argument));
    let version = rustc("--version")?;
    let version = version.split(' ').nth(1).and_then(|number| Some(number.rsplit_once('.')?.0));
    let toolchain = Toolchain::find(version.context("rustc names no version")?)?;
    let linker = Path::new(rustc("--print=target-libdir")?.trim()).with_file_name("bin/rust-lld");

    let root = root()?;
    let (prefix, gcc) =
        (root.join("usr/powerpc-linux-gnu"), root.join("usr/lib/gcc-cross/powerpc-linux-gnu/14"));
    let libc = prefix.join("lib");
    // What a C compiler would tell the linker.
    let mut arguments =
        vec![format!("--sysroot={}", root.display()), "--dynamic-linker=/lib/ld.so.1".into()];
    arguments.extend([&libc, &gcc].map(|directory| format!("-L{}", directory.display())));
    let objects = [
        libc.join("Scrt1.o"),
        libc.join("crti.o"),
        gcc.join("crtbeginS.o"),
        gcc.join("crtendS.o"),
        libc.join("crtn.o"),
    ];
    arguments.extend(objects.map(|object| object.display().to_string()));
    let mut flags =
        vec!["-Clinker-flavor=ld.lld".to_owned(), format!("-Clinker={}", linker.display())];
    flags.extend(arguments.iter().map(|argument| format!("-Clink-arg={argument}")));

    let runner = [&root.join("qemu-ppc"), Path::new("-L"), &prefix];
    let mut cargo = toolchain.cargo(metadata.workspace_root.as_std_path());
    cargo.env("CARGO_INCREMENTAL", "0").args([
        "test",
        "--quiet",
        "-Zbuild-std=std",
        "--target-dir",
    ]);
    cargo.arg(metadata.target_directory.join("cross/big-endian"));
    // Under emulation, optimising saves more time than it takes. Overflows are still checked.
    cargo.args(["--config=profile.dev.opt-level=1", "--config=profile.dev.debug=false"]);
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")).env("MLX5_SIM_PAGE_SHIFT", PAGE_SHIFT);
    cargo.arg(format!("--config=target.{TARGET}.runner={}", serde_json::to_string(&runner)?));
    cargo
        .args(["--tests", "--no-fail-fast", "--target", TARGET])
        .args(super::package_options(drivers));
    process::run(&mut cargo)?;
    println!("Their tests pass on {TARGET}, with pages of 2^{PAGE_SHIFT} bytes");
    Ok(())
}

/// A directory with `qemu-ppc` and the target's C library.
fn root() -> Result<PathBuf> {
    cache::entry("powerpc", (debian::SUITE, PACKAGES), |root| {
        Apt::new()?.unpack(&PACKAGES, root)?;
        fs::rename(root.join("usr/bin/qemu-ppc"), root.join("qemu-ppc"))?;
        Ok(fs::remove_dir_all(root.join("usr/bin"))?)
    })
}
