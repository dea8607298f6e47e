//! A deterministic simulator and a model check of the reconciler.
