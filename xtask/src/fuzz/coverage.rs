//! The lines that the corpora reach, by LLVM's source-based coverage.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Target;
use crate::{cache, conda, process, workspace};

/// The inputs of one run of the program, which keeps its command line short.
const BATCH: usize = 500;

pub fn report(targets: &[Target], work: &Path) -> Result<()> {
    let (tools, counts) = (llvm_tools()?, work.join("coverage"));
    let program = super::build(&["-Cinstrument-coverage"])?;
    cache::empty_dir(&counts)?;
    let mut rows = Vec::new();
    for &target in targets {
        let inputs = fs::read_dir(target.corpus(work)?)?.map(|entry| Ok(entry?.path()));
        let (name, inputs) = (target.name(), inputs.collect::<Result<Vec<_>>>()?);
        ensure!(!inputs.is_empty(), "{name} has no inputs yet: run `cargo xtask fuzz {name}`");
        let mut profiles = Vec::new();
        for (number, batch) in inputs.chunks(BATCH).enumerate() {
            let profile = counts.join(format!("{name}-{number}.profraw"));
            process::output(
                target.command(&program).env("LLVM_PROFILE_FILE", &profile).args(batch),
            )?;
            profiles.push(profile);
        }
        rows.push((name, profiles));
    }
    if rows.len() > 1 {
        rows.push(("all".into(), rows.iter().flat_map(|row| row.1.clone()).collect()));
    }

    let root = workspace::metadata()?.workspace_root;
    for (name, profiles) in rows {
        let (merged, lines) = (counts.join("merged.profdata"), counts.join(format!("{name}.lcov")));
        process::output(
            Command::new(tools.join("llvm-profdata"))
                .args(["merge", "-o"])
                .arg(&merged)
                .args(profiles),
        )?;
        let mut export = Command::new(tools.join("llvm-cov"));
        export.args(["export", "--format=lcov", "--skip-functions", "--instr-profile"]);
        let text = process::output(export.arg(merged).arg(&program))?;
        fs::write(&lines, &text)?;
        println!("{name} ({}):", lines.display());
        for (folder, (reached, all)) in by_folder(&text, root.as_std_path()) {
            if reached > 0 && folder != "fuzz" {
                println!("  {folder:<10} {reached:>5} of {all:>5} lines, {}%", 100 * reached / all);
            }
        }
    }
    Ok(())
}

/// The lines that an LCOV trace has as reached, and all of them, in each folder of `root`.
fn by_folder<'a>(trace: &'a str, root: &Path) -> BTreeMap<&'a str, (usize, usize)> {
    let (mut folders, mut folder) = (BTreeMap::<_, (usize, usize)>::new(), None);
    for (key, value) in trace.lines().filter_map(|line| line.split_once(':')) {
        match (key, folder) {
            ("SF", _) => {
                folder = Path::new(value)
                    .strip_prefix(root)
                    .ok()
                    .and_then(|path| path.iter().next()?.to_str())
            }
            ("DA", Some(folder)) => {
                let (reached, all) = folders.entry(folder).or_default();
                (*reached, *all) = (*reached + usize::from(!value.ends_with(",0")), *all + 1);
            }
            _ => {}
        }
    }
    folders
}

/// The directory of the `llvm-cov` that suits rustc: its own, or else conda-forge's.
fn llvm_tools() -> Result<PathBuf> {
    let rustc = |argument| process::output(Command::new("rustc").arg(argument));
    let own = Path::new(rustc("--print=target-libdir")?.trim()).with_file_name("bin");
    if own.join("llvm-cov").exists() {
        return Ok(own);
    }
    let version = rustc("-vV")?;
    let major = version.split_once("LLVM version: ").and_then(|(_, rest)| rest.split('.').next());
    let package = format!("llvm-tools={}", major.context("rustc names no LLVM")?);
    let root = conda::root("llvm-tools", &[package], &[]);
    Ok(root
        .context(
            "llvm-cov is missing: run `rustup component add llvm-tools`, or install micromamba",
        )?
        .join("bin"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_counted_in_their_folder_of_the_workspace() {
        let trace =
            "SF:/w/ifc/a.rs\nDA:1,10\nDA:2,0\nSF:/other/b.rs\nDA:1,1\nSF:/w/ifc/c.rs\nDA:7,3\n";
        assert_eq!(by_folder(trace, Path::new("/w")), [("ifc", (2, 3))].into());
    }
}
