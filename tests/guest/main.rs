//! Every test that boots a guest, in one executable to save link time. One module a topic.

mod attach;
mod cluster;
mod faults;
mod initiator;
mod lab;
mod nfs;
mod operations;
mod stock_initiator;
mod vhost;
