//! RPC-over-RDMA version 1 on the wire: headers and chunk lists (RFC 8166), and the private data
//! that sets inline thresholds (RFC 8797).

use std::ops::Range;

use smallvec::SmallVec;

use crate::xdr::{self, Decoder, Encoder, Malformed};

const VERSION: u32 = 1;
const RDMA_MSG: u32 = 0;
const RDMA_NOMSG: u32 = 1;
const RDMA_DONE: u32 = 3;
const RDMA_ERROR: u32 = 4;
const MIN_HEADER_LEN: usize = 28;

/// Segments in one list or chunk: 1 MiB in single pages, and a few for a head, a tail and padding.
const MAX_SEGMENTS: usize = 260;
const MAX_WRITE_CHUNKS: usize = 8;

/// A range of the client's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Segment {
    pub key: u32,
    pub len: u32,
    pub address: u64,
}

impl Segment {
    fn decode(input: &mut Decoder) -> xdr::Result<Self> {
        let segment = Self { key: input.u32()?, len: input.u32()?, address: input.u64()? };
        segment.address.checked_add(segment.len.into()).map(|_| segment).ok_or(Malformed)
    }
}

/// Segments that together hold one item.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Chunk(pub SmallVec<Segment, 2>);

impl Chunk {
    #[inline(always)]
    fn decode(input: &mut Decoder) -> xdr::Result<Self> {
        let mut chunk = Self::default();
        for _ in 0..input.count(MAX_SEGMENTS)? {
            chunk.0.push(Segment::decode(input)?);
        }
        Ok(chunk)
    }

    fn encode(&self, out: &mut Encoder) {
        out.count(self.0.len());
        for segment in &self.0 {
            out.words([segment.key, segment.len]).u64(segment.address);
        }
    }

    pub fn capacity(&self) -> usize {
        self.0.iter().map(|segment| segment.len as usize).sum()
    }

    /// Shortens the segments to hold exactly `len` bytes, filled in order.
    pub fn trim(&mut self, len: usize) {
        let mut left = xdr::word(len);
        for segment in &mut self.0 {
            segment.len = segment.len.min(left);
            left -= segment.len;
        }
    }

    /// The segments that hold the first `len` bytes, each with the range of those that it holds.
    pub fn pieces(&self, len: usize) -> impl Iterator<Item = (Range<usize>, Segment)> {
        let ranges = self.0.iter().scan(0, move |end, &segment| {
            let start = std::mem::replace(end, len.min(*end + segment.len as usize));
            Some((start..*end, segment))
        });
        ranges.filter(|(range, _)| !range.is_empty())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReadChunk {
    /// Where the data belongs in the reassembled call.
    pub position: usize,
    pub chunk: Chunk,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Header {
    pub xid: u32,
    /// The position-zero chunk, which holds the call itself when it is too long to send.
    pub long_call: Option<Chunk>,
    /// In order of position, and not overlapping.
    pub reads: SmallVec<ReadChunk, 1>,
    pub writes: SmallVec<Chunk, 1>,
    pub reply: Option<Chunk>,
}

/// What to do with a message that cannot be served.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("it is not a call")]
    Ignore,
    #[error("it is not RPC-over-RDMA version 1")]
    Version { xid: u32 },
    #[error("its chunk lists are malformed, too long, or leave no room for the reply")]
    Chunk { xid: u32 },
}

impl Fault {
    /// The RDMA_ERROR message, if this fault earns one.
    pub fn encode(self, credits: u32) -> Option<Encoder> {
        let (xid, body): (u32, &[u32]) = match self {
            Self::Ignore => return None,
            Self::Version { xid } => (xid, &[1, VERSION, VERSION]),
            Self::Chunk { xid } => (xid, &[2]),
        };
        let mut out = Encoder::default();
        for &word in [xid, VERSION, credits, RDMA_ERROR].iter().chain(body) {
            out.u32(word);
        }
        Some(out)
    }
}

/// Where the RPC reply is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    Inline,
    ReplyChunk,
}

impl Header {
    /// Fills in an empty header, which is too large to hand back by value.
    pub fn decode(&mut self, input: &mut Decoder) -> Result<(), Fault> {
        if input.rest().len() < MIN_HEADER_LEN {
            return Err(Fault::Ignore);
        }
        let mut word = || input.u32().map_err(|_| Fault::Ignore);
        let (xid, version, _credits, procedure) = (word()?, word()?, word()?, word()?);
        match (version, procedure) {
            (VERSION, RDMA_DONE | RDMA_ERROR) => Err(Fault::Ignore),
            (VERSION, RDMA_MSG | RDMA_NOMSG) => {
                self.xid = xid;
                let lists = self.decode_lists(input);
                let agree = self.long_call.is_some() == (procedure == RDMA_NOMSG);
                lists.ok().filter(|()| agree).ok_or(Fault::Chunk { xid })
            }
            (VERSION, _) => Err(Fault::Chunk { xid }),
            _ => Err(Fault::Version { xid }),
        }
    }

    fn decode_lists(&mut self, input: &mut Decoder) -> xdr::Result<()> {
        let mut segments = 0;
        while input.bool()? {
            let (position, segment) = (input.u32()? as usize, Segment::decode(input)?);
            segments += 1;
            if segments > MAX_SEGMENTS || position % 4 != 0 {
                return Err(Malformed);
            }
            self.add_read_segment(position, segment)?;
        }
        while input.bool()? {
            if self.writes.len() == MAX_WRITE_CHUNKS {
                return Err(Malformed);
            }
            self.writes.push(Chunk::decode(input)?);
        }
        self.reply = input.optional(Chunk::decode)?;
        Ok(())
    }

    fn add_read_segment(&mut self, position: usize, segment: Segment) -> xdr::Result<()> {
        match self.reads.last_mut() {
            _ if position == 0 => self.long_call.get_or_insert_default().0.push(segment),
            Some(last) if last.position == position => last.chunk.0.push(segment),
            Some(last) if last.position + last.chunk.capacity() > position => {
                return Err(Malformed);
            }
            _ => self.reads.push(ReadChunk { position, chunk: Chunk([segment][..].into()) }),
        }
        Ok(())
    }

    fn read_chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.long_call.iter().chain(self.reads.iter().map(|read| &read.chunk))
    }

    /// Bytes to fetch from the client.
    pub fn read_len(&self) -> usize {
        self.read_chunks().map(Chunk::capacity).sum()
    }

    /// The key that the reply may invalidate: only one that every segment shares, because a client
    /// may keep other keys (one for padding, say) for the life of the connection.
    pub fn sole_key(&self) -> Option<u32> {
        let (mut key, mut is_sole) = (None, true);
        self.read_chunks().chain(&self.writes).chain(&self.reply).for_each(|chunk| {
            is_sole &= chunk.0.iter().all(|segment| *key.get_or_insert(segment.key) == segment.key);
        });
        key.filter(|_| is_sole)
    }

    /// The length of the reply's header when the reply is inline.
    pub fn inline_reply_len(&self) -> usize {
        MIN_HEADER_LEN + self.writes.iter().map(|chunk| 8 + 16 * chunk.0.len()).sum::<usize>()
    }

    /// The reply's header. The chunks must have been trimmed to the bytes written.
    pub fn encode_reply(&self, out: &mut Encoder, credits: u32, placement: Placement) {
        let reply = self.reply.as_ref().filter(|_| placement == Placement::ReplyChunk);
        let procedure = if reply.is_some() { RDMA_NOMSG } else { RDMA_MSG };
        out.words([self.xid, VERSION, credits, procedure]).bool(false);
        for chunk in &self.writes {
            chunk.encode(out.bool(true));
        }
        out.bool(false).bool(reply.is_some());
        if let Some(chunk) = reply {
            chunk.encode(out);
        }
    }
}

/// What one end says of itself when it connects.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Greeting {
    pub remote_invalidation: bool,
    pub send_len: usize,
    pub receive_len: usize,
}

impl Greeting {
    const MAGIC: [u8; 5] = [0xf6, 0xab, 0x0e, 0x18, 1];

    /// A client that says nothing, or nothing that we know, gets the protocol's defaults. The
    /// message may follow a lower layer's own private data.
    pub fn decode(private_data: &[u8]) -> Self {
        let size = |byte: u8| (usize::from(byte) + 1) * 1024;
        let message = private_data.windows(8).find(|window| window.starts_with(&Self::MAGIC));
        let [flags, send, receive] = message.map_or([0; 3], |found| [found[5], found[6], found[7]]);
        Self {
            remote_invalidation: flags & 1 != 0,
            send_len: size(send),
            receive_len: size(receive),
        }
    }

    pub fn encode(self) -> [u8; 8] {
        let size = |len: usize| u8::try_from(len / 1024 - 1).unwrap_or(u8::MAX);
        let [a, b, c, d, version] = Self::MAGIC;
        let flags = self.remote_invalidation.into();
        [a, b, c, d, version, flags, size(self.send_len), size(self.receive_len)]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn decode(words: &[u32]) -> Result<Header, Fault> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
        let mut header = Header::default();
        header.decode(&mut Decoder::new(&bytes)).map(|()| header)
    }

    #[test]
    fn segments_at_one_position_form_a_chunk() {
        let header =
            decode(&[9, 1, 32, 0, 1, 96, 5, 100, 0, 0, 1, 96, 5, 3, 0, 100, 0, 0, 0]).unwrap();
        assert_eq!((header.reads.len(), header.reads[0].position), (1, 96));
        assert_eq!((header.read_len(), header.sole_key()), (103, Some(5)));
    }

    #[test]
    fn faults_get_the_errors_of_the_rfc() {
        let chunk = Err(Fault::Chunk { xid: 9 });
        assert_eq!(decode(&[9, 1, 32, 0, 0, 0]), Err(Fault::Ignore), "too short");
        assert_eq!(decode(&[9, 1, 32, 3, 0, 0, 0]), Err(Fault::Ignore), "RDMA_DONE");
        assert_eq!(decode(&[9, 2, 32, 0, 0, 0, 0]), Err(Fault::Version { xid: 9 }));
        assert_eq!(decode(&[9, 1, 32, 2, 0, 0, 0]), chunk, "RDMA_MSGP");
        assert_eq!(decode(&[9, 1, 32, 1, 0, 0, 0]), chunk, "a long call with no chunk");
        assert_eq!(decode(&[9, 1, 32, 0, 1, 0, 5, 8, 0, 0, 0, 0, 0]), chunk, "two calls in one");
        assert_eq!(decode(&[9, 1, 32, 0, 1, 98, 5, 8, 0, 0, 0, 0, 0]), chunk, "unaligned");
        assert_eq!(decode(&[9, 1, 32, 0, 0, 1, u32::MAX, 0, 0]), chunk, "a huge count");
        assert_eq!(decode(&[9, 1, 32, 0, 1, 96, 5, 8, !0, !0, 0, 0, 0]), chunk, "wraps around");
        let overlap = [9, 1, 32, 0, 1, 96, 5, 8, 0, 0, 1, 100, 5, 8, 0, 0, 0, 0, 0];
        assert_eq!(decode(&overlap), chunk);
    }

    #[test]
    fn a_reply_echoes_every_segment_with_the_bytes_written() {
        let mut header =
            decode(&[9, 1, 32, 0, 0, 1, 3, 5, 8, 0, 0, 5, 8, 0, 8, 6, 4, 0, 0, 0, 0]).unwrap();
        assert_eq!(header.sole_key(), None);
        header.writes[0].trim(9);
        let mut out = Encoder::default();
        header.encode_reply(&mut out, 7, Placement::Inline);
        let words = [9_u32, 1, 7, 0, 0, 1, 3, 5, 8, 0, 0, 5, 1, 0, 8, 6, 0, 0, 0, 0, 0];
        assert_eq!(out.as_bytes(), words.map(u32::to_be_bytes).as_flattened());
        assert_eq!(out.position(), header.inline_reply_len());
    }

    #[test]
    fn private_data_sets_thresholds() {
        let linux = Greeting { remote_invalidation: true, send_len: 4096, receive_len: 4096 };
        assert_eq!(linux.encode(), [0xf6, 0xab, 0x0e, 0x18, 1, 1, 3, 3]);
        assert_eq!(Greeting::decode(&[&[0; 4], &linux.encode()[..], &[0; 44]].concat()), linux);
        let silent = Greeting { remote_invalidation: false, send_len: 1024, receive_len: 1024 };
        assert_eq!(Greeting::decode(&[0; 56]), silent);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn read_chunks_never_overlap(
            lists in prop::collection::vec(prop_oneof![0..2_u32, (0..64_u32).prop_map(|n| n * 4)], 0..40),
        ) {
            if let Ok(header) = decode(&[&[9, 1, 32, 0], &lists[..]].concat()) {
                for pair in header.reads.windows(2) {
                    prop_assert!(pair[0].position + pair[0].chunk.capacity() <= pair[1].position);
                }
            }
        }
    }
}
