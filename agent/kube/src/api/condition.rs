//! The Node's condition for its volumes.
