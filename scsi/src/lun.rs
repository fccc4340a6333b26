//! Logical unit numbers, and what one host finds behind each.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::LogicalUnit;

/// The eight bytes that address a logical unit (SAM-5 4.7).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lun([u8; 8]);

impl Lun {
    pub const fn new(number: u16) -> Self {
        let [high, low] = number.to_be_bytes();
        Self(match high {
            0 => [0, low, 0, 0, 0, 0, 0, 0],
            1..0x40 => [0x40 | high, low, 0, 0, 0, 0, 0, 0],
            _ => [0xd2, 0, high, low, 0, 0, 0, 0],
        })
    }

    #[inline]
    pub const fn from_wire(bytes: [u8; 8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub const fn to_wire(self) -> [u8; 8] {
        self.0
    }

    /// `None` for a form of address that no unit here can have.
    #[inline]
    pub const fn number(self) -> Option<u16> {
        match self.0 {
            [high @ 0..0x80, low, 0, 0, 0, 0, 0, 0] => Some(u16::from_be_bytes([high & 0x3f, low])),
            [0xd2, 0, high, low, 0, 0, 0, 0] => Some(u16::from_be_bytes([high, low])),
            _ => None,
        }
    }
}

impl fmt::Display for Lun {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number() {
            Some(number) => write!(out, "{number}"),
            None => write!(out, "{:#018x}", u64::from_be_bytes(self.0)),
        }
    }
}

impl fmt::Debug for Lun {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Lun({self})")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ReadOnly,
    ReadWrite,
}

/// The units that one host may reach. Cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LunMap(Arc<BTreeMap<u16, (Arc<LogicalUnit>, Access)>>);

impl LunMap {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn insert(&mut self, number: u16, unit: Arc<LogicalUnit>, access: Access) {
        Arc::make_mut(&mut self.0).insert(number, (unit, access));
    }

    pub fn get(&self, number: u16) -> Option<(&Arc<LogicalUnit>, Access)> {
        self.0.get(&number).map(|(unit, access)| (unit, *access))
    }

    /// In order of number.
    pub fn iter(&self) -> impl Iterator<Item = (u16, &Arc<LogicalUnit>, Access)> {
        self.0.iter().map(|(number, (unit, access))| (*number, unit, *access))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<(u16, Arc<LogicalUnit>, Access)> for LunMap {
    fn from_iter<I: IntoIterator<Item = (u16, Arc<LogicalUnit>, Access)>>(luns: I) -> Self {
        Self(Arc::new(luns.into_iter().map(|(lun, unit, access)| (lun, (unit, access))).collect()))
    }
}
