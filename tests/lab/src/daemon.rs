//! `millrace serve`, with its files in a scratch folder.

use std::env;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::guest::is_guest;
use crate::{Process, Signal, write};

/// The program under test: `MILLRACE_BIN`, or the one that Cargo built with this executable.
pub fn millrace_path() -> PathBuf {
    env::var_os("MILLRACE_BIN").map(PathBuf::from).unwrap_or_else(|| {
        let own = env::current_exe().expect("own path");
        // Cargo names the program only to its own package's tests.
        let build = own.ancestors().find(|folder| folder.ends_with("build"));
        build.expect("Cargo's build folder; set MILLRACE_BIN").with_file_name("millrace")
    })
}

/// A daemon. It is also a [`Process`], for its log, `stop` and `kill`.
pub struct Daemon {
    process: Process,
    folder: TempDir,
    /// What its command line starts with.
    wrapper: String,
}

impl Daemon {
    /// Starts a daemon and waits until it is ready.
    ///
    /// In `config`, `$DIR` stands for the scratch folder, which is on tmpfs in the guest.
    /// `state_dir` and `rpc_socket` are set to lie there.
    #[track_caller]
    pub fn start(config: impl AsRef<str>) -> Self {
        Self::start_under("", config)
    }

    /// The same, with `wrapper` at the start of its command line.
    #[track_caller]
    pub fn start_under(wrapper: &str, config: impl AsRef<str>) -> Self {
        let mut daemon = Self::launch(config.as_ref(), wrapper);
        daemon.wait_until_ready();
        daemon
    }

    /// Starts a daemon with no capabilities, even for root, and does not wait for it.
    pub fn launch_unprivileged(config: impl AsRef<str>) -> Self {
        let is_root = rustix::process::geteuid().is_root();
        Self::launch(config.as_ref(), if is_root { "setpriv --bounding-set=-all" } else { "" })
    }

    /// Starts a daemon that must refuse to run, and returns what it printed.
    #[track_caller]
    pub fn refuses(config: impl AsRef<str>) -> String {
        let mut daemon = Self::launch(config.as_ref(), "");
        assert_eq!(daemon.wait().code(), Some(1));
        daemon.log()
    }

    fn launch(config: &str, wrapper: &str) -> Self {
        let parent = if is_guest() { "/run".into() } else { env::temp_dir() };
        let folder = TempDir::with_prefix_in("millrace-", parent).expect("create a folder");
        write_config(folder.path(), config);
        Self { process: serve(wrapper, folder.path()), folder, wrapper: wrapper.into() }
    }

    /// Starts it again after `stop` or `kill`, with the same files and a new log.
    #[track_caller]
    pub fn restart(&mut self) {
        self.relaunch();
        self.wait_until_ready();
    }

    /// The same, without waiting for it.
    #[track_caller]
    pub fn relaunch(&mut self) {
        assert!(!self.is_running(), "stop or kill the daemon first");
        self.process = serve(&self.wrapper, self.dir());
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        self.wait_for_line("millrace is ready");
    }

    /// Replaces the configuration file, for the next start or reload.
    pub fn write_config(&self, config: impl AsRef<str>) {
        write_config(self.dir(), config.as_ref());
    }

    /// Asks for the counters with SIGUSR1.
    #[track_caller]
    pub fn counters(&mut self) -> Counters {
        Counters(self.signal_and_wait_for_line(Signal::USR1, "counters:"))
    }

    /// The counters that it logged when it stopped.
    #[track_caller]
    pub fn counters_at_exit(&self) -> Counters {
        let log = self.log();
        Counters(log.lines().rfind(|line| line.contains("counters:")).expect("counters").into())
    }

    /// The scratch folder.
    pub fn dir(&self) -> &Path {
        self.folder.path()
    }

    pub fn config_path(&self) -> PathBuf {
        self.dir().join(CONFIG)
    }

    pub fn rpc_socket(&self) -> PathBuf {
        self.dir().join("rpc.sock")
    }
}

/// A daemon's line of `name=value` pairs.
#[derive(Debug)]
pub struct Counters(String);

impl Counters {
    /// A counter's value for each poller, or its only one.
    #[track_caller]
    pub fn each(&self, name: &str) -> impl Iterator<Item = u64> {
        assert!(self.0.contains(&format!(" {name}=")), "no counter {name} in {self:?}");
        let pairs = self.0.split([' ', ';']).filter_map(|pair| pair.split_once('='));
        pairs.filter(move |pair| pair.0 == name).map(|pair| pair.1.parse().expect("a count"))
    }

    /// Summed over the pollers.
    #[track_caller]
    pub fn get(&self, name: &str) -> u64 {
        self.each(name).sum()
    }
}

const CONFIG: &str = "millrace.toml";

fn write_config(folder: &Path, config: &str) {
    let paths = "[daemon]\nstate_dir = \"$DIR/state\"\nrpc_socket = \"$DIR/rpc.sock\"";
    let config = if config.contains("[daemon]") {
        config.replacen("[daemon]", paths, 1)
    } else {
        format!("{paths}\n{config}")
    };
    write(folder.join(CONFIG), config.replace("$DIR", &folder.to_string_lossy()));
}

fn serve(wrapper: &str, folder: &Path) -> Process {
    let config = folder.join(CONFIG);
    Process::spawn(format!("{wrapper} millrace serve --config '{}'", config.display()))
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Daemon {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
