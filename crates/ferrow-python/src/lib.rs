//! The native module of the Python package `ferrow`.
