//! One owner's byte-range locks on one file, with POSIX's splitting and merging.

use std::collections::BTreeMap;

use crate::status::{Result, Status};

/// Both ends are included.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Range {
    pub first: u64,
    pub last: u64,
}

impl Range {
    /// A length of all ones runs to the end of any file.
    pub fn from_wire(offset: u64, length: u64) -> Result<Self> {
        match (length, offset.checked_add(length)) {
            (u64::MAX, _) => Ok(Self { first: offset, last: u64::MAX }),
            (0, _) | (_, None) => Err(Status::Invalid),
            (_, Some(end)) => Ok(Self { first: offset, last: end - 1 }),
        }
    }

    pub fn wire_length(self) -> u64 {
        if self.last == u64::MAX { u64::MAX } else { self.last - self.first + 1 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Sharing {
    Shared = 1,
    Exclusive = 2,
}

/// Disjoint ranges, by their first byte.
#[derive(Default)]
pub struct Ranges(BTreeMap<u64, (u64, Sharing)>);

impl Ranges {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// From the highest down.
    fn overlapping(&self, range: Range) -> impl Iterator<Item = (Range, Sharing)> {
        let below = self.0.range(..=range.last).rev();
        let held = below.map(|(&first, &(last, sharing))| (Range { first, last }, sharing));
        held.take_while(move |(held, _)| held.last >= range.first)
    }

    /// A lock here that keeps another owner from having `range`.
    pub fn conflict(&self, range: Range, wanted: Sharing) -> Option<(Range, Sharing)> {
        self.overlapping(range).find(|&(_, held)| [held, wanted].contains(&Sharing::Exclusive))
    }

    /// Whether unlocking `range` would leave one lock more.
    pub fn would_split(&self, range: Range) -> bool {
        self.overlapping(range).any(|(held, _)| held.first < range.first && held.last > range.last)
    }

    /// Locks `range`, or unlocks it.
    pub fn set(&mut self, mut range: Range, sharing: Option<Sharing>) {
        let reach =
            Range { first: range.first.saturating_sub(1), last: range.last.saturating_add(1) };
        for (held, kind) in self.overlapping(reach).collect::<Vec<_>>() {
            self.0.remove(&held.first);
            if Some(kind) == sharing {
                range =
                    Range { first: range.first.min(held.first), last: range.last.max(held.last) };
                continue;
            }
            if held.first < range.first {
                self.0.insert(held.first, (held.last.min(range.first - 1), kind));
            }
            if held.last > range.last {
                self.0.insert(held.first.max(range.last + 1), (held.last, kind));
            }
        }
        self.0.extend(sharing.map(|sharing| (range.first, (range.last, sharing))));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn ranges_agree_with_a_lock_for_each_byte(
            steps in prop::collection::vec((0..24_usize, 0..8_usize, 0..3_usize), 1..40),
            base in prop_oneof![Just(0), Just(u64::MAX - 31)],
        ) {
            let (mut ranges, mut bytes) = (Ranges::default(), [None; 32]);
            let span = |first: usize, last: usize| Range { first: base + first as u64, last: base + last as u64 };
            for (first, more, kind) in steps {
                let sharing = [None, Some(Sharing::Shared), Some(Sharing::Exclusive)][kind];
                ranges.set(span(first, first + more + 1), sharing);
                bytes[first..=first + more + 1].fill(sharing);
                for (at, &byte) in bytes.iter().enumerate() {
                    let held = ranges.conflict(span(at, at), Sharing::Exclusive);
                    prop_assert_eq!(held.map(|(_, kind)| kind), byte);
                }
                let runs = bytes.chunk_by(|a, b| a == b).filter(|run| run[0].is_some());
                prop_assert_eq!(ranges.len(), runs.count());
            }
        }
    }
}
