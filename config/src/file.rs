//! Reads the TOML file, and finds the line of a key in it.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{fmt, ops::Range};

use serde_path_to_error::Segment;
use toml_edit::Document;

use crate::problem::Step;
use crate::{Cause, Config, Key, Printable, Problem, write_back};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// A checked configuration, and the text that it came from.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    path: PathBuf,
    text: String,
    config: Config,
}

/// Reads as `FILE:LINE: KEY: what is wrong; the mend`.
#[derive(Debug, thiserror::Error)]
pub struct ConfigError {
    pub path: PathBuf,
    pub line: Option<usize>,
    pub problem: Problem,
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Printable(self.path.display()))?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        if self.problem.key != Key::default() {
            write!(f, ": {}", Printable(&self.problem.key))?;
        }
        write!(f, ": {}", Printable(&self.problem))
    }
}

/// Reads a UTF-8 file of bounded size, without its byte-order mark.
pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("the file is larger than 16 MiB"));
    }
    let text = String::from_utf8(bytes)
        .map_err(|_| io::Error::other("the file is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

impl ConfigFile {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let text = read_text(path).map_err(|error| ConfigError {
            path: path.into(),
            line: None,
            problem: Key::default().problem(&error).because((&error).into()),
        })?;
        Self::parse(path, text)
    }

    /// Reads the file again. An empty one is more likely half saved than meant to end everything.
    pub fn reload(&self) -> Result<Self, ConfigError> {
        let new = Self::load(&self.path)?;
        if new.text.is_empty() && !self.text.is_empty() {
            return Err(new.locate(
                Key::default()
                    .problem("the file is empty; to serve nothing, leave a comment in it"),
            ));
        }
        Ok(new)
    }

    /// `path` is only for messages.
    pub fn parse(path: &Path, text: String) -> Result<Self, ConfigError> {
        let mut file = Self { path: path.into(), text, config: Config::default() };
        let input: toml_edit::de::Deserializer =
            file.text.parse().map_err(|error| file.syntax_error(&error))?;
        file.config = serde_path_to_error::deserialize(input).map_err(|error| {
            let key = error.path().iter().fold(Key::default(), |key, step| match step {
                Segment::Seq { index } => key.index(*index),
                Segment::Map { key: name } | Segment::Enum { variant: name } => key.field(name),
                Segment::Unknown => key,
            });
            file.error_at(error.inner().span(), key.problem(in_toml_terms(error.inner().message())))
        })?;
        file.config.check().map_err(|problem| file.locate(problem))?;
        Ok(file)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// This file, changed as little as it takes to mean `config`.
    pub fn with(&self, config: &Config) -> Result<Self, Problem> {
        let refuse = |why: &dyn fmt::Display| {
            Key::default().problem(format!("the change cannot be written as TOML: {why}"))
        };
        let text =
            write_back::rewrite(&self.text, &self.config, config).map_err(|why| refuse(&why))?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(refuse(&"the file would be larger than 16 MiB"));
        }
        let new = Self::parse(&self.path, text).map_err(|why| refuse(&why))?;
        if new.config == *config { Ok(new) } else { Err(refuse(&"it would read back differently")) }
    }

    /// Fails if what is on disk is no longer this text.
    pub fn check_unedited(&self) -> Result<(), Problem> {
        if read_text(&self.path).is_ok_and(|text| text == self.text) {
            return Ok(());
        }
        let message = format!(
            "{} has been edited since it was loaded; run `millrace config reload` first",
            self.path.display()
        );
        Err(Key::default().problem(message).because(Cause::Busy))
    }

    /// Adds the line of the problem's key or, if that is left out, of the table that lacks it.
    pub fn locate(&self, problem: Problem) -> ConfigError {
        let span = Document::parse(&self.text).ok().and_then(|document| {
            let steps = problem.key.0.iter().scan(document.as_item(), |item, step| {
                *item = match step {
                    Step::Field(name) => item.get(name),
                    Step::Index(index) => item.get(index),
                }?;
                Some(item.span())
            });
            steps.flatten().last()
        });
        self.error_at(span, problem)
    }

    fn syntax_error(&self, error: &toml_edit::de::Error) -> ConfigError {
        let mut located = self.error_at(error.span(), Key::default().problem(error.message()));
        if let Some(line) = located.line.and_then(|line| self.text.lines().nth(line - 1)) {
            let start: String = line.trim().chars().take(80).collect();
            located.problem.message = format!("`{start}` is not TOML: {}", error.message());
        }
        located
    }

    fn error_at(&self, span: Option<Range<usize>>, problem: Problem) -> ConfigError {
        let line_of = |at| self.text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1;
        ConfigError { path: self.path.clone(), line: span.map(|at| line_of(at.start)), problem }
    }
}

/// Serde speaks of fields, maps and sequences.
fn in_toml_terms(message: &str) -> String {
    if let Some(name) = message.strip_prefix("missing field ") {
        return format!("{name} is missing; add it");
    }
    if message == "invalid type: map, expected a sequence" {
        return "this is a list of tables; write its header with double brackets, [[like.this]]"
            .into();
    }
    message
        .replace("unknown field", "unknown key")
        .replace("expected a sequence", "expected a list in [brackets]")
        .replace("expected a string", "expected text in \"quotes\"")
}
