//! The SRP initiator, host block devices and the load generator.

pub mod host;
pub mod load;
pub mod split;
