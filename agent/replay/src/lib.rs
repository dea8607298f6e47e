//! The tape of the reconciler's inputs, bundles, and their replay.
