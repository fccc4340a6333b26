//! The poller thread: run loop, tasks, timers, io_uring and buffers.
