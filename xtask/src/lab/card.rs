//! A simulated card in a server process of its own.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mlx5_sim::Snapshot;
use mlx5_tool::dump::{self, CommandDump};
use tempfile::TempDir;

use super::guest::TIMEOUT;
use crate::process::{self, Process};

/// A served card. Dropping it saves its state and ends the server.
pub struct Card {
    server: Process,
    sockets: TempDir,
    logs: PathBuf,
}

impl Card {
    pub(super) fn serve(mut command: Command, logs: PathBuf, options: &[&str]) -> Result<Self> {
        fs::create_dir_all(&logs)?;
        let sockets = tempfile::tempdir()?;
        let socket = sockets.path().join("card");
        command.args(["sim", "serve", "--log", "--socket"]).arg(&socket);
        command.arg("--trace").arg(logs.join("card.trace"));
        if !options.contains(&"--connect") {
            command.arg("--listen").arg(sockets.path().join("wire"));
        }
        let log_path = logs.join("card.log");
        let log = File::create(&log_path)?;
        let mut server = Process::spawn_tied(command.args(options), |server| {
            server.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        })?;
        process::poll("the simulator to start", TIMEOUT, || match server.status()? {
            Some(_) => bail!("{}", fs::read_to_string(&log_path)?),
            None => Ok(socket.exists().then_some(())),
        })?;
        Ok(Self { server, sockets, logs })
    }

    /// Its vfio-user socket.
    pub fn socket(&self) -> PathBuf {
        self.sockets.path().join("card")
    }

    /// The socket at which its port listens for a peer.
    pub fn wire(&self) -> PathBuf {
        self.sockets.path().join("wire")
    }

    /// Its state now, which is also saved as `card.json`.
    pub fn state(&self) -> Result<Snapshot> {
        let state = mlx5_tool::served_state(&self.socket())?;
        fs::write(self.logs.join("card.json"), serde_json::to_vec_pretty(&state)?)?;
        Ok(state)
    }

    /// Injects a fault, as `mlx5 sim inject` does.
    pub fn inject(&self, fault: &str) -> Result<()> {
        mlx5_tool::inject_faults(&self.socket(), &[fault])
    }

    /// Fails if the card has refused a command or has seen a rule broken.
    pub fn ensure_content(&self) -> Result<()> {
        let state = self.state()?;
        let failures = state.failed_commands.iter().map(ToString::to_string);
        let complaints: Vec<_> =
            state.violations.iter().map(ToString::to_string).chain(failures).collect();
        ensure!(complaints.is_empty(), "the card complained:\n{}", complaints.join("\n"));
        Ok(())
    }

    /// [`ensure_content`](Self::ensure_content), and fails if it still holds a page or an object.
    pub fn ensure_released(&self) -> Result<()> {
        self.ensure_content()?;
        let problems = self.state()?.problems();
        ensure!(problems.is_empty(), "the driver left behind:\n{}", problems.join("\n"));
        Ok(())
    }

    /// Runs an `mlx5` command on the card with our driver. No guest may have the card meanwhile.
    pub fn mlx5(&self, arguments: &[&str]) -> Result<String> {
        let device = format!("--device=vfio-user:{}", self.socket().display());
        process::output(mlx5()?.arg(device).args(arguments))
    }

    /// The inputs and outputs of the commands that complete during `action`.
    pub fn record<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<Vec<CommandDump>> {
        // The server gives its state only between commands, so the trace is then whole.
        let trace = || {
            self.state()?;
            anyhow::Ok(fs::read_to_string(self.logs.join("card.trace"))?)
        };
        let before = trace()?.len();
        action()?;
        Ok(dump::read(&trace()?[before..]))
    }

    /// The server's resident bytes: its own, and those of its client's that it has mapped.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.server.id()))?;
        let bytes = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"));
            anyhow::Ok(line.context("the server has no memory")?.trim().parse::<u64>()? * 1024)
        };
        Ok((bytes("RssAnon:")? + bytes("RssFile:")?, bytes("RssShmem:")?))
    }

    /// Waits a few seconds, and returns the share of a core that the server has used in them.
    pub fn idle_share(&self) -> Result<f64> {
        let (start, before) = (Instant::now(), self.server.cpu_time()?);
        std::thread::sleep(Duration::from_secs(5));
        Ok(self.server.cpu_time()?.saturating_sub(before).div_duration_f64(start.elapsed()))
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        // If the server has died, card.log says why.
        let _ = self.state();
    }
}

/// The `mlx5` command, which is part of this program.
pub(super) fn mlx5() -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("mlx5");
    Ok(command)
}
