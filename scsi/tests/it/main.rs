//! Drives logical units the way a transport does.

mod any_input;
mod at_once;
mod basics;
mod cluster;
mod gateways;
mod host;
mod judge;
mod management;
mod reservations;
