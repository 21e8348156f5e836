//! What builds modules for one of the lab's kernels: its build directory, and its compilers.

use std::fs;
use std::hash::Hash;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;

use crate::debian::{self, Apt};
use crate::{cache, process};

const PACKAGES: &[&str] = &[
    "bash",
    "bindgen",
    "coreutils",
    "dash",
    "diffutils",
    "findutils",
    "gcc",
    "grep",
    "libc6-dev",
    "libelf1t64",
    "make",
    "mawk",
    "sed",
];
/// The backported kernel is built with the release's Rust, not with the backported one.
const RUST_PACKAGES: &[&str] = &["cargo", "libstd-rust-dev", "rust-src", "rustc", "rustfmt"];

/// What is taken from the kernel's source and added to its headers.
const SOURCES: &[&str] = &[
    "drivers/android/binder",
    "drivers/base/base.h",
    "drivers/fwctl",
    "drivers/net/ethernet/mellanox/mlx5/core",
    "rust",
    "scripts/generate_rust_target.rs",
];

/// Debian's headers lack the Rust target and the metadata of the `kernel` crate. This makes just
/// those: `-o` and `may-sync-config` keep make from what the headers have already.
const PREPARE_RUST: &str = r#"
    rustc --edition=2021 "$1/scripts/generate_rust_target.rs" -o generate_rust_target
    ./generate_rust_target < include/config/auto.conf > scripts/target.json
    : > "$1/scripts/rust_is_available.sh"
    make -s -j"$(nproc)" -f "$1/Makefile" --no-print-directory -o prepare0 may-sync-config= \
        need-compiler=1 KRUSTFLAGS=-Cdebuginfo=0 prepare"#;

/// What building a whole kernel takes besides.
const KERNEL_PACKAGES: &[&str] = &["bc", "bison", "flex", "libelf-dev"];

/// Builds the kernel in `$0` with the options in its file `wanted`, and no others. Kconfig drops an
/// option silently if what it depends on is off.
const BUILD_KERNEL: &str = r#"
    cd "$0"
    make -s KCONFIG_ALLCONFIG=wanted allnoconfig
    if grep ^CONFIG_ wanted | grep -vxFf .config >&2; then
        echo "the kernel did not take the options above" >&2
        exit 1
    fi
    make -s -j"$(nproc)" vmlinux modules"#;

/// Lays the tools over `/usr`, apart from `/usr/local`, for one command.
const ENTER: &str = r#"
    mount --rbind /usr/local "$0/local"
    mount --rbind "$0" /usr
    PATH=/usr/bin exec "$@""#;

/// Raise this when the way that [`Tools`] are built changes, so that cached tools are replaced.
const BUILD_REVISION: u32 = 1;

/// An unpacked `/usr` with a kernel's headers and compilers.
pub struct Tools {
    root: PathBuf,
    release: String,
    /// The kernel's build directory, within `/usr/src`.
    directory: String,
}

impl Tools {
    /// Returns the cached tools for the kernel whose `uname -r` is `release`, building them first
    /// if need be.
    pub fn get(release: &str) -> Result<Self> {
        let recipe = (BUILD_REVISION, release, PACKAGES, RUST_PACKAGES, SOURCES, PREPARE_RUST);
        let directory = format!("linux-headers-{release}");
        Self::cached("kernel-tools", recipe, release, &directory, Self::prepare_headers)
    }

    /// The same for a kernel that is built from the source of that release, with just the options
    /// in `config`. Its image is `vmlinux` among the [`objects`](Self::objects).
    pub fn with_own_kernel(release: &str, config: &str) -> Result<Self> {
        let packages = [PACKAGES, RUST_PACKAGES, KERNEL_PACKAGES];
        let recipe = (BUILD_REVISION, release, packages, BUILD_KERNEL, config);
        Self::cached("own-kernel", recipe, release, "linux", |tools| tools.build_kernel(config))
    }

    fn cached(
        name: &str,
        recipe: impl Hash,
        release: &str,
        directory: &str,
        build: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Self> {
        let at = |root: &Path| Self {
            root: root.into(),
            release: release.into(),
            directory: directory.into(),
        };
        let root = cache::entry(name, recipe, |root| {
            // Before minutes are spent on something that could not be used.
            process::output(Command::new("unshare").args(["--map-root-user", "--mount", "true"]))
                .context("building modules for the lab needs unprivileged user namespaces")?;
            build(&at(root))
        })?;
        Ok(at(&root))
    }

    /// The directory for `make -C`, as [`command`](Self::command) sees it.
    pub fn kernel_directory(&self) -> PathBuf {
        Path::new("/usr/src").join(&self.directory)
    }

    /// The same directory, as the host sees it.
    pub fn objects(&self) -> PathBuf {
        self.root.join("usr/src").join(&self.directory)
    }

    /// The headers with [`SOURCES`] added, as the host sees them.
    pub fn source(&self) -> PathBuf {
        self.root.join("usr/lib/modules").join(&self.release).join("source")
    }

    /// Prepares to run one of the tools. It sees the host's files, except those under `/usr`.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-ec", ENTER]);
        command.arg(self.root.join("usr")).arg(program);
        command
    }

    /// Prepares Kbuild to build the modules in `directory`.
    pub fn make(&self, directory: &Path) -> Result<Command> {
        ensure!(
            !directory.starts_with("/usr") || directory.starts_with("/usr/local"),
            "the lab's compilers hide {}: move the checkout out of /usr",
            directory.display()
        );
        let mut make = super::kbuild(self.command("make"), &self.kernel_directory(), directory)?;
        // There is no pahole here, and without BTF no need to say so.
        make.args(["CONFIG_PAHOLE_VERSION=0", "CONFIG_DEBUG_INFO_BTF_MODULES="]);
        Ok(make)
    }

    /// Unpacks the package with the release's source, and returns its name.
    fn fetch_source(&self, apt: &Apt) -> Result<String> {
        let version = apt.version(&format!("linux-headers-{}", self.release)).context(
            "Debian no longer has the lab's kernel: delete the cache to move to its newest",
        )?;
        let source = format!("linux-source-{}", version.splitn(3, '.').take(2).join("."));
        apt.unpack(&[&format!("{source}={version}")], &self.root)?;
        Ok(source)
    }

    /// Unpacks the compilers and `more` packages, and runs `meanwhile` beside that.
    fn fetch_compilers(
        &self,
        apt: &Apt,
        more: &[&str],
        meanwhile: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        let rust =
            RUST_PACKAGES.iter().map(|name| format!("{name}/{}", debian::SUITE)).collect_vec();
        let packages = [PACKAGES, more, &rust.iter().map(String::as_str).collect_vec()].concat();
        thread::scope(|scope| {
            let other = scope.spawn(meanwhile);
            apt.unpack_with_dependencies(&packages, &self.root)?;
            other.join().map_err(|_| anyhow!("unpacking the source panicked"))?
        })?;
        for (link, target) in [("awk", "mawk"), ("cc", "gcc")] {
            symlink(target, self.root.join("usr/bin").join(link))?;
        }
        Ok(fs::create_dir_all(self.root.join("usr/local"))?)
    }

    /// Extracts `paths` of the source, or all of it, into `directory`, and deletes the archive.
    fn extract(&self, package: &str, paths: &[&str], directory: &Path) -> Result<()> {
        let archive = self.root.join(format!("usr/src/{package}.tar.xz"));
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--no-same-owner", "--strip-components=1", "--file"]).arg(&archive);
        tar.args(paths.iter().map(|path| format!("{package}/{path}")));
        process::output(tar.current_dir(directory))?;
        Ok(fs::remove_file(archive)?)
    }

    fn build_kernel(&self, config: &str) -> Result<()> {
        let (apt, tree) = (Apt::new()?, self.objects());
        let source = self.fetch_source(&apt)?;
        fs::create_dir(&tree)?;
        self.fetch_compilers(&apt, KERNEL_PACKAGES, || self.extract(&source, &[], &tree))?;
        fs::write(tree.join("wanted"), config)?;
        eprintln!("Compiling the kernel");
        let mut build = self.command("sh");
        process::output(build.args(["-ec", BUILD_KERNEL]).arg(self.kernel_directory())).map(drop)
    }

    fn prepare_headers(&self) -> Result<()> {
        let (apt, headers) = (Apt::new()?, &self.directory);
        let source = self.fetch_source(&apt)?;
        let [base, common, kbuild] = ["linux-base-", "-common", "linux-kbuild-"]
            .map(|part| apt.dependency(headers, |name| name.contains(part)));
        apt.unpack(&[headers, &base?, &common?, &kbuild?], &self.root)?;
        self.fetch_compilers(&apt, &[], || self.add_sources(&source))?;
        // Without the kernel's types Kbuild leaves out BTF, and so needs no pahole.
        fs::remove_file(self.objects().join("vmlinux"))?;

        eprintln!("Compiling the kernel's Rust crates");
        let source = Path::new("/").join(self.source().strip_prefix(&self.root)?);
        let script = format!("cd \"$0\"; set -- \"$(realpath \"$1\")\"{PREPARE_RUST}");
        let mut prepare = self.command("sh");
        process::output(prepare.args(["-ec", &script]).arg(self.kernel_directory()).arg(source))?;
        Ok(())
    }

    fn add_sources(&self, package: &str) -> Result<()> {
        let unpacked = tempfile::tempdir_in(&self.root)?;
        self.extract(package, SOURCES, unpacked.path())?;
        // One by one, because the headers' `scripts` is a link that tar would replace.
        for path in SOURCES {
            let target = self.source().join(path);
            fs::create_dir_all(target.parent().context("a source has no directory")?)?;
            fs::rename(unpacked.path().join(path), target)?;
        }
        Ok(())
    }
}
