//! A verbs-shaped fabric interface, with RDMA and shared memory behind it.
