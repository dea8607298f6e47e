//! The newest entries, in two stretches that each begin with a checkpoint. All of it is compressed.
//!
//! A stretch is no shorter than its checkpoint, so checkpoints cost in proportion to the entries,
//! however large the node.

use mountwarden_core::Reconciler;

use crate::{Entry, Tape, TapeError, digest::Digester};

pub(crate) struct Reel {
    older: Option<Stretch>,
    newer: Option<Stretch>,
    size: usize,
    digester: Digester,
}

struct Stretch {
    checkpoint: Packed,
    entries: Vec<Packed>,
    /// How many more bytes of entries make it full.
    room: usize,
}

struct Packed(Box<[u8]>);

impl Packed {
    fn new(bytes: &[u8]) -> Self {
        Self(lz4_flex::compress_prepend_size(bytes).as_slice().into())
    }

    fn unpack(&self) -> Result<Vec<u8>, TapeError> {
        lz4_flex::decompress_size_prepended(&self.0)
            .map_err(|error| TapeError::Encode(error.to_string()))
    }
}

impl Reel {
    /// It is to hold between half of `size` bytes of entries and all of that.
    pub(crate) fn new(size: usize) -> Self {
        Self { older: None, newer: None, size, digester: Digester::new() }
    }

    /// Begins a stretch. Unless it `follows` on the last with nothing left out, that one is dropped too.
    pub(crate) fn begin(
        &mut self,
        reconciler: &Reconciler,
        follows: bool,
    ) -> Result<(), TapeError> {
        let mut bytes = Vec::new();
        self.digester.encode(reconciler, &mut bytes)?;
        let room = bytes.len().max(self.size / 2);
        let stretch = Stretch { checkpoint: Packed::new(&bytes), entries: Vec::new(), room };
        self.older = self.newer.replace(stretch).filter(|_| follows);
        Ok(())
    }

    /// Returns whether these have made the stretch full.
    pub(crate) fn push(&mut self, entries: &[Entry]) -> Result<bool, TapeError> {
        let (Some(stretch), mut bytes) = (&mut self.newer, Vec::new()) else { return Ok(false) };
        entries.iter().try_for_each(|entry| self.digester.encode(entry, &mut bytes))?;
        stretch.entries.push(Packed::new(&bytes));
        let before = stretch.room;
        stretch.room = before.saturating_sub(bytes.len());
        Ok(before > 0 && stretch.room == 0)
    }

    /// A copy of all that it holds, followed by `last`.
    pub(crate) fn cut(&self, last: &Entry) -> Result<Tape, TapeError> {
        let (stretches, mut tape) = (self.older.iter().chain(&self.newer), Tape::default());
        if let Some(first) = stretches.clone().next() {
            tape.checkpoint = first.checkpoint.unpack()?;
        }
        for packed in stretches.flat_map(|stretch| &stretch.entries) {
            tape.entries.extend(packed.unpack()?);
        }
        self.digester.encode(last, &mut tape.entries).map(|()| tape)
    }
}

#[cfg(test)]
mod tests {
    use mountwarden_core::{Config, Mode, Time};

    use super::*;
    use crate::{Event, tape::encode};

    #[test]
    fn a_reel_that_has_wrapped_holds_between_half_its_size_and_all_of_it() {
        const SIZE: usize = 8 << 10;
        let (mut reel, reconciler) = (Reel::new(SIZE), Reconciler::new(Config::new(Mode::Manage)));
        let entry = [Entry(Time::default(), Event::Poll(Vec::new()))];
        let one = encode(&entry[0]).unwrap().len();
        reel.begin(&reconciler, false).unwrap();
        for pushed in 1..=4 * SIZE / one {
            if reel.push(&entry).unwrap() {
                reel.begin(&reconciler, true).unwrap();
            }
            let held = reel.cut(&entry[0]).unwrap().entries.len() - one;
            assert!(((pushed * one).min(SIZE / 2)..=SIZE + one).contains(&held), "{held} bytes");
        }
    }
}
