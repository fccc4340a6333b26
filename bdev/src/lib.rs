//! Block devices behind one submit-and-complete interface.
