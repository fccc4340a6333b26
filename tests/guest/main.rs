//! Every test that boots a guest, in one executable to save link time. One module a topic.

mod initiator;
mod attach;
mod cluster;
mod lab;
mod stock_initiator;
