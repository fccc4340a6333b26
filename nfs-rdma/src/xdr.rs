//! XDR (RFC 4506): a decoder that borrows and never allocates, and its encoder.

/// The bytes do not hold what the protocol says they must.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Malformed;

pub type Result<T> = std::result::Result<T, Malformed>;

/// `len` rounded up to a whole number of XDR words.
pub const fn padded(len: usize) -> usize {
    len.next_multiple_of(4)
}

/// What follows `len` bytes.
pub fn padding(len: usize) -> &'static [u8] {
    &[0; 3][..padded(len) - len]
}

/// A length as a wire word. Every length that we send is bounded far below the saturation point.
pub fn word(len: usize) -> u32 {
    u32::try_from(len).unwrap_or(u32::MAX)
}

#[derive(Clone)]
pub struct Decoder<'a> {
    rest: &'a [u8],
    len: usize,
}

impl<'a> Decoder<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, len: bytes.len() }
    }

    #[inline]
    pub fn position(&self) -> usize {
        self.len - self.rest.len()
    }

    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// A fixed-length opaque whose length is a multiple of four.
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (head, rest) = self.rest.split_first_chunk().ok_or(Malformed)?;
        self.rest = rest;
        Ok(*head)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    #[inline]
    pub fn bool(&mut self) -> Result<bool> {
        match self.u32()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Malformed),
        }
    }

    /// A length or an element count, of at most `max`.
    #[inline]
    pub fn count(&mut self, max: usize) -> Result<usize> {
        Some(self.u32()? as usize).filter(|&count| count <= max).ok_or(Malformed)
    }

    /// `len` bytes and their padding.
    #[inline]
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        let (head, rest) = self.rest.split_at_checked(padded(len)).ok_or(Malformed)?;
        self.rest = rest;
        Ok(&head[..len])
    }

    /// A variable-length opaque or string of at most `max` bytes.
    #[inline]
    pub fn opaque_up_to(&mut self, max: usize) -> Result<&'a [u8]> {
        let len = self.count(max)?;
        self.bytes(len)
    }

    /// A variable-length opaque or string that only the message bounds.
    #[inline]
    pub fn opaque(&mut self) -> Result<&'a [u8]> {
        self.opaque_up_to(self.rest.len())
    }

    #[inline]
    pub fn optional<T>(&mut self, item: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        self.bool()?.then(|| item(self)).transpose()
    }
}

#[derive(Default, Clone)]
pub struct Encoder {
    bytes: Vec<u8>,
}

impl Encoder {
    /// One whose memory [`Self::recycle`] can keep for the next.
    #[inline]
    pub fn recycled() -> Self {
        Self { bytes: crate::spare::take() }
    }

    #[inline]
    pub fn recycle(self) {
        crate::spare::give_back(self.bytes);
    }

    #[inline]
    pub fn position(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    #[inline]
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    #[inline]
    pub fn truncate(&mut self, position: usize) {
        self.bytes.truncate(position);
    }

    /// Bytes that are XDR already.
    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    #[inline]
    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    #[inline]
    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    #[inline]
    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.u32(value.into())
    }

    #[inline]
    pub fn count(&mut self, count: usize) -> &mut Self {
        self.u32(word(count))
    }

    #[inline]
    pub fn words<const N: usize>(&mut self, words: [u32; N]) -> &mut Self {
        self.raw(words.map(u32::to_be_bytes).as_flattened())
    }

    #[inline]
    pub fn opaque(&mut self, bytes: &[u8]) -> &mut Self {
        self.count(bytes.len()).raw(bytes).raw(padding(bytes.len()))
    }

    /// Appends what `put` writes, unless that makes the whole longer than `room`.
    pub fn within(&mut self, room: usize, put: impl FnOnce(&mut Self)) -> bool {
        let start = self.position();
        put(self);
        let fits = self.position() <= room;
        if !fits {
            self.truncate(start);
        }
        fits
    }

    /// Puts `bytes` and their padding in at `position`.
    pub fn insert(&mut self, position: usize, bytes: &[u8]) {
        let tail = self.bytes.split_off(position);
        self.raw(bytes).raw(padding(bytes.len())).raw(&tail);
    }

    /// Overwrites the word at `position`, whose value was not known when it was written.
    #[inline]
    pub fn patch(&mut self, position: usize, value: u32) {
        self.bytes[position..position + 4].copy_from_slice(&value.to_be_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opaques_are_padded_to_words() {
        let mut out = Encoder::default();
        out.opaque(b"abcde").u32(7);
        assert_eq!(out.as_bytes(), b"\0\0\0\x05abcde\0\0\0\0\0\0\x07");
        let mut input = Decoder::new(out.as_bytes());
        assert_eq!(input.opaque(), Ok(&b"abcde"[..]));
        assert_eq!(input.u32(), Ok(7));
        assert_eq!(input.u32(), Err(Malformed));
    }

    #[test]
    fn claimed_lengths_are_checked() {
        assert_eq!(Decoder::new(b"\xff\xff\xff\xffabcd").opaque(), Err(Malformed));
        assert_eq!(Decoder::new(b"\0\0\0\x04abcd").opaque_up_to(3), Err(Malformed));
        assert_eq!(Decoder::new(b"\0\0\0\x01a").opaque(), Err(Malformed));
        assert_eq!(Decoder::new(b"\0\0\0\x02").bool(), Err(Malformed));
    }
}
