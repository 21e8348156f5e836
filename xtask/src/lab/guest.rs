//! A running guest, and the shell commands that a scenario runs in it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::kernel_log::KernelLog;
use super::machine::{Files, Machine};
use super::root::Root;
use crate::process::{self, Process};

/// The limit on booting and on an ordinary command. It is far above their usual times, since
/// emulation on a loaded host is many times slower.
pub const TIMEOUT: Duration = Duration::from_secs(180);
/// How long the guest has to report that a command ran out of time.
const GRACE: Duration = Duration::from_secs(20);

/// How a command in the guest ended.
#[derive(Debug)]
pub struct Output {
    /// The exit status; 124 if the command ran out of time.
    pub status: i32,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

/// A booted guest. Dropping it ends QEMU.
pub struct Guest {
    qemu: Process,
    control: BufReader<UnixStream>,
    directory: PathBuf,
    transcript: File,
    commands: u32,
    launched: Instant,
}

impl Guest {
    /// Boots `machine`, with its logs and work directory under `directory`.
    pub(super) fn boot(root: &Root, machine: &Machine, directory: PathBuf) -> Result<Self> {
        let launched = Instant::now();
        // A socket's path is limited to about 100 bytes, which a checkout's may exceed.
        let scratch = tempfile::tempdir()?;
        let files = Files {
            initramfs: &scratch.path().join("initramfs"),
            control: &scratch.path().join("control"),
            console: &directory.join("console.log"),
            work: &directory.join("work"),
        };
        fs::create_dir_all(files.work.join(".commands"))?;
        let modules = match machine.kernel {
            Some(_) => Vec::new(),
            None => root.module_files(&["9pnet_virtio", "9p"])?,
        };
        root.write_initramfs(files.initramfs, &modules)?;
        let listener = UnixListener::bind(files.control)?;
        listener.set_nonblocking(true)?;

        let command = machine.command(root, &files);
        let log_path = directory.join("qemu.log");
        let mut log = File::create(&log_path)?;
        writeln!(log, "{command:?}")?;
        let mut qemu = Process::spawn_tied(&command, |qemu| {
            qemu.stderr(log);
            if !machine.interactive {
                qemu.stdin(Stdio::null());
            }
        })?;
        let control = process::poll("QEMU to start", TIMEOUT, || match listener.accept() {
            Ok((stream, _)) => Ok(Some(stream)),
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error.into()),
            Err(_) if qemu.status()?.is_some() => bail!("{}", fs::read_to_string(&log_path)?),
            Err(_) => Ok(None),
        })?;

        let mut guest = Self {
            qemu,
            control: BufReader::new(control),
            transcript: File::create(directory.join("commands.log"))?,
            directory,
            commands: 0,
            launched,
        };
        guest.reply(TIMEOUT).context("the guest did not boot")?;
        if machine.kernel.is_some() {
            guest.run("mkdir /run/bin; ln -s /usr/bin/true /run/bin/modprobe")?;
        }
        Ok(guest)
    }

    /// The time since QEMU was launched.
    pub fn uptime(&self) -> Duration {
        self.launched.elapsed()
    }

    /// The host's side of `/work`, the guest's writable current directory.
    pub fn work(&self) -> PathBuf {
        self.directory.join("work")
    }

    /// Runs `script` and returns its standard output, trimmed. Failure is an error.
    pub fn run(&mut self, script: &str) -> Result<String> {
        let output = self.try_run(script, TIMEOUT)?;
        ensure!(
            output.status == 0,
            "`{script}` ended with status {} in the guest\n{}{}",
            output.status,
            output.stdout,
            output.stderr
        );
        Ok(output.stdout.trim().to_owned())
    }

    /// Runs `script` in a new `bash -e -o pipefail`, and ends it after `timeout`. What it starts
    /// in the background lives on. Only a guest that stops answering is an error.
    pub fn try_run(&mut self, script: &str, timeout: Duration) -> Result<Output> {
        let name = self.start(script, timeout)?;
        let status = self.reply(timeout + GRACE);
        let status = status.with_context(|| format!("while running `{script}`"))?;
        let read = |extension| read_text(&self.work().join(&name).with_extension(extension));
        let output =
            Output { status: status.trim().parse()?, stdout: read("out")?, stderr: read("err")? };
        let (stdout, stderr, status) = (&output.stdout, &output.stderr, output.status);
        writeln!(self.transcript, "{stdout}{stderr}[status {status}]\n")?;
        Ok(output)
    }

    /// Everything that the kernel has logged, which is also saved as `kernel.log`.
    pub fn kernel_log(&mut self) -> Result<KernelLog> {
        self.run("dmesg --raw > kernel.log")?;
        let path = self.directory.join("kernel.log");
        fs::rename(self.work().join("kernel.log"), &path)?;
        KernelLog::parse(&read_text(&path)?)
    }

    /// The kernel's taint flags: 0 unless it has warned, or loaded a foreign module.
    pub fn taint(&mut self) -> Result<u64> {
        Ok(self.run("cat /proc/sys/kernel/tainted")?.parse()?)
    }

    /// Powers the guest off and waits for QEMU to end.
    pub fn shut_down(mut self) -> Result<()> {
        self.start("busybox poweroff -f", TIMEOUT)?;
        let status = self.qemu.wait(TIMEOUT)?;
        ensure!(status.success(), "QEMU failed ({status})");
        Ok(())
    }

    /// Hands `script` to the guest and returns the stem of its files within the work directory.
    fn start(&mut self, script: &str, timeout: Duration) -> Result<String> {
        self.commands += 1;
        let name = format!(".commands/{}", self.commands);
        fs::write(self.work().join(&name).with_extension("sh"), script)?;
        let uptime = self.uptime().as_secs_f32();
        writeln!(self.transcript, "[{uptime:.2} s] $ {script}")?;
        writeln!(self.control.get_mut(), "{name} {}", timeout.as_secs_f32())
            .context("the guest has stopped")?;
        Ok(name)
    }

    fn reply(&mut self, timeout: Duration) -> Result<String> {
        self.control.get_ref().set_read_timeout(Some(timeout))?;
        let mut line = String::new();
        match self.control.read_line(&mut line) {
            Ok(1..) => Ok(line),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("the guest gave no answer in {timeout:?}")
            }
            _ => bail!("the guest has stopped: see console.log and qemu.log"),
        }
    }
}

fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
