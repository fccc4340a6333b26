//! A disk as hosts see it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{fmt, io};

use millrace_bdev::Bdev;
use parking_lot::{Mutex, MutexGuard};

use crate::ports::Ports;
use crate::quiesce::{Hold, Order, Span};
use crate::state::State;
use crate::{Code, Persistence, PortGroup, journal};

/// What hosts know a disk by. Text is cut to its field, and only printable ASCII is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// An NAA 6 designator. Multipath takes disks with the same one to be the same disk.
    pub naa: [u8; 16],
    pub serial: String,
    pub vendor: String,
    pub product: String,
}

impl Identity {
    /// The identity that 16 random bytes stand for.
    pub fn from_random(mut naa: [u8; 16]) -> Self {
        // The company ID is 02-00-00, which is locally administered and so no vendor's.
        naa[..3].copy_from_slice(&[0x60, 0x20, 0x00]);
        naa[3] &= 0x0f;
        Self::new(naa, format!("{:032x}", u128::from_be_bytes(naa)))
    }

    pub fn new(naa: [u8; 16], serial: impl Into<String>) -> Self {
        Self { naa, serial: serial.into(), vendor: "MILLRACE".into(), product: "Disk".into() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct UnitSettings {
    /// The machine went down uncleanly, so writes that were not flushed may be gone. Each host is
    /// told once, with POWER ON OCCURRED.
    pub lost_power: bool,
    /// How often that has ever happened. A host that misses the telling can see it from this.
    pub power_cuts: u64,
    /// Without it, reservations last as long as the unit, which suits a disk that does too, and
    /// there is no WRITE ATOMIC.
    pub persistence: Option<Persistence>,
}

/// Make one for each disk, however many hosts and targets share it. Units are equal only to
/// themselves.
pub struct LogicalUnit {
    bdev: Arc<dyn Bdev>,
    identity: Identity,
    state: Mutex<State>,
    /// Counts the changes to `state`. It is all that a read or write looks at.
    version: AtomicU64,
    pub(crate) persistence: Option<Persistence>,
    pub(crate) power_cuts: u64,
    /// Held from working out a change of reservations until it is stored and in force.
    pub(crate) reserving: async_lock::Mutex<()>,
    /// Held while the journal has an entry.
    pub(crate) journalling: async_lock::Mutex<()>,
}

/// While this lives, no command reads or changes the unit's blocks: they wait.
#[must_use = "the unit resumes when this is dropped"]
pub struct Paused {
    _hold: Hold,
}

impl LogicalUnit {
    pub fn new(bdev: Arc<dyn Bdev>, identity: Identity) -> Arc<Self> {
        Self::with_settings(bdev, identity, UnitSettings::default()).expect("nothing is loaded")
    }

    /// May block. Fails if what was stored cannot be read or acted on.
    pub fn with_settings(
        bdev: Arc<dyn Bdev>,
        identity: Identity,
        settings: UnitSettings,
    ) -> io::Result<Arc<Self>> {
        let mut state = State::new(bdev.geometry(), settings.lost_power);
        if let Some(persistence) = &settings.persistence {
            state.reservations = persistence.load_reservations()?;
            journal::recover(&*persistence.journal, &bdev)?;
        }
        Ok(Arc::new(Self {
            bdev,
            identity,
            state: Mutex::new(state),
            version: AtomicU64::new(0),
            persistence: settings.persistence,
            power_cuts: settings.power_cuts,
            reserving: async_lock::Mutex::new(()),
            journalling: async_lock::Mutex::new(()),
        }))
    }

    pub fn bdev(&self) -> &Arc<dyn Bdev> {
        &self.bdev
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Takes up the disk's present size, and tells the hosts if that is news.
    pub fn refresh(&self) {
        let geometry = self.bdev.geometry();
        self.change(|state| {
            if std::mem::replace(&mut state.geometry, geometry).blocks != geometry.blocks {
                state.alert(Code::CAPACITY_CHANGED, None);
            }
        });
    }

    /// Says which target ports lead to the unit, and tells the hosts of any new access state.
    pub fn set_ports(&self, groups: Vec<PortGroup>) {
        self.change(|state| {
            let new = state.ports.reconfigured(groups);
            let old = std::mem::replace(&mut state.ports, new.clone());
            for host in state.hosts.values_mut() {
                let group = |ports: &Ports| {
                    let id = ports.group_of(host.id.port).map(|group| group.configured.id);
                    ports.is_asymmetric().then_some(id)
                };
                if group(&old) != group(&new) {
                    host.alert(Code::INQUIRY_DATA_CHANGED);
                }
                if old != new && (old.is_asymmetric() || new.is_asymmetric()) {
                    host.alert(Code::ACCESS_STATE_CHANGED);
                }
            }
        });
    }

    /// A reset that came through another gateway. It ends, on any executor, once all commands that
    /// have begun are aborted and out of the back end.
    pub fn reset(&self) -> impl Future<Output = ()> + Send + use<> {
        self.change(State::reset);
        self.drain(&Order::FenceOthers(None))
    }

    /// Whether other gateways serve the same store.
    pub(crate) fn is_shared(&self) -> bool {
        self.bdev.gateway().is_some()
    }

    /// What hosts are told of a relative target port. Each gateway has a range of its own.
    pub(crate) fn port_number(&self, port: u16) -> u16 {
        self.bdev.gateway().map_or(port, |gateway| gateway << 10 | port & 0x3ff)
    }

    /// Holds new I/O and waits for what has reached the disk. Works from any thread or executor.
    pub async fn pause(self: &Arc<Self>) -> Paused {
        let hold = Hold::queue(self, Span::ALL);
        hold.quiesce().await;
        Paused { _hold: hold }
    }

    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    /// For whatever leaves every host's view as it is.
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(crate) fn change<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        self.version.fetch_add(1, Release);
        act(&mut state)
    }
}

impl PartialEq for LogicalUnit {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for LogicalUnit {}

impl fmt::Debug for LogicalUnit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "LogicalUnit({:?})", self.identity.serial)
    }
}
