//! Typed settings for the file, the daemon and the command line.
