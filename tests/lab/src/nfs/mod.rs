//! NFS: the stock client and server, and a bare client for what no stock one would send.

mod rpc;
mod stock;
pub mod v3;
pub mod v4;

pub use rpc::{Answer, RpcClient, Xdr};
pub use stock::{Knfsd, Mount, tool};
