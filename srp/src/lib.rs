//! The SCSI RDMA Protocol and its target.
