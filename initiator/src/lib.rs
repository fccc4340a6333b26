//! The SRP initiator, host block devices and the load generator.
