//! The link check: no public entry point can reach a panic, and no stack frame is large.
//!
//! Each checked crate gets a generated static library, in a workspace under `target/cross/link`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cargo_metadata::{Dependency, DependencyKind, Metadata, Package};
use itertools::Itertools;
use regex_lite::Regex;
use rustdoc_types::{Crate, FORMAT_VERSION};

use super::api::Api;
use super::entries::{self, Entries, Entry};
use super::graph::{ENTRY, Function, Graph, PANIC};
use crate::{process, workspace};

const FRAME_LIMIT: u64 = 1024;
const PLANTED: &str = "mlx5_planted";
/// How many entry points of [`PLANTED`] have a fault.
const PLANTED_FAULTS: usize = 7;

const PROFILE: &str = r#"
[profile.release]
opt-level = 2
lto = "fat"
codegen-units = 1
panic = "abort"
overflow-checks = true
"#;
const FLAGS: &str =
    "-Csymbol-mangling-version=v0 -Cno-redzone=yes -Zemit-stack-sizes -Zmerge-functions=disabled";

/// The generated library that instantiates one crate.
struct Harness<'a> {
    package: &'a Package,
    name: String,
    code: Entries,
}

pub fn check(metadata: &Metadata, drivers: &[&Package]) -> Result<()> {
    let member = |name: &str| metadata.packages.iter().find(|package| package.name == name);
    let opaque = member("opaque").context("the workspace lacks checks/opaque")?;
    let planted = member(PLANTED).context("the workspace lacks checks/planted")?;
    let harness = |package: &&'_ Package| package.name.replacen("mlx5", "link", 1);
    let mut harnesses: Vec<_> = ([&planted].into_iter().chain(drivers))
        .map(|package| Harness { package, name: harness(package), code: Entries::default() })
        .collect();

    let workspace = Workspace(metadata.target_directory.join("cross/link").into());
    workspace.create(metadata, &harnesses, opaque)?;
    let documented: Vec<_> = (harnesses.iter())
        .map(|harness| anyhow::Ok((harness.package, workspace.document(harness.package)?)))
        .try_collect()?;
    for (harness, (package, krate)) in harnesses.iter_mut().zip(&documented) {
        let used = visible(metadata, package);
        let is_used = |other: &Package| used.iter().any(|it| it.name == *other.name);
        let below = documented.iter().filter(|(other, _)| is_used(other)).map(|(_, krate)| krate);
        harness.code = entries::generate(&Api::new(below.chain([krate]).collect()), krate);
    }
    workspace.build(&mut harnesses, opaque)?;

    let (planted, drivers) = harnesses.split_first().context("nothing to check")?;
    planted.prove(&workspace.graph(planted)?)?;
    let mut faults = 0;
    for harness in drivers {
        faults += harness.report(&workspace.graph(harness)?);
    }
    for (reason, count) in drivers.iter().flat_map(|h| &h.code.exempt).counts().iter().sorted() {
        println!("Exempt: {count} functions: {reason}");
    }
    ensure!(faults == 0, "the link check found {faults} faults");
    println!("No panic is reachable, and no stack frame is above {FRAME_LIMIT} bytes");
    Ok(())
}

fn dependencies(package: &Package) -> impl Iterator<Item = &Dependency> {
    let is_on = |it: &Dependency| !it.optional || super::features(package).any(|on| on == it.name);
    package.dependencies.iter().filter(move |it| it.kind == DependencyKind::Normal && is_on(it))
}

/// The dependencies of `package`, and our crates below those, whose types its API may have too.
fn visible<'a>(metadata: &'a Metadata, package: &'a Package) -> Vec<&'a Dependency> {
    let is_used = |other: &&Package| dependencies(package).any(|it| it.name == *other.name);
    let below = metadata.packages.iter().filter(is_used).flat_map(|it| visible(metadata, it));
    dependencies(package).chain(below.filter(|it| it.path.is_some())).collect()
}

impl Harness<'_> {
    /// The library's source. Entry `n` is on line `n + 2`.
    fn source(&self, opaque: &Package) -> String {
        let entries = (self.code.entries.iter().enumerate())
            .map(|(n, entry)| format!("#[unsafe(no_mangle)] fn {ENTRY}{n}() {{ {} }}", entry.code))
            .join("\n");
        let opaque = opaque.manifest_path.with_file_name("src/opaque.rs");
        format!(
            "#![no_std] #![allow(warnings)]\n{entries}\n\
             #[path = {opaque:?}] mod opaque;\nuse opaque::*;\n{}\
             unsafe extern \"C\" {{ safe fn {PANIC}(info: *const ()) -> !; }}\n\
             #[panic_handler] fn panic(info: &core::panic::PanicInfo) -> ! {{ {PANIC}((&raw const *info).cast()) }}\n",
            self.code.implementations
        )
    }

    /// Holds the check itself to the planted faults.
    fn prove(&self, graph: &Graph) -> Result<()> {
        let large = graph.frames().take_while(|(bytes, _)| *bytes > FRAME_LIMIT).map(|it| it.1);
        let faulty = graph.panics().into_iter().map(|panic| panic.function).chain(large);
        let found: BTreeSet<_> = faulty.flat_map(|function| function.entries).collect();
        let is_planted =
            |entry: &Entry| entry.name.replace(PLANTED, "").to_lowercase().contains("planted");
        let planted: BTreeSet<_> = self.code.entries.iter().positions(is_planted).collect();
        ensure!(
            found == planted && found.len() == PLANTED_FAULTS && self.code.failures.is_empty(),
            "the link check is broken: of {PLANTED_FAULTS} planted faults it found {:?}. {}",
            Vec::from_iter(found.iter().map(|&n| &self.code.entries[n].name)),
            self.code.failures.join("\n")
        );
        println!("All {PLANTED_FAULTS} planted faults were found");
        Ok(())
    }

    /// Prints what was found, and returns the number of faults.
    fn report(&self, graph: &Graph) -> usize {
        let from = |function: &Function| {
            let names = function.entries.iter().map(|&n| &self.code.entries[n].name);
            let more = function.entries.len().saturating_sub(3);
            let more = if more > 0 { format!(" and {more} more") } else { String::new() };
            println!("      from {}{more}", names.take(3).join(", "));
        };
        println!("{}: {} entry points", self.package.name, self.code.entries.len());
        let mut faults = self.code.failures.len();
        for failure in &self.code.failures {
            println!("  CANNOT INSTANTIATE {failure}");
        }
        for panic in graph.panics() {
            faults += 1;
            println!("  PANIC in {}", panic.function.name);
            println!("      by {}", panic.chain.join(" -> "));
            panic.locations.iter().for_each(|location| println!("      at {location}"));
            from(&panic.function);
        }
        for (rank, (bytes, function)) in graph.frames().enumerate() {
            if bytes > FRAME_LIMIT {
                faults += 1;
                println!("  LARGE FRAME of {bytes} bytes in {}", function.name);
                from(&function);
            } else if rank < 3 {
                println!("  frame of {bytes} bytes in {}", function.name);
            } else {
                break;
            }
        }
        faults
    }
}

/// The directory of the generated workspace.
struct Workspace(PathBuf);

impl Workspace {
    fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = workspace::cargo();
        cargo.current_dir(&self.0).env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", FLAGS);
        cargo.env_remove("CARGO_ENCODED_RUSTFLAGS");
        cargo.args([subcommand, "--quiet", "--release", "--color=never", "--target-dir=target"]);
        cargo
    }

    fn create(&self, metadata: &Metadata, harnesses: &[Harness], opaque: &Package) -> Result<()> {
        let members = Vec::from_iter(harnesses.iter().map(|harness| &harness.name));
        let manifest = format!("[workspace]\nresolver = \"3\"\nmembers = {members:?}\n{PROFILE}");
        update(&self.0.join("Cargo.toml"), &manifest)?;
        fs::copy(metadata.workspace_root.join("Cargo.lock"), self.0.join("Cargo.lock"))?;

        for Harness { package, name, .. } in harnesses {
            let path = package.manifest_path.with_file_name("");
            let mut manifest = format!(
                "[package]\nname = {name:?}\nedition = \"2024\"\n\
                 [lib]\npath = \"lib.rs\"\ncrate-type = [\"staticlib\"]\n\
                 [dependencies]\n{} = {{ path = {path:?}, features = {:?} }}\n",
                package.name,
                Vec::from_iter(super::features(package))
            );
            for it in
                dependencies(opaque).chain(visible(metadata, package)).unique_by(|it| &it.name)
            {
                let source = match &it.path {
                    Some(path) => format!("path = {path:?}"),
                    None => format!("version = \"{}\"", it.req),
                };
                let features = format!(
                    "default-features = {}, features = {:?}",
                    it.uses_default_features, it.features
                );
                manifest += &format!("{} = {{ {source}, {features} }}\n", it.name);
            }
            update(&self.0.join(name).join("Cargo.toml"), &manifest)?;
            File::options().append(true).create(true).open(self.0.join(name).join("lib.rs"))?;
        }
        Ok(())
    }

    fn document(&self, package: &Package) -> Result<Crate> {
        let mut rustdoc = self.cargo("rustdoc");
        rustdoc.args(["--package", &package.name, "-Zunstable-options", "--output-format=json"]);
        process::output(rustdoc.args(["--", "--document-hidden-items", "--cap-lints=allow"]))?;
        let json = fs::read(self.0.join(format!("target/doc/{}.json", package.name)))?;
        let advice = "xtask's rustdoc-types must match the toolchain";
        let krate: Crate = serde_json::from_slice(&json).context(advice)?;
        ensure!(krate.format_version == FORMAT_VERSION, advice);
        Ok(krate)
    }

    /// Builds the libraries. An entry that does not compile becomes a failure, and is left out so
    /// that the rest can still be checked.
    fn build(&self, harnesses: &mut [Harness], opaque: &Package) -> Result<()> {
        let diagnostic = Regex::new(r"(?m)^(\w+)/lib\.rs:(\d+):\d+: (.*)")?;
        loop {
            for harness in &*harnesses {
                update(&self.0.join(&harness.name).join("lib.rs"), &harness.source(opaque))?;
            }
            let mut build = self.cargo("build");
            build.args(["--keep-going", "--message-format=short"]);
            let Err(error) = process::output(&mut build) else { return Ok(()) };
            let mut progress = false;
            for found in diagnostic.captures_iter(&error.to_string()) {
                if let Some(harness) = harnesses.iter_mut().find(|it| it.name == found[1])
                    && let Some(index) = found[2].parse::<usize>()?.checked_sub(2)
                    && let Some(entry) = harness.code.entries.get_mut(index)
                    && !std::mem::take(&mut entry.code).is_empty()
                {
                    harness.code.failures.push(format!("{}: {}", entry.name, &found[3]));
                    progress = true;
                }
            }
            if !progress {
                return Err(error);
            }
        }
    }

    fn graph(&self, harness: &Harness) -> Result<Graph> {
        let library = fs::read(self.0.join(format!("target/release/lib{}.a", harness.name)))?;
        let graph = Graph::read(&library, &harness.name)?;
        ensure!(graph.entries() == harness.code.entries.len(), "{} lost entries", harness.name);
        Ok(graph)
    }
}

/// Writes a file unless it is up to date, so that cargo does not rebuild.
fn update(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).ok().as_deref() != Some(text) {
        fs::create_dir_all(path.with_file_name(""))?;
        fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
