//! Latencies in buckets that widen with their value, laid out as SPDK's tools read them.

/// Counts of latencies in nanoseconds. A bucket is at most 1/16 as wide as its values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram(pub(crate) Vec<u64>);

impl Histogram {
    /// Each power of two has `1 << GRANULARITY` buckets.
    pub const GRANULARITY: u32 = 4;
    /// The last range ends at 275 s, and takes everything longer too.
    pub const RANGES: usize = 35;
    pub(crate) const BUCKETS: usize = Self::RANGES << Self::GRANULARITY;

    #[inline]
    pub(crate) fn bucket_of(nanoseconds: u64) -> usize {
        let shift = (u64::BITS - nanoseconds.leading_zeros()).saturating_sub(Self::GRANULARITY + 1);
        let index = (u64::from(shift) << Self::GRANULARITY) + (nanoseconds >> shift);
        usize::try_from(index).unwrap_or(usize::MAX).min(Self::BUCKETS - 1)
    }

    fn start_of(bucket: usize) -> u64 {
        let shift = (bucket >> Self::GRANULARITY).saturating_sub(1);
        ((bucket - (shift << Self::GRANULARITY)) as u64) << shift
    }

    /// Every bucket, in order.
    pub fn counts(&self) -> impl Iterator<Item = u64> {
        self.0.iter().copied().chain(std::iter::repeat(0)).take(Self::BUCKETS)
    }

    /// The latency that `per_mille` of the operations did not exceed; `None` if there were none.
    pub fn quantile_ns(&self, per_mille: u64) -> Option<u64> {
        let wanted = (self.0.iter().sum::<u64>() * per_mille).div_ceil(1000).max(1);
        let mut seen = 0;
        let bucket = self.0.iter().position(|count| {
            seen += count;
            seen >= wanted
        })?;
        Some(Self::start_of(bucket).midpoint(Self::start_of(bucket + 1)))
    }

    pub(crate) fn combine(&mut self, other: &Self, with: fn(u64, u64) -> u64) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own = with(*own, *other));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_tile_the_range_in_spdks_layout() {
        for bucket in 0..Histogram::BUCKETS {
            let (start, end) = (Histogram::start_of(bucket), Histogram::start_of(bucket + 1));
            assert_eq!([start, end - 1].map(Histogram::bucket_of), [bucket; 2]);
            let range = (u64::BITS - start.leading_zeros()).saturating_sub(4);
            let spdk = u64::from(range) << 4 | (start >> range.saturating_sub(1)) & 15;
            assert_eq!(bucket as u64, spdk);
        }
        assert_eq!(Histogram::bucket_of(u64::MAX), Histogram::BUCKETS - 1);
    }

    #[test]
    fn quantiles_are_within_a_bucket() {
        let mut histogram = Histogram(vec![0; Histogram::BUCKETS]);
        assert_eq!(histogram.quantile_ns(500), None);
        (1..=1000).for_each(|micros| histogram.0[Histogram::bucket_of(micros * 1000)] += 1);
        for per_mille in [500, 990, 999] {
            let error = histogram.quantile_ns(per_mille).unwrap().abs_diff(per_mille * 1000);
            assert!(error <= per_mille * 1000 / 32);
        }
    }
}
