//! NFS status codes. Versions 3 and 4 give the same number to the same condition.

use rustix::io::Errno;

use crate::xdr::Malformed;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Status {
    NotOwner = 1,
    NoEntry = 2,
    Io = 5,
    NoDevice = 6,
    Access = 13,
    Exists = 17,
    CrossDevice = 18,
    NotDirectory = 20,
    IsDirectory = 21,
    Invalid = 22,
    TooBig = 27,
    NoSpace = 28,
    ReadOnly = 30,
    TooManyLinks = 31,
    NameTooLong = 63,
    NotEmpty = 66,
    Quota = 69,
    Stale = 70,
    BadHandle = 10001,
    NotSync = 10002,
    BadCookie = 10003,
    NotSupported = 10004,
    TooSmall = 10005,
    ServerFault = 10006,
    BadType = 10007,
    Delay = 10008,

    // Only version 4 has these.
    Same = 10009,
    Denied = 10010,
    Expired = 10011,
    Locked = 10012,
    Grace = 10013,
    ShareDenied = 10015,
    ClientInUse = 10017,
    NoHandle = 10020,
    MinorVersion = 10021,
    StaleClient = 10022,
    OldStateId = 10024,
    BadStateId = 10025,
    NotSame = 10027,
    Symlink = 10029,
    AttributeNotSupported = 10032,
    NoGrace = 10033,
    ReclaimConflict = 10035,
    BadXdr = 10036,
    LocksHeld = 10037,
    OpenMode = 10038,
    BadOwner = 10039,
    BadName = 10041,
    Illegal = 10044,
    BadSession = 10052,
    BadSlot = 10053,
    CompleteAlready = 10054,
    ConnectionNotBound = 10055,
    Misordered = 10063,
    SequencePosition = 10064,
    RequestTooBig = 10065,
    ReplyTooBig = 10066,
    ReplyTooBigToCache = 10067,
    RetryUncached = 10068,
    TooManyOperations = 10070,
    NotInSession = 10071,
    ClientBusy = 10074,
    FalseRetry = 10076,
    EncryptionNotSupported = 10079,
    NotOnlyOperation = 10081,
    WrongType = 10083,
    UnionNotSupported = 10090,
    NoXattr = 10095,
    XattrTooBig = 10096,
}

pub type Result<T> = std::result::Result<T, Status>;

impl From<Errno> for Status {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::PERM => Self::NotOwner,
            Errno::NOENT => Self::NoEntry,
            Errno::NXIO | Errno::NODEV => Self::NoDevice,
            Errno::ACCESS | Errno::TXTBSY | Errno::BUSY => Self::Access,
            Errno::EXIST => Self::Exists,
            Errno::XDEV => Self::CrossDevice,
            Errno::NOTDIR => Self::NotDirectory,
            Errno::ISDIR => Self::IsDirectory,
            Errno::INVAL | Errno::LOOP => Self::Invalid,
            Errno::FBIG | Errno::OVERFLOW => Self::TooBig,
            Errno::NOSPC => Self::NoSpace,
            Errno::ROFS => Self::ReadOnly,
            Errno::MLINK => Self::TooManyLinks,
            Errno::NAMETOOLONG => Self::NameTooLong,
            Errno::NOTEMPTY => Self::NotEmpty,
            Errno::DQUOT => Self::Quota,
            Errno::STALE => Self::Stale,
            Errno::OPNOTSUPP => Self::NotSupported,
            Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE => Self::Delay,
            _ => Self::Io,
        }
    }
}

impl From<Malformed> for Status {
    fn from(_: Malformed) -> Self {
        Self::BadXdr
    }
}

impl From<std::io::Error> for Status {
    fn from(error: std::io::Error) -> Self {
        Errno::from_io_error(&error).map_or(Self::Io, Self::from)
    }
}

/// The status word for a result.
pub fn code<T>(result: &Result<T>) -> u32 {
    result.as_ref().map_or_else(|&status| status as u32, |_| 0)
}
