//! What a unit keeps on stable storage besides its blocks.

use std::sync::Arc;
use std::{fmt, io};

/// A small file, in effect. Its methods are called off the pollers, one at a time.
pub trait Record: fmt::Debug + Send + Sync {
    /// `None` if nothing was ever saved.
    fn load(&self) -> io::Result<Option<Vec<u8>>>;

    /// Replaces the content atomically, and returns once that is on stable storage.
    fn save(&self, content: &[u8]) -> io::Result<()>;
}

#[derive(Clone, Debug)]
pub struct Persistence {
    pub reservations: Arc<dyn Record>,
    /// For WRITE ATOMIC.
    pub journal: Arc<dyn Record>,
    /// Differs after each start of the machine.
    pub boot_id: String,
}
