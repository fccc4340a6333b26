//! The bits of the ACCESS procedure, the same in every version that has them.

use rustix::fs::Access;

use super::Kind;

pub const READ: u32 = 0x01;
pub const LOOKUP: u32 = 0x02;
pub const MODIFY: u32 = 0x04;
const EXTEND: u32 = 0x08;
const DELETE: u32 = 0x10;
pub const EXECUTE: u32 = 0x20;
const READ_XATTRS: u32 = 0x40;
const WRITE_XATTRS: u32 = 0x80;
const LIST_XATTRS: u32 = 0x100;
pub const OF_XATTRS: u32 = READ_XATTRS | WRITE_XATTRS | LIST_XATTRS;

/// The bits that mean something for a kind of file, those of extended attributes aside.
pub fn meaningful(kind: Kind) -> u32 {
    granted(kind, Access::all()) & !OF_XATTRS
}

/// The bits that POSIX rights amount to.
pub(super) fn granted(kind: Kind, rights: Access) -> u32 {
    let (changing, searching) = match kind {
        Kind::Directory => ((MODIFY | EXTEND | DELETE, Access::WRITE_OK | Access::EXEC_OK), LOOKUP),
        _ => ((MODIFY | EXTEND, Access::WRITE_OK), EXECUTE),
    };
    let needs = [
        (READ | READ_XATTRS | LIST_XATTRS, Access::READ_OK),
        (WRITE_XATTRS, Access::WRITE_OK),
        (searching, Access::EXEC_OK),
        changing,
    ];
    needs.iter().filter(|(_, need)| rights.contains(*need)).fold(0, |all, (bits, _)| all | bits)
}
