//! The Debian root that is both the guest's file system and the source of QEMU and the kernel.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::debian::{self, Apt};
use crate::{cache, process};

const PACKAGES: &[&str] = &[
    // The machine
    "qemu-system-x86",
    "busybox-static",
    "xz-utils",
    "zstd",
    // A base system
    "base-files",
    "base-passwd",
    "bash",
    "coreutils",
    "dash",
    "diffutils",
    "findutils",
    "grep",
    "gzip",
    "kmod",
    "libc-bin",
    "mawk",
    "mount",
    "ncurses-base",
    "netbase",
    "pciutils",
    "procps",
    "sed",
    "strace",
    "util-linux",
    // Ethernet
    "ethtool",
    "iperf3",
    "iproute2",
    "iputils-ping",
    "socat",
    "tcpdump",
    // RDMA
    "ibverbs-providers",
    "ibverbs-utils",
    "perftest",
    "python3-pyverbs",
    "rdmacm-utils",
];

/// Modules that are stored uncompressed, with their dependencies: under emulation,
/// decompressing one takes longer than the rest of its loading.
const FAST_MODULES: &[&str] = &[
    "9p",
    "9pnet_virtio",
    "mlx5_ib",
    "rdma_rxe",
    "rdma_ucm",
    "vfio_iommu_type1",
    "vfio_pci",
    "virtio_net",
];

/// What package scripts would have made: a link and its target.
const LINKS: &[(&str, &str)] = &[
    ("etc/group", "../usr/share/base-passwd/group.master"),
    ("etc/passwd", "../usr/share/base-passwd/passwd.master"),
    ("usr/bin/awk", "mawk"),
];

/// Raise this when [`Root::build`] changes, so that cached roots are replaced.
const BUILD_REVISION: u32 = 1;

/// An unpacked Debian system.
pub struct Root {
    path: PathBuf,
}

impl Root {
    /// Returns the cached root, building it first if need be.
    pub fn get() -> Result<Self> {
        ensure!(
            cfg!(all(target_os = "linux", target_arch = "x86_64")),
            "the lab needs an x86-64 Linux host"
        );
        let recipe = (BUILD_REVISION, debian::SUITE, PACKAGES, FAST_MODULES, LINKS);
        let path = cache::entry("lab-root", recipe, |path| Self { path: path.into() }.build())?;
        Ok(Self { path })
    }

    /// The root's directory on the host.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The uncompressed kernel.
    pub fn kernel(&self) -> PathBuf {
        self.path.join("boot/vmlinux")
    }

    /// The kernel's release, as `uname -r` prints it.
    pub fn kernel_release(&self) -> Result<String> {
        let directory = fs::read_dir(self.path.join("usr/lib/modules"))?.next();
        let name = directory.context("the root has no kernel")??.file_name();
        Ok(name.to_string_lossy().into_owned())
    }

    /// Prepares to run one of the root's programs on the host, with the root's libraries.
    /// `program` is a path within the root, such as `usr/bin/zstd`.
    pub fn command(&self, program: &str) -> Command {
        debian::command(&self.path, program)
    }

    /// The files of `modules` and their dependencies, in loading order.
    pub fn module_files(&self, modules: &[&str]) -> Result<Vec<PathBuf>> {
        let mut modprobe = self.command("usr/sbin/modprobe");
        modprobe.args(["--config=/dev/null", "--show-depends", "--all"]);
        modprobe.arg("--dirname").arg(&self.path);
        modprobe.arg("--set-version").arg(self.kernel_release()?);
        let mut files = Vec::new();
        for line in process::output(modprobe.args(modules))?.lines() {
            let file = line.trim_end().strip_prefix("insmod ").map(PathBuf::from);
            files.extend(file.filter(|file| !files.contains(file)));
        }
        Ok(files)
    }

    fn build(&self) -> Result<()> {
        let apt = Apt::new()?;
        apt.unpack_with_dependencies(PACKAGES, &self.path)?;

        // The image package itself would bring an init system and an initramfs generator.
        let image = apt.dependency("linux-image-amd64", |name| name.starts_with("linux-image-"))?;
        let [base, binary, modules] =
            ["base", "binary", "modules"].map(|part| image.replacen("image", part, 1));
        apt.unpack(&[&base, &binary, &modules], &self.path)?;

        eprintln!("Preparing the kernel");
        self.extract_kernel()?;
        self.index_modules()?;
        let modules = self.module_files(FAST_MODULES)?;
        process::output(self.command("usr/bin/xz").arg("--decompress").args(modules))?;
        self.index_modules()?;

        for (link, target) in LINKS {
            symlink(target, self.path.join(link)).with_context(|| format!("cannot link {link}"))?;
        }
        fs::write(self.path.join("etc/hosts"), "127.0.0.1 localhost\n")?;
        Ok(fs::create_dir(self.path.join("work"))?)
    }

    fn index_modules(&self) -> Result<()> {
        let mut depmod = self.command("usr/sbin/depmod");
        depmod.arg("--basedir").arg(&self.path);
        process::output(depmod.arg(self.kernel_release()?)).map(drop)
    }

    /// Takes the ELF kernel out of the boot image, so that the guest need not decompress it.
    fn extract_kernel(&self) -> Result<()> {
        let modules = self.path.join("usr/lib/modules");
        let image = fs::read(modules.join(self.kernel_release()?).join("vmlinuz"))?;
        let compressed = self.kernel().with_extension("zst");
        let payload = boot_image_payload(&image).context("the kernel is not an x86 boot image")?;
        fs::write(&compressed, payload)?;
        let mut zstd = self.command("usr/bin/zstd");
        process::output(zstd.args(["--decompress", "--rm"]).arg(compressed)).map(drop)
    }

    /// Writes an initramfs that holds only what mounting this root takes, with these files of `modules`.
    pub fn write_initramfs(&self, path: &Path, modules: &[PathBuf]) -> Result<()> {
        const DIRECTORY: u32 = 0o040_755;
        const PROGRAM: u32 = 0o100_755;
        let entry = |name: &str, mode, bytes: Vec<u8>| {
            let header = cpio::NewcBuilder::new(name).mode(mode);
            (header, std::io::Cursor::new(bytes))
        };
        let busybox = fs::read(self.path.join("usr/bin/busybox"))?;
        let mut entries = vec![
            entry("init", PROGRAM, include_bytes!("../../guest/init").into()),
            entry("busybox", PROGRAM, busybox),
            entry("root", DIRECTORY, Vec::new()),
            entry("modules", DIRECTORY, Vec::new()),
        ];
        for (order, file) in (10..).zip(modules) {
            entries.push(entry(&format!("modules/{order}.ko"), PROGRAM, fs::read(file)?));
        }
        cpio::write_cpio(entries.into_iter(), File::create(path)?)?;
        Ok(())
    }
}

/// The compressed kernel within a bzImage, as Linux's x86 boot protocol locates it.
fn boot_image_payload(image: &[u8]) -> Option<&[u8]> {
    const SETUP_SECTORS: usize = 0x1f1;
    const PAYLOAD_OFFSET: usize = 0x248;
    const PAYLOAD_LENGTH: usize = 0x24c;
    /// The payload ends with its uncompressed size.
    const TRAILER: usize = 4;
    let word = |at| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(SETUP_SECTORS)?) + 1) * 512 + word(PAYLOAD_OFFSET)?;
    image.get(start..start + word(PAYLOAD_LENGTH)?.checked_sub(TRAILER)?)
}
