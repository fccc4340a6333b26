//! What must hold of the data, and of each SRP channel. The fabric holds its own rules.

mod conversation;
mod ledger;

pub use conversation::Conversation;
pub use ledger::{BLOCK_LEN, ledger, pattern};
