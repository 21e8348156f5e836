//! `cargo xtask fuzz`: builds the targets in `fuzz/` for libFuzzer, and runs them one at a time.

mod coverage;
mod fields;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cargo_metadata::Message;
use clap::ValueEnum;

use crate::process::{self, Process};
use crate::workspace;

/// What cargo-fuzz gives rustc, all of which is stable.
const INSTRUMENTATION: &[&str] = &[
    "--cfg=fuzzing",
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];
/// An input that takes longer than this is a finding.
const INPUT_TIMEOUT: Duration = Duration::from_secs(60);

/// What to fuzz, and for how long.
#[derive(clap::Args)]
pub struct Options {
    /// The target [default: each in turn]
    target: Option<Target>,
    /// How long to run each target.
    #[arg(long, value_name = "N", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Make the same choices on every run from the same corpus [default: other ones each time]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    seed: Option<u32>,
    /// Do not fuzz: run this one input, and print its steps.
    #[arg(long, value_name = "FILE", requires = "target")]
    replay: Option<PathBuf>,
    /// Do not fuzz: print the share of lines that the inputs found so far reach.
    #[arg(long, conflicts_with_all = ["replay", "seconds"])]
    coverage: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Target {
    /// Every field's accessors against a bit model and Linux's C macros.
    Layouts,
    /// Any replies, registers, EQEs and CQEs into the driver.
    Driver,
    /// Any sequence of the driver's calls against the simulator.
    Api,
    /// Any BAR writes, mailboxes, WQEs and packets into the simulator.
    Card,
    /// Every parser of text.
    Text,
}

impl Target {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The directory of the inputs that have reached new code. Later runs start from them.
    fn corpus(self, work: &Path) -> Result<PathBuf> {
        let corpus = work.join("corpus").join(self.name());
        fs::create_dir_all(&corpus)?;
        Ok(corpus)
    }

    fn command(self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env("MLX5_FUZZ_TARGET", self.name());
        command
    }
}

pub fn run(options: &Options) -> Result<()> {
    let work = workspace::metadata()?.target_directory.join("fuzzing").into_std_path_buf();
    let targets = options.target.as_ref().map_or(Target::value_variants(), std::slice::from_ref);
    if options.coverage {
        return coverage::report(targets, &work);
    }
    if let Some(input) = &options.replay {
        ensure!(input.is_file(), "{} is not a file", input.display());
    }

    let program = build(INSTRUMENTATION).context("the fuzzer needs a C and a C++ compiler")?;
    targets.iter().try_for_each(|&target| match &options.replay {
        Some(input) => {
            process::run(target.command(&program).env("MLX5_FUZZ_NARRATE", "").arg(input))
        }
        None => fuzz(target, &program, &work, options),
    })
}

/// Builds the program of `fuzz/` with `flags` for every crate, and returns its path.
fn build(flags: &[&str]) -> Result<PathBuf> {
    let (generated, mut cargo) = (fields::generate()?, workspace::cargo());
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    cargo.env("MLX5_FUZZ_FIELDS", generated.join(fields::TABLE));
    // With a target named, the flags stay away from build scripts and procedural macros.
    cargo.args(["rustc", "--package=mlx5_fuzz", "--bin=fuzzer", "--target=host-tuple"]);
    cargo.args(["--message-format=json-render-diagnostics", "--profile=fuzz", "--"]);
    // The program's own crate is mostly generated accessors, which would take minutes to optimise.
    cargo.args(["--cfg=linux_fields", "-Copt-level=0", "-Cdebuginfo=0"]);
    cargo.arg(format!("-Clink-arg={}", generated.join(fields::MACROS).display()));
    eprintln!("Building the fuzz targets");
    let messages = process::output(&mut cargo)?;
    let mut programs =
        Message::parse_stream(messages.as_bytes()).filter_map(|message| match message {
            Ok(Message::CompilerArtifact(artifact)) => artifact.executable,
            _ => None,
        });
    Ok(programs.next().context("cargo built no program")?.into())
}

fn fuzz(target: Target, program: &Path, work: &Path, options: &Options) -> Result<()> {
    let seconds = options.seconds;
    let (name, corpus) = (target.name(), target.corpus(work)?);
    let log = work.join(format!("{name}.log"));
    let mut fuzzer = target.command(program);
    fuzzer.current_dir(work).stdin(Stdio::null()).stderr(File::create(&log)?).arg(&corpus);
    fuzzer.args(["-max_len=4096", "-len_control=0", "-print_final_stats=1"]);
    fuzzer.args(options.seed.map(|seed| format!("-seed={seed}"))).stdout(Stdio::null());
    if let Target::Text = target {
        fuzzer.arg(workspace::metadata()?.workspace_root.join("fuzz/seeds"));
    }
    fuzzer.arg(format!("-max_total_time={seconds}")).arg(format!("-artifact_prefix={name}-"));
    fuzzer.arg(format!("-timeout={}", INPUT_TIMEOUT.as_secs()));

    let start = childrens_cpu_time()?;
    // libFuzzer runs the whole corpus before it looks at the time.
    let limit = Duration::from_secs(u64::from(seconds) + 3600);
    let status = Process::spawn(&mut fuzzer)?.wait(limit)?;
    let cpu = (childrens_cpu_time()? - start).as_secs();

    let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
    let last = |label: &str| text.rsplit_once(label)?.1.split_whitespace().next();
    let executions = last("stat::number_of_executed_units:").unwrap_or("no");
    let (edges, inputs) = (last(" cov: ").unwrap_or("no"), fs::read_dir(&corpus)?.count());
    println!(
        "{name}: {executions} executions in {cpu} s of CPU; {inputs} inputs reach {edges} edges"
    );
    if status.success() {
        return Ok(());
    }
    let report = text.rfind("panicked at").or(text.rfind("ERROR: ")).map_or("", |at| &text[at..]);
    report.lines().take(40).for_each(|line| eprintln!("{line}"));
    match last("Test unit written to ") {
        Some(input) => bail!(
            "{name} found a fault. To see its steps:\n  cargo xtask fuzz {name} --replay {}",
            work.join(input).display()
        ),
        None => bail!("the fuzzer failed ({status}); its output is in {}", log.display()),
    }
}

/// The processor time of the programs that we have waited for.
fn childrens_cpu_time() -> Result<Duration> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    // proc_pid_stat(5): cutime and cstime, in hundredths of a second.
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(13).take(2);
    let ticks: u64 = fields.map(str::parse::<u64>).sum::<Result<_, _>>()?;
    Ok(Duration::from_millis(10 * ticks))
}
