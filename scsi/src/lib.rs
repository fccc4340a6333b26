//! SCSI logical units: a CDB in, data and sense out.
