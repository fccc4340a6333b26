//! The operations. Each decodes its arguments, acts, and appends what follows its status.

pub mod clients;
pub mod data;
pub mod entries;
pub mod listing;
pub mod locks;
pub mod navigation;
pub mod object;
pub mod opens;
pub mod xattrs;
