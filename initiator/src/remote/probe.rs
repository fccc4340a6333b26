//! Asking a LUN what it is.

use millrace_bdev::Geometry;
use millrace_reactor::MAX_BUFFER_LEN;
use millrace_scsi::cdb::{self, Cdb};
use millrace_scsi::reply::{self, BlockLimits, Caching, Capacity};
use millrace_scsi::{Code, Sense, SenseKey, Status};
use millrace_srp::protocol::Residual;

use super::board::Board;
use super::error::PathError;
use super::session::{Data, Session};

const REPLY_LEN: u16 = 1024;
/// Unit attentions queue up, one for each kind of event.
const MAX_ATTEMPTS: usize = 16;
/// One command clears at most this much, so that it ends within the command timeout.
const MAX_CLEAR_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Facts {
    pub identity: Vec<u8>,
    pub limits: DiskLimits,
    /// Only our own target says.
    pub power_cuts: Option<u64>,
}

/// Lengths are in bytes, and whole blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DiskLimits {
    pub geometry: Geometry,
    pub max_transfer: usize,
    pub max_unmap: u64,
    pub max_write_same: u64,
    pub has_fua: bool,
}

pub(super) fn different_disk(expected: &[u8], found: &[u8]) -> PathError {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    PathError::DifferentDisk { expected: hex(expected), found: hex(found) }
}

/// Why a question got no data.
enum Refusal {
    Sense(Sense),
    Status(Status),
}

pub(super) struct Prober<'a> {
    pub session: &'a Session,
    pub board: &'a Board,
    pub lun: u16,
}

impl Prober<'_> {
    async fn lost(&self) -> PathError {
        self.session.connection.close("a command timed out");
        PathError::Lost(self.session.connection.closing().await.into())
    }

    async fn ask(&self, cdb: Cdb, len: usize) -> Result<Result<Vec<u8>, Refusal>, PathError> {
        let buf = match len {
            0 => None,
            _ => match self.session.connection.buffer(len).await {
                Ok(buf) => Some(buf).inspect(|buf| buf.fill(0)),
                Err(_) => return Err(self.lost().await),
            },
        };
        for _ in 0..MAX_ATTEMPTS {
            let data = buf.as_ref().map_or(Data::None, Data::In);
            let Ok(answer) = self.session.execute(cdb, data).await else {
                return Err(self.lost().await);
            };
            match (answer.status, answer.sense) {
                (Status::GOOD, _) => {
                    let mut bytes = buf.map_or_default(|buf| buf.to_vec());
                    if let Residual::Under(unused) = answer.residual {
                        bytes.truncate(len.saturating_sub(unused as usize));
                    }
                    return Ok(Ok(bytes));
                }
                (_, Some(sense)) if sense.key == SenseKey::UNIT_ATTENTION => {
                    self.board.note_attention(sense.code);
                }
                (Status::TASK_ABORTED | Status::BUSY | Status::TASK_SET_FULL, _) => {}
                (_, Some(sense)) => return Ok(Err(Refusal::Sense(sense))),
                (status, None) => return Ok(Err(Refusal::Status(status))),
            }
        }
        Err(PathError::NotReady("it stays busy".into()))
    }

    async fn page(&self, code: Option<u8>) -> Result<Vec<u8>, PathError> {
        let page = self.ask(cdb::inquiry(code, REPLY_LEN), REPLY_LEN.into()).await?;
        Ok(page.unwrap_or_default())
    }

    async fn identity(&self) -> Result<Vec<u8>, PathError> {
        let page = self.page(Some(reply::PAGE_IDENTIFICATION)).await?;
        match reply::unit_designator(&page) {
            Some(designator) if reply::is_disk(&page) => Ok(designator.to_vec()),
            _ if reply::is_disk(&self.page(None).await?) => {
                Err(PathError::Senseless("the question of the disk's identity"))
            }
            _ => Err(self.no_lun().await),
        }
    }

    async fn power_cuts(&self) -> Result<Option<u64>, PathError> {
        Ok(reply::power_cuts(&self.page(Some(reply::PAGE_POWER_CUTS)).await?))
    }

    /// Fails unless this is the disk that the other paths lead to. It may have lost power since.
    pub async fn confirm_identity(&self) -> Result<(), PathError> {
        let (found, known) = (self.identity().await?, self.board.facts());
        if found != known.identity {
            return Err(different_disk(&known.identity, &found));
        } else if known.power_cuts.is_some() {
            self.board.learn_power_cuts(self.power_cuts().await?);
        }
        Ok(())
    }

    async fn no_lun(&self) -> PathError {
        let listed = self.ask(cdb::report_luns(REPLY_LEN.into()), REPLY_LEN.into()).await;
        let luns = listed.ok().and_then(|listed| reply::luns(&listed.ok()?)).unwrap_or_default();
        let others = luns.iter().filter_map(|lun| lun.number()).filter(|lun| *lun != self.lun);
        let offered = match others.map(|lun| lun.to_string()).collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => "map one to this host at the target".into(),
            others => format!("it has LUN {others}"),
        };
        PathError::NoLun { lun: self.lun, offered }
    }

    /// Fails if the disk cannot be used through this path now.
    pub async fn check_ready(&self) -> Result<(), PathError> {
        match self.ask(cdb::test_unit_ready(), 0).await? {
            Ok(_) | Err(Refusal::Status(Status::RESERVATION_CONFLICT)) => Ok(()),
            Err(refusal) => Err(self.explain(refusal).await),
        }
    }

    async fn explain(&self, refusal: Refusal) -> PathError {
        match refusal {
            Refusal::Sense(sense) if sense.code == Code::LUN_NOT_SUPPORTED => self.no_lun().await,
            Refusal::Sense(sense) => PathError::NotReady(format!("{}, {}", sense.key, sense.code)),
            Refusal::Status(status) => PathError::NotReady(status.to_string()),
        }
    }

    pub async fn survey(&self) -> Result<Facts, PathError> {
        let identity = self.identity().await?;
        self.check_ready().await?;
        let capacity = match self.ask(cdb::read_capacity(), 32).await? {
            Ok(bytes) => Capacity::parse(&bytes).ok_or(PathError::Senseless("READ CAPACITY"))?,
            Err(refusal) => return Err(self.explain(refusal).await),
        };
        let limits = BlockLimits::parse(&self.page(Some(reply::PAGE_BLOCK_LIMITS)).await?);
        let caching = self.ask(cdb::mode_sense_caching(64), 64).await?;
        let caching = caching.ok().and_then(|bytes| Caching::parse(&bytes));
        Ok(Facts {
            identity,
            limits: DiskLimits::new(capacity, limits.unwrap_or_default(), caching),
            power_cuts: self.power_cuts().await?,
        })
    }
}

impl DiskLimits {
    fn new(capacity: Capacity, limits: BlockLimits, caching: Option<Caching>) -> Self {
        // A disk that does not say is taken to need flushes.
        let unknown = Caching { write_protected: false, write_cache: true, has_fua: false };
        let Caching { write_protected, write_cache, has_fua } = caching.unwrap_or(unknown);
        let Capacity { blocks, block_len, physical_block_len, .. } = capacity;
        let bytes = |blocks: u64, most: u64| match blocks {
            0 => most,
            _ => blocks.saturating_mul(block_len.into()).min(most),
        };
        let can_discard = capacity.can_unmap && limits.max_unmap > 0;
        let max_transfer = bytes(limits.max_transfer.into(), MAX_BUFFER_LEN as u64);
        Self {
            geometry: Geometry {
                block_len,
                physical_block_len,
                blocks,
                read_only: write_protected,
                write_cache,
                can_discard,
            },
            max_transfer: max_transfer.try_into().expect("at most a buffer"),
            max_unmap: bytes(limits.max_unmap.into(), MAX_CLEAR_BYTES),
            max_write_same: bytes(limits.max_write_same, MAX_CLEAR_BYTES),
            has_fua,
        }
    }
}
