//! One site as each of the three stores has it.
