//! `cargo xtask cross`: the driver crates are fit for a kernel.

mod api;
mod bare_metal;
mod big_endian;
mod entries;
mod graph;
mod link;
mod scope;
mod toolchain;

use anyhow::{Result, ensure};
use cargo_metadata::Package;
use clap::ValueEnum;

pub use bare_metal::cargo as bare_metal_cargo;

use crate::workspace;

/// Not published, but compiled into kernels.
const KERNEL_INTERFACE: &str = "mlx5_nic";
/// Optional dependencies that add to a driver crate's API, each behind a feature of its name.
const OPTIONAL_APIS: [&str; 1] = ["smoltcp"];

/// Which checks to run.
#[derive(clap::Args)]
pub struct Options {
    /// The checks to run [default: all]
    checks: Vec<Check>,
    /// A target for `build`. May be repeated.
    #[arg(long, value_name = "TRIPLE", default_values = bare_metal::TARGETS)]
    target: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Check {
    /// Build for bare metal and FreeBSD with Rust 1.85.
    Build,
    /// Run the tests on 32-bit big-endian PowerPC with 64 KiB pages.
    Test,
    /// Look for reachable panics and large stack frames.
    Link,
}

pub fn run(options: &Options) -> Result<()> {
    let metadata = workspace::metadata()?;
    let mut drivers = Vec::new();
    for package in &metadata.packages {
        if is_driver(package)? {
            drivers.push(package);
        }
    }
    ensure!(!drivers.is_empty(), "the workspace has no driver crates");
    println!("Driver crates: {}", itertools::join(drivers.iter().map(|p| &p.name), ", "));

    let checks = if options.checks.is_empty() { Check::value_variants() } else { &options.checks };
    checks.iter().try_for_each(|check| match check {
        Check::Build => bare_metal::build(&metadata, &drivers, &options.target),
        Check::Test => big_endian::test(&metadata, &drivers),
        Check::Link => link::check(&metadata, &drivers),
    })
}

/// The options that select `packages` for cargo.
fn package_options(packages: &[&Package]) -> impl Iterator<Item = String> {
    packages.iter().flat_map(|package| {
        let features = features(package).map(|it| format!("--features={}/{it}", package.name));
        features.chain([format!("--package={}", package.name)])
    })
}

/// The features that `package` is checked with, besides its default ones.
fn features(package: &Package) -> impl Iterator<Item = &'static str> {
    OPTIONAL_APIS.into_iter().filter(|name| package.features.contains_key(*name))
}

/// Whether `package` is a published `no_std` library, or the [`KERNEL_INTERFACE`].
fn is_driver(package: &Package) -> Result<bool> {
    match package.targets.iter().find(|target| target.is_lib()) {
        Some(library) if package.publish.is_none() || package.name == KERNEL_INTERFACE => {
            let root = std::fs::read_to_string(&library.src_path)?;
            Ok(root.lines().any(|line| line.starts_with("#![") && line.contains("no_std")))
        }
        _ => Ok(false),
    }
}
