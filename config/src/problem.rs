//! What is wrong with a configuration, and where.

use std::fmt;

/// The way to a value, such as `bdev[2].path`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Key(pub(crate) Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Field(String),
    Index(usize),
}

impl Key {
    pub fn new(table: &str) -> Self {
        Self::default().field(table)
    }

    #[must_use]
    pub fn field(&self, name: impl ToString) -> Self {
        self.then(Step::Field(name.to_string()))
    }

    #[must_use]
    pub fn index(&self, index: usize) -> Self {
        self.then(Step::Index(index))
    }

    fn then(&self, step: Step) -> Self {
        Self(self.0.iter().cloned().chain([step]).collect())
    }

    /// `message` says what is wrong and then, after a semicolon, the mend.
    pub fn problem(&self, message: impl ToString) -> Problem {
        Problem { key: self.clone(), message: message.to_string(), cause: Cause::Invalid }
    }

    pub(crate) fn twice(&self, what: impl fmt::Display) -> Problem {
        self.problem(format!("{what} is used twice; keep one")).because(Cause::Duplicate)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(position, step)| match step {
            Step::Field(name) if position == 0 => f.write_str(name),
            Step::Field(name) => write!(f, ".{name}"),
            Step::Index(index) => write!(f, "[{index}]"),
        })
    }
}

/// Why a configuration was refused, for callers that answer with a code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Invalid,
    Duplicate,
    Missing,
    Busy,
    /// The machine refused, with this `errno`.
    System(i32),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub key: Key,
    pub message: String,
    pub cause: Cause,
}

impl Problem {
    #[must_use]
    pub fn because(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }
}

impl From<&std::io::Error> for Cause {
    fn from(error: &std::io::Error) -> Self {
        use std::io::ErrorKind::{AddrInUse, NotFound, ResourceBusy, WouldBlock};
        match (error.kind(), error.raw_os_error()) {
            (AddrInUse | ResourceBusy | WouldBlock, _) => Self::Busy,
            (_, Some(errno)) => Self::System(errno),
            (NotFound, None) => Self::Missing,
            (_, None) => Self::Invalid,
        }
    }
}
