//! The control plane: turns a configuration into running pollers.
