//! A command in the background, with a log.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tempfile::NamedTempFile;

use crate::guest::is_guest;
use crate::shell::bash;
use crate::{out_dir, read, wait_for};

/// A running command. It is killed when this is dropped, or when the thread that started it ends.
pub struct Process {
    command: String,
    child: Child,
    log: NamedTempFile,
}

impl Process {
    /// Starts one simple command, written as for the shell. Both of its outputs go to the log.
    pub fn spawn(command: impl AsRef<str>) -> Self {
        let command = command.as_ref().to_owned();
        let log = NamedTempFile::with_prefix("process-").expect("create a log");
        let output = || File::options().append(true).open(log.path()).expect("open the log");
        let mut shell = bash(&format!("exec {command}"));
        shell.stdout(output()).stderr(output());
        let die_with_parent =
            || set_parent_process_death_signal(Some(Signal::KILL)).map_err(io::Error::from);
        // SAFETY: the hook makes one system call, and neither allocates nor locks.
        unsafe { shell.pre_exec(die_with_parent) };
        Self { command, child: shell.spawn().expect("run bash"), log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(self.log.path()).expect("read the log"))
    }

    /// Waits for a whole line that contains `text`, and returns the first.
    #[track_caller]
    pub fn wait_for_line(&mut self, text: &str) -> String {
        self.wait_for_nth_line(text, 0)
    }

    /// Sends `signal`, and returns the first line with `text` that is printed afterwards.
    #[track_caller]
    pub fn signal_and_wait_for_line(&mut self, signal: Signal, text: &str) -> String {
        let seen = self.log().lines().filter(|line| line.contains(text)).count();
        self.signal(signal);
        self.wait_for_nth_line(text, seen)
    }

    #[track_caller]
    fn wait_for_nth_line(&mut self, text: &str, skipped: usize) -> String {
        let line = wait_for(&format!("{text:?} from `{}`", self.command), || {
            let running = self.is_running();
            let log = self.log();
            let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            let line = whole_lines.filter(|line| line.contains(text)).nth(skipped);
            (line.is_some() || !running).then(|| line.map(|line| line.trim_end().to_owned()))
        });
        let Some(line) = line else { panic!("`{}` ended without {text:?}", self.command) };
        line
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("poll a child").is_none()
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "`{}` has already ended", self.command);
        kill_process(Pid::from_child(&self.child), signal).expect("signal a child");
    }

    /// Waits for it to end by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let what = format!("`{}` to end", self.command);
        wait_for(&what, || self.child.try_wait().expect("poll a child"))
    }

    /// Waits with no deadline but the guest's, for work whose length the caller chose.
    pub fn join(&mut self) -> ExitStatus {
        self.child.wait().expect("wait for a child")
    }

    /// Sends SIGTERM, expects status 0, and returns the log.
    #[track_caller]
    pub fn stop(&mut self) -> String {
        self.signal(Signal::TERM);
        let status = self.wait();
        assert!(status.success(), "`{}` ended with {status}", self.command);
        self.log()
    }

    /// `kill -9`.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait();
    }

    pub fn open_descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).expect("list descriptors").count()
    }

    pub fn resident_kib(&self) -> u64 {
        let status = read(format!("/proc/{}/status", self.pid()));
        // Huge pages are not part of VmRSS.
        let lines = status.lines().filter(|l| l.starts_with("VmRSS") || l.starts_with("Hugetlb"));
        lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum()
    }

    /// The time that its live threads have spent on a CPU.
    pub fn cpu_time(&self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).expect("list threads");
        let nanoseconds = threads.filter_map(|thread| {
            let counts = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
            counts.split(' ').next()?.parse::<u64>().ok()
        });
        Duration::from_nanos(nanoseconds.sum())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        if is_guest() {
            let name = format!("process-{}.log", self.pid());
            let _ = fs::write(out_dir().join(name), format!("{}\n{}", self.command, self.log()));
        }
        if std::thread::panicking() {
            // It may be stuck in the kernel behind whatever failed, so it is not waited for.
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("--- the log of `{}` ends:\n{tail}", self.command);
        } else {
            let _ = self.child.wait();
        }
    }
}
