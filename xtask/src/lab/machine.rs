//! A guest's hardware, and the QEMU command line that makes it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use super::Card;
use super::root::Root;

/// Most of these skip work that is slow under emulation. The console shows warnings and worse.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 loglevel=5 log_buf_len=4M panic=-1 net.ifnames=0 \
    mitigations=off nokaslr no_timer_check tsc=reliable cryptomgr.notests init_on_alloc=0 \
    nowatchdog lsm=capability";

/// What to boot: one vCPU, 1 GiB of memory and no devices until more are added.
#[derive(Clone)]
pub struct Machine {
    vcpus: u32,
    iommu: bool,
    pub(super) interactive: bool,
    pub(super) kernel: Option<PathBuf>,
    kernel_arguments: String,
    devices: Vec<String>,
    slots: u32,
}

impl Machine {
    /// The smallest machine.
    pub fn new() -> Self {
        Self {
            vcpus: 1,
            iommu: false,
            interactive: false,
            kernel: None,
            kernel_arguments: format!("{KERNEL_ARGUMENTS} tsc_early_khz={}", tsc_khz()),
            devices: Vec::new(),
            slots: 0,
        }
    }

    /// Sets the number of vCPUs.
    pub fn vcpus(mut self, count: u32) -> Self {
        self.vcpus = count;
        self
    }

    /// Adds a virtual IOMMU, which the guest's vfio-pci needs.
    pub fn iommu(mut self) -> Self {
        self.iommu = true;
        self.kernel_argument("intel_iommu=on")
    }

    /// Connects the guest's console to our terminal in place of a log file.
    pub fn interactive(mut self) -> Self {
        self.interactive = true;
        self
    }

    /// Boots this kernel in place of Debian's. It has built in all that the guest needs.
    pub fn kernel(mut self, file: PathBuf) -> Self {
        self.kernel = Some(file);
        self
    }

    /// Adds to the kernel's command line.
    pub fn kernel_argument(mut self, argument: &str) -> Self {
        self.kernel_arguments += &format!(" {argument}");
        self
    }

    /// Plugs in a card. The first is 0000:01:00.0, and the next 0000:02:00.0.
    pub fn card(mut self, card: &Card) -> Self {
        self.slots += 1;
        let bus = format!("slot{}", self.slots);
        let port = format!("pcie-root-port,id={bus},chassis={},hotplug=off", self.slots);
        let device = json!({
            "driver": "vfio-user-pci",
            "bus": bus,
            "socket": {"type": "unix", "path": card.socket()},
        });
        self.qemu_arguments(["-device", &port, "-device", &device.to_string()])
    }

    /// Adds a virtio-net interface at the other end of `card`'s wire.
    pub fn peer_of(self, card: &Card) -> Self {
        let id = format!("net{}", self.devices.len());
        let socket = option_value(&card.wire());
        let netdev = format!("stream,id={id},server=off,addr.type=unix,addr.path={socket}");
        let device = format!("virtio-net-pci,netdev={id},romfile=");
        self.qemu_arguments(["-netdev", &netdev, "-device", &device])
    }

    /// Adds any other device or backend.
    pub fn qemu_arguments<'a>(mut self, arguments: impl IntoIterator<Item = &'a str>) -> Self {
        self.devices.extend(arguments.into_iter().map(Into::into));
        self
    }

    pub(super) fn command(&self, root: &Root, files: &Files) -> Command {
        let mut qemu = root.command("usr/bin/qemu-system-x86_64");
        let in_root = |path| root.path().join(path);
        qemu.env("QEMU_MODULE_DIR", in_root("usr/lib/x86_64-linux-gnu/qemu"));
        qemu.arg("-L").arg(in_root("usr/share/qemu"));
        qemu.arg("-L").arg(in_root("usr/share/seabios"));
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
        qemu.arg("-kernel").arg(self.kernel.clone().unwrap_or_else(|| root.kernel()));
        qemu.arg("-initrd").arg(files.initramfs);

        let mut option = |name: &str, value: &str| {
            qemu.args([name, value]);
        };
        option("-append", &self.kernel_arguments);
        option("-display", "none");
        option("-accel", "tcg");
        // Newer models invite string and vector instructions that are slow to emulate.
        option("-cpu", "Nehalem");
        option("-smp", &self.vcpus.to_string());
        // A vfio-user server reaches guest memory through this file.
        option("-object", "memory-backend-memfd,id=mem,size=1G,share=on");
        option("-machine", "q35,memory-backend=mem,sata=off,smbus=off,i8042=off");
        if self.iommu {
            // It has to precede the devices that it serves.
            option("-device", "intel-iommu,intremap=on,caching-mode=on");
        }

        let console = match self.interactive {
            true => "stdio,id=console,signal=off".into(),
            false => format!("file,id=console,path={}", option_value(files.console)),
        };
        let control = format!("socket,id=control,path={}", option_value(files.control));
        for (id, backend) in [("console", console), ("control", control)] {
            option("-chardev", &backend);
            option("-serial", &format!("chardev:{id}"));
        }
        for (tag, path, readonly) in [("root", root.path(), "on"), ("work", files.work, "off")] {
            let path = option_value(path);
            let share = format!("local,mount_tag={tag},path={path},readonly={readonly}");
            option("-virtfs", &(share + ",security_model=none,multidevs=remap"));
        }
        qemu.args(&self.devices);
        qemu
    }
}

/// The rate of the host's time-stamp counter, which an emulated guest reads as its own. On a busy host
/// the guest's calibration can be wrong tenfold, and with it every timeout and every measurement.
#[allow(unsafe_code)]
fn tsc_khz() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // The lab refuses other hosts before it boots anything.
    #[cfg(not(target_arch = "x86_64"))]
    let ticks = || 0;
    let mut samples = [(); 5].map(|()| {
        let (start, first) = (Instant::now(), ticks());
        std::thread::sleep(Duration::from_millis(10));
        ((ticks() - first) as f64 / start.elapsed().as_secs_f64() / 1e3) as u64
    });
    samples.sort_unstable();
    samples[samples.len() / 2]
}

/// The host's files that one guest uses.
pub(super) struct Files<'a> {
    pub initramfs: &'a Path,
    pub console: &'a Path,
    pub control: &'a Path,
    pub work: &'a Path,
}

/// Quotes a path for QEMU's comma-separated options.
fn option_value(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}
