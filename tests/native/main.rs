//! Whole-product tests that need no guest, in one executable to save link time.

mod infiniband;
mod load;
mod nfs;
mod operations;
mod rbd;
mod rpc;
mod scale;
mod start;
mod vhost;
