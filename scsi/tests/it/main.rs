//! Drives logical units the way a transport does.

mod basics;
mod host;
mod management;
