//! Holds the newest entries, compressed, in two segments that each begin with a checkpoint.
//!
//! A segment is no shorter than its checkpoint, so checkpoints cost in proportion to the entries,
//! however large the node.

use mountwarden_core::Reconciler;

use crate::{Entry, ReplayError, ReplayLog, log::encode};

pub(crate) struct SegmentRing {
    older: Option<Segment>,
    newer: Option<Segment>,
    size: usize,
}

struct Segment {
    checkpoint: Packed,
    entries: Vec<Packed>,
    /// How many more bytes of entries fill the segment.
    room: usize,
}

struct Packed(Box<[u8]>);

impl Packed {
    fn new(bytes: &[u8]) -> Self {
        Self(lz4_flex::compress_prepend_size(bytes).as_slice().into())
    }

    fn unpack(&self) -> Result<Vec<u8>, ReplayError> {
        lz4_flex::decompress_size_prepended(&self.0)
            .map_err(|error| ReplayError::Encode(error.to_string()))
    }
}

impl SegmentRing {
    /// The ring will hold between `size / 2` and `size` bytes of entries.
    pub(crate) fn new(size: usize) -> Self {
        Self { older: None, newer: None, size }
    }

    /// Begins a segment. The previous segment is kept only if the new one `follows` it with no gap.
    pub(crate) fn begin(
        &mut self,
        reconciler: &Reconciler,
        follows: bool,
    ) -> Result<(), ReplayError> {
        let mut bytes = Vec::new();
        encode(reconciler, &mut bytes)?;
        let room = bytes.len().max(self.size / 2);
        let segment = Segment { checkpoint: Packed::new(&bytes), entries: Vec::new(), room };
        self.older = self.newer.replace(segment).filter(|_| follows);
        Ok(())
    }

    /// Appends entries, and returns whether they have just filled the segment.
    pub(crate) fn push(&mut self, entries: &[Entry]) -> Result<bool, ReplayError> {
        let (Some(segment), mut bytes) = (&mut self.newer, Vec::new()) else { return Ok(false) };
        entries.iter().try_for_each(|entry| encode(entry, &mut bytes))?;
        segment.entries.push(Packed::new(&bytes));
        let before = segment.room;
        segment.room = before.saturating_sub(bytes.len());
        Ok(before > 0 && segment.room == 0)
    }

    /// A copy of the whole log, followed by `last`.
    pub(crate) fn snapshot(&self, last: &Entry) -> Result<ReplayLog, ReplayError> {
        let (segments, mut log) = (self.older.iter().chain(&self.newer), ReplayLog::default());
        if let Some(first) = segments.clone().next() {
            log.checkpoint = first.checkpoint.unpack()?;
        }
        for packed in segments.flat_map(|segment| &segment.entries) {
            log.entries.extend(packed.unpack()?);
        }
        encode(last, &mut log.entries).map(|()| log)
    }
}

#[cfg(test)]
mod tests {
    use mountwarden_core::{Config, Mode, Time};

    use super::*;
    use crate::Event;

    #[test]
    fn a_ring_that_has_wrapped_holds_between_half_its_size_and_all_of_it() {
        const SIZE: usize = 8 << 10;
        let (mut ring, reconciler) =
            (SegmentRing::new(SIZE), Reconciler::new(Config::new(Mode::Manage)));
        let entry = [Entry(Time::default(), Event::Poll(Vec::new()))];
        let one = rmp_serde::to_vec_named(&entry[0]).unwrap().len();
        ring.begin(&reconciler, false).unwrap();
        for pushed in 1..=4 * SIZE / one {
            if ring.push(&entry).unwrap() {
                ring.begin(&reconciler, true).unwrap();
            }
            let held = ring.snapshot(&entry[0]).unwrap().entries.len() - one;
            assert!(((pushed * one).min(SIZE / 2)..=SIZE + one).contains(&held), "{held} bytes");
        }
    }
}
