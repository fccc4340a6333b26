//! Changing a file's attributes.

use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, Gid, Mode, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, Uid};
use rustix::io::Errno;

use super::node::Direction;
use super::volume::path_of;
use super::{Attributes, Changes, File, Kind, MAX_FILE_SIZE, NewTime, Time, Transition};
use crate::status::{Result, Status};

fn timespec(time: Option<NewTime>) -> Timespec {
    match time {
        None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        Some(NewTime::Now) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        Some(NewTime::At(at)) => Timespec { tv_sec: at.seconds, tv_nsec: at.nanoseconds.into() },
    }
}

fn set_times(fd: BorrowedFd, accessed: Option<NewTime>, modified: Option<NewTime>) -> Result<()> {
    let set = |accessed, modified| {
        let times =
            Timestamps { last_access: timespec(accessed), last_modification: timespec(modified) };
        rustix::fs::utimensat(fd, c"", &times, AtFlags::EMPTY_PATH)
    };
    let only_now = [accessed, modified].iter().flatten().all(|&time| time == NewTime::Now);
    Ok(match set(accessed, modified) {
        // One who may write but does not own the file may touch it, but only both times at once.
        Err(Errno::PERM) if only_now => set(Some(NewTime::Now), Some(NewTime::Now)),
        other => other,
    }?)
}

impl Changes {
    pub(super) fn validate(&self) -> Result<()> {
        let bad_time = |time| matches!(time, Some(NewTime::At(at)) if at.nanoseconds > 999_999_999);
        let bad_id = [self.uid, self.gid].contains(&Some(u32::MAX));
        if bad_id || bad_time(self.accessed) || bad_time(self.modified) {
            Err(Status::Invalid)
        } else if self.size.is_some_and(|size| size > MAX_FILE_SIZE) {
            Err(Status::TooBig)
        } else {
            Ok(())
        }
    }

    /// Applies them with the thread's credentials. A new size needs `fd` to be open for writing.
    pub(super) fn apply(&self, fd: BorrowedFd, kind: Kind) -> Result<()> {
        // The owner goes first and the mode after the size, since both can clear mode bits.
        if self.uid.is_some() || self.gid.is_some() {
            let (uid, gid) = (self.uid.map(Uid::from_raw), self.gid.map(Gid::from_raw));
            rustix::fs::chownat(fd, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if let Some(size) = self.size {
            rustix::fs::ftruncate(fd, size)?;
        }
        if let Some(mode) = self.mode.filter(|_| kind != Kind::Symlink) {
            rustix::fs::chmod(path_of(&fd), Mode::from_raw_mode(mode & 0o7777))?;
        }
        // Truncating has set the modification time already.
        let modified = self.modified.filter(|&time| self.size.is_none() || time != NewTime::Now);
        if self.accessed.is_some() || modified.is_some() {
            set_times(fd, self.accessed, modified)?;
        }
        Ok(())
    }
}

impl File {
    /// Refuses if `guard` is given and is not the file's present change time.
    pub async fn set_attributes(
        &self,
        changes: Changes,
        guard: Option<Time>,
    ) -> Result<Transition> {
        let is_brief = self.is_within_reach() && changes.size.is_none();
        self.run(is_brief, move |file| file.set_attributes_now(changes, guard)).await
    }

    pub async fn set_size(&self, size: u64) -> Result<Attributes> {
        Ok(self
            .set_attributes(Changes { size: Some(size), ..Changes::default() }, None)
            .await?
            .after)
    }

    fn set_attributes_now(&self, changes: Changes, guard: Option<Time>) -> Result<Transition> {
        self.require_writable()?;
        changes.validate()?;
        let mut fd = self.node.fd();
        if changes.size.is_some() {
            self.require_regular()?;
            self.authorize_now(Direction::Write, &self.node.attributes()?)?;
            fd = self.node.channel(Direction::Write)?;
        }
        let ((), transition) = self.change(|before| {
            if guard.is_some_and(|guard| guard != before.changed) {
                return Err(Status::NotSync);
            }
            changes.apply(fd, self.kind())
        })?;
        self.fs.sync(&self.node)?;
        Ok(transition)
    }
}
