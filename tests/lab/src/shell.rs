//! Shell commands, small files and waiting.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

/// Generous, because an emulated guest on a busy host can stall for many seconds.
const PATIENCE: Duration = Duration::from_secs(90);

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub(crate) fn bash(script: &str) -> Command {
    let binary = crate::millrace_path();
    let folder = binary.parent().expect("a file has a folder").display();
    let mut command = Command::new("bash");
    command.args(["-e", "-o", "pipefail", "-c", script]).stdin(Stdio::null());
    command.env("PATH", format!("{folder}:{}", std::env::var("PATH").unwrap_or_default()));
    command
}

/// Runs a bash script under `-e -o pipefail`, with `millrace` on its PATH.
pub fn try_sh(script: impl AsRef<str>) -> Outcome {
    let output = bash(script.as_ref()).output().expect("run bash");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    Outcome {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

/// Runs a script that must succeed, and returns its trimmed standard output.
#[track_caller]
pub fn sh(script: impl AsRef<str>) -> String {
    let Outcome { code, stdout, stderr } = try_sh(&script);
    assert!(code == Some(0), "`{}` ended with {code:?}\n{stdout}\n{stderr}", script.as_ref());
    stdout
}

/// Runs a script that must fail, and returns all that it printed.
#[track_caller]
pub fn sh_fails(script: impl AsRef<str>) -> String {
    let Outcome { code, stdout, stderr } = try_sh(&script);
    let failed_itself = !matches!(code, Some(0 | 126 | 127));
    assert!(failed_itself, "`{}` ended with {code:?}\n{stdout}\n{stderr}", script.as_ref());
    format!("{stdout}\n{stderr}")
}

/// A small text file's trimmed content.
#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    match fs::read_to_string(&path) {
        Ok(text) => text.trim().to_owned(),
        Err(error) => panic!("read {}: {error}", path.as_ref().display()),
    }
}

/// Writes a small file, such as a sysfs attribute.
#[track_caller]
pub fn write(path: impl AsRef<Path>, text: impl AsRef<str>) {
    if let Err(error) = fs::write(&path, text.as_ref()) {
        panic!("write {:?} to {}: {error}", text.as_ref(), path.as_ref().display());
    }
}

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} for {what}");
        let pause = start.elapsed() / 10;
        thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}
