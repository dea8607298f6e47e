//! The newest entries, up to a size, and the reconciler as it was just before them.
//!
//! An entry that no longer fits is played into that second reconciler. So the checkpoint moves on
//! at the cost of one event, and the live reconciler never has to stop and be copied.

use std::collections::VecDeque;

use mountwarden_core::Reconciler;

use crate::{
    Entry, Tape, TapeError,
    mask::Mask,
    rerun::play,
    tape::{decode, encode},
};

pub(crate) struct Reel {
    checkpoint: Reconciler,
    entries: VecDeque<u8>,
    lengths: VecDeque<usize>,
    size: usize,
    mask: Mask,
}

impl Reel {
    /// `checkpoint` must not have heard of a pod or an attachment, since it is not masked.
    pub(crate) fn new(checkpoint: Reconciler, size: usize) -> Self {
        let (entries, lengths) = (VecDeque::with_capacity(size), VecDeque::new());
        Self { checkpoint, entries, lengths, size, mask: Mask::new() }
    }

    /// Starts afresh from a reconciler that may hold secrets.
    pub(crate) fn restart(&mut self, live: &Reconciler) -> Result<(), TapeError> {
        self.checkpoint = decode(&mut &self.mask.encode(live)?[..])?;
        self.entries.clear();
        self.lengths.clear();
        Ok(())
    }

    pub(crate) fn push(&mut self, entry: &Entry) -> Result<(), TapeError> {
        let bytes = self.mask.encode(entry)?;
        while self.entries.len() + bytes.len() > self.size {
            let Some(length) = self.lengths.pop_front() else { return self.retire(&bytes) };
            let oldest = Vec::from_iter(self.entries.drain(..length));
            self.retire(&oldest)?;
        }
        self.lengths.push_back(bytes.len());
        self.entries.extend(bytes);
        Ok(())
    }

    fn retire(&mut self, mut entry: &[u8]) -> Result<(), TapeError> {
        play(&mut self.checkpoint, &decode(&mut entry)?);
        Ok(())
    }

    /// A copy of all that it holds, followed by `last`.
    pub(crate) fn cut(&self, last: &Entry) -> Result<Tape, TapeError> {
        let (older, newer) = self.entries.as_slices();
        let entries = [older, newer, &self.mask.encode(last)?].concat();
        Ok(Tape { checkpoint: encode(&self.checkpoint)?, entries })
    }
}
