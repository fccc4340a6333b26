//! Big-endian fields. Callers check lengths first.

#[inline]
pub fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("the slice has this length")
}

#[inline]
pub fn be16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(array(bytes, at))
}

#[inline]
pub fn be32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(array(bytes, at))
}

#[inline]
pub fn be64(bytes: &[u8], at: usize) -> u64 {
    u64::from_be_bytes(array(bytes, at))
}

/// Stores `value` in the `N` bytes at `at`, or all ones if it does not fit.
#[inline]
pub fn put<const N: usize>(bytes: &mut [u8], at: usize, value: impl TryInto<u64>) {
    let value = value.try_into().unwrap_or(u64::MAX).min(u64::MAX >> (64 - 8 * N));
    bytes[at..at + N].copy_from_slice(&value.to_be_bytes()[8 - N..]);
}

/// Stores, in the `N` bytes at `at`, how many bytes follow them.
pub fn put_len<const N: usize>(bytes: &mut [u8], at: usize) {
    put::<N>(bytes, at, bytes.len() - at - N);
}

/// `mask` if `set`, else no bits.
#[inline]
pub fn flag(set: bool, mask: u8) -> u8 {
    if set { mask } else { 0 }
}
