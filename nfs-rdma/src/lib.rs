//! An NFS server over RDMA and TCP.
