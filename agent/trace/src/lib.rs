//! The trace's format, its flight recorder and its exporters.
