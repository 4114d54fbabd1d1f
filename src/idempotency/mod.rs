//! Makes a message that is delivered twice take effect once.
