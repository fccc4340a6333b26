//! Making, taking over and removing ublk devices.

mod control;
mod queue;

use std::fs::{self, OpenOptions};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use control::{Control, Info, Parameters, Verb};
use futures_lite::future;
use millrace_bdev::{Bdev, Stability};
use millrace_reactor::Pollers;
use siphasher::sip::SipHasher24;

use super::disk::MAX_IO_LEN;
use super::{Driver, HostError, HostSettings, Recovery, Serving, Started, WhenBusy};
use super::{cannot, seize, thread_name};

const MAX_CLEARING_SECTORS: u32 = 1 << 21;
/// The kernel notices a dead server that held every tag of a queue only when one times out.
/// While the server lives, a timeout does nothing.
const REQUEST_TIMEOUT_MS: &str = "2000";
const START_PATIENCE: Duration = Duration::from_secs(60);
const DEAD_SERVER_PATIENCE: Duration = Duration::from_secs(40);
const LIVE_SERVER_PATIENCE: Duration = Duration::from_secs(1);
/// Deleting takes effect at once, and then waits for all who have the device open.
const DELETE_PATIENCE: Duration = Duration::from_secs(3);

/// What the kernel remembers about a device for us: a byte that marks it as ours and gives the
/// version of this layout, then 16 bits of a hash of its origin and 40 of its disk's identity.
#[derive(Clone, Copy)]
struct Label(u64);

impl Label {
    const MARK: u64 = 0xd1 << 56;
    const ORIGIN: u64 = 0xffff << 40;
    const IDENTITY: u64 = (1 << 40) - 1;

    fn new(recovery: Option<&Recovery>) -> Self {
        let hash = |bytes| SipHasher24::new().hash(bytes);
        Self(recovery.map_or(Self::MARK, |it| {
            Self::MARK
                | hash(it.origin.as_bytes()) & Self::ORIGIN
                | hash(&it.identity) & Self::IDENTITY
        }))
    }

    fn is_on(info: &Info) -> bool {
        info.label & !(Self::ORIGIN | Self::IDENTITY) == Self::MARK
    }

    fn agrees(self, info: &Info, part: u64) -> bool {
        (self.0 ^ info.label) & part == 0
    }
}

fn open_control() -> Result<Control, HostError> {
    Control::open().map_err(|error| match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => HostError::NoUblk,
        _ => cannot("open /dev/ublk-control")(error),
    })
}

pub fn check() -> Result<(), HostError> {
    open_control().map(drop)
}

fn is_served(info: &Info) -> bool {
    info.state == control::STATE_LIVE && thread_name(info.server_pid).is_some()
}

fn parameters(bdev: &dyn Bdev) -> Parameters {
    let geometry = bdev.geometry();
    let shift = |len: u32| len.ilog2().to_le_bytes()[0];
    let physical = geometry.physical_block_len.max(geometry.block_len);
    Parameters {
        attributes: match (geometry.read_only, bdev.writes_through()) {
            (true, _) => control::READ_ONLY,
            (false, true) => 0,
            (false, false) => control::VOLATILE_CACHE_AND_FUA,
        },
        logical_shift: shift(geometry.block_len),
        physical_shift: shift(physical),
        minimum_shift: shift(physical),
        optimal_shift: shift(physical),
        max_sectors: MAX_IO_LEN >> 9,
        sectors: geometry.bytes() >> 9,
        discard_granularity: physical,
        max_discard_sectors: if geometry.can_discard { MAX_CLEARING_SECTORS } else { 0 },
        max_zeroing_sectors: MAX_CLEARING_SECTORS,
        max_discard_segments: 1,
        ..Parameters::default()
    }
}

pub fn start(
    bdev: &Arc<dyn Bdev>,
    pollers: &Pollers,
    settings: &HostSettings,
    serving: Serving,
    on_recovery: impl FnOnce(),
) -> Result<Started, HostError> {
    let mut control = open_control()?;
    let (label, mut shape) = (Label::new(settings.recovery.as_ref()), parameters(&**bdev));
    let orphan = match settings.recovery {
        Some(_) => adopt(&mut control, label, &mut shape)?,
        None => None,
    };
    let info = match orphan {
        Some(info) => info,
        None => add(&mut control, label, pollers, settings)?,
    };
    let (number, recovered) = (info.number, orphan.is_some());
    recovered.then(on_recovery);
    let action = format!("start {}", Driver::Ublk.path(number).display());
    // A device with no cache gets no flushes, and a target can turn its own on at any time.
    let stability = match shape.attributes & control::VOLATILE_CACHE_AND_FUA {
        0 => Stability::Stable,
        _ => Stability::Cached,
    };
    let mut launch = || {
        if info.flags & control::USER_COPY == 0 {
            return Err(HostError::OldUblk);
        }
        if !recovered {
            control.set_parameters(number, shape).map_err(cannot(&action))?;
        }
        let device = OpenOptions::new().read(true).write(true).open(format!("/dev/ublkc{number}"));
        let device = Arc::new(device.map_err(cannot(format!("open /dev/ublkc{number}")))?);
        for (index, poller) in (0..info.queues).zip(pollers.all().iter().cycle()) {
            let (device, bdev, serving) = (device.clone(), bdev.clone(), serving.clone());
            let start = move || queue::start(device, index, info.depth, bdev, stability, serving);
            future::block_on(poller.call(start))?.map_err(cannot(&action))?;
        }
        // Starting reads the partition table, which takes as long as the disk does.
        let (verb, patience) = match recovered {
            true => (Verb::EndRecovery, Some(START_PATIENCE)),
            false => (Verb::Start, None),
        };
        control.tell(verb, number, std::process::id().into(), patience).map_err(cannot(&action))
    };
    if let Err(error) = launch() {
        if !recovered {
            let _ = control.tell(Verb::Delete, number, 0, Some(DELETE_PATIENCE));
        }
        return Err(error);
    }
    let _ = fs::write(Driver::Ublk.sysfs(number, "queue/io_timeout"), REQUEST_TIMEOUT_MS);
    // Linux gives a device with one queue a scheduler, but the order of requests is the target's job.
    let _ = fs::write(Driver::Ublk.sysfs(number, "queue/scheduler"), "none");
    let resize = move |bytes: u64| match info.flags & control::UPDATE_SIZE {
        0 => Err(io::Error::other("ublk resizes only from Linux 6.16; detach and attach it")),
        _ => control.tell(Verb::Resize, number, bytes >> 9, None),
    };
    Ok(Started { number, recovered, bytes: shape.sectors << 9, resize: Box::new(resize) })
}

fn add(
    control: &mut Control,
    label: Label,
    pollers: &Pollers,
    settings: &HostSettings,
) -> Result<Info, HostError> {
    let recovery = if settings.recovery.is_some() { control::RECOVERY } else { 0 };
    let info = Info {
        queues: settings.queues.unwrap_or(pollers.all().len().try_into().unwrap_or(1)),
        depth: settings.depth,
        max_io_len: MAX_IO_LEN,
        number: settings.number.unwrap_or(control::ANY_NUMBER),
        flags: control::USER_COPY | control::UPDATE_SIZE | recovery,
        label: label.0,
        ..Info::default()
    };
    control.add(info).map_err(|error| match error.raw_os_error() {
        Some(libc::EEXIST) => HostError::Taken(Driver::Ublk.path(info.number)),
        // Older drivers know the commands by other numbers.
        Some(libc::ENODEV | libc::EOPNOTSUPP) => HostError::OldUblk,
        _ => cannot(format!("add a ublk device with {} queues of {}", info.queues, info.depth))(
            error,
        ),
    })
}

/// Finds the device that a dead server left for this disk, and begins its recovery.
fn adopt(
    control: &mut Control,
    label: Label,
    shape: &mut Parameters,
) -> Result<Option<Info>, HostError> {
    let names = fs::read_dir("/sys/class/ublk-char").into_iter().flatten().flatten();
    let numbers =
        names.filter_map(|it| it.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok());
    let mut known: Vec<Info> = numbers.filter_map(|number| control.info(number).ok()).collect();
    known.retain(|info| {
        Label::is_on(info)
            && info.flags & control::RECOVERY != 0
            && info.state != control::STATE_DEAD
    });
    known.sort_by_key(|info| (!label.agrees(info, Label::ORIGIN), is_served(info)));
    let ours = known.iter().find(|info| {
        label.agrees(info, Label::IDENTITY)
            && (label.agrees(info, Label::ORIGIN) || !is_served(info))
    });
    let Some(&info) = ours else {
        return match known.iter().find(|it| label.agrees(it, Label::ORIGIN) && !is_served(it)) {
            Some(other) => Err(HostError::DifferentDisk(Driver::Ublk.path(other.number))),
            None => Ok(None),
        };
    };
    let path = Driver::Ublk.path(info.number);
    let failed = || cannot(format!("recover {}", path.display()));
    let old = control.parameters(info.number).map_err(failed())?;
    if old.logical_shift != shape.logical_shift || old.sectors > shape.sectors {
        return Err(HostError::DifferentDisk(path));
    }
    *shape = old;
    let since = Instant::now();
    loop {
        let Err(error) = control.tell(Verb::BeginRecovery, info.number, 0, None) else {
            return Ok(Some(info));
        };
        let now = control.info(info.number).map_err(failed())?;
        match error.raw_os_error() {
            // An earlier recovery began, and got no further.
            Some(libc::EINVAL) if now.state == control::STATE_QUIESCED => return Ok(Some(info)),
            Some(libc::EBUSY) if is_served(&now) && since.elapsed() > LIVE_SERVER_PATIENCE => {
                return Err(HostError::AlreadyAttached(path));
            }
            // The kernel is still clearing up after the dead server.
            Some(libc::EBUSY) if since.elapsed() < DEAD_SERVER_PATIENCE => {
                std::thread::sleep(Duration::from_millis(10));
            }
            _ => return Err(failed()(error)),
        }
    }
}

pub fn remove(number: u32, busy: WhenBusy) -> Result<(), HostError> {
    let (mut control, path) = (open_control()?, Driver::Ublk.path(number));
    let failed = || cannot(format!("detach {}", path.display()));
    let info = control.info(number).map_err(failed())?;
    if !Label::is_on(&info) {
        return Err(HostError::NotOurs(path));
    }
    let seized = seize(&path, busy, is_served(&info))?;
    control.tell(Verb::Stop, number, 0, None).map_err(failed())?;
    drop(seized);
    match control.tell(Verb::Delete, number, 0, Some(DELETE_PATIENCE)) {
        Err(error) if error.kind() != io::ErrorKind::TimedOut => Err(failed()(error)),
        _ => Ok(()),
    }
}
