//! What the commands outside the read and write path work with.

use std::sync::Arc;

use millrace_bdev::Geometry;

use crate::commands::Cdb;
use crate::nexus::Login;
use crate::state::View;
use crate::task::{Done, Seat, Stop};
use crate::transfer::{AnyTransfer, CHUNK_LEN};
use crate::{LogicalUnit, Nexus};

/// The way to the host's buffers.
pub(crate) struct Port<'a>(pub &'a mut dyn AnyTransfer);

impl Port<'_> {
    /// Sends as much of `bytes` as the CDB's allocation length and the host's buffer allow.
    pub async fn reply(&mut self, bytes: &[u8], allocation_len: impl Into<u32>) -> Done {
        let wanted = bytes.len().min(allocation_len.into() as usize);
        let len = wanted.min(self.0.room_in());
        for chunk in bytes[..len].chunks(CHUNK_LEN) {
            let buf = self.0.take(chunk.len()).await?;
            buf.write(0, chunk);
            self.0.send(buf).await?;
        }
        Ok(wanted - len)
    }

    /// Fails unless the host offered `len` bytes of data-out.
    pub fn expect(&self, len: usize) -> Result<(), Stop> {
        match len.saturating_sub(self.0.offered_out()) {
            0 => Ok(()),
            lacking => Err(Stop::Short(lacking)),
        }
    }

    /// A copy of the next `len` bytes of data-out, which the host cannot change any more.
    pub async fn receive(&mut self, len: usize) -> Result<Vec<u8>, Stop> {
        self.expect(len)?;
        if len == 0 {
            return Ok(Vec::new());
        }
        Ok(self.0.receive(len).await?.to_vec())
    }
}

pub(crate) struct Context<'a> {
    pub seat: &'a Seat,
    pub cdb: Cdb,
    pub port: Port<'a>,
}

impl<'a> Context<'a> {
    pub fn unit(&self) -> &'a Arc<LogicalUnit> {
        &self.seat.station().unit
    }

    pub fn nexus(&self) -> &'a Nexus {
        &self.seat.attachment.nexus
    }

    pub fn login(&self) -> Login {
        self.nexus().login()
    }

    pub fn view(&self) -> View {
        self.seat.attachment.view()
    }

    pub fn geometry(&self) -> Geometry {
        self.unit().state().geometry
    }

    /// Whether this bit of the CDB is set.
    pub fn bit(&self, byte: usize, bit: u8) -> bool {
        self.cdb[byte] >> bit & 1 != 0
    }
}
