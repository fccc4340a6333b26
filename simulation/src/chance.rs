//! Every choice of a run, drawn from its seed: how long things take, and what goes wrong.

use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;

use crate::kernel::Exclusive;
use crate::report;

static DICE: Exclusive<Rng> = Exclusive::new(Rng::with_seed(0));
static PACES: Exclusive<[Duration; 4]> = Exclusive::new([Duration::ZERO; 4]);
static WEATHER: Exclusive<Weather> = Exclusive::new(Weather {
    odds: [None; Hazard::ALL.len()],
    grace: 0,
    storm: 0,
    left: 0,
    struck: 0,
});

/// Things that take time. Which is slowest differs from seed to seed.
#[derive(Clone, Copy)]
pub enum Pace {
    Thread,
    Wire,
    Handshake,
    Disk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    Stall,
    Freeze,
    Refusal,
    BrokenChain,
    Cut,
    PairFault,
    Removal,
    Kill,
    PowerCut,
    Restart,
    DiskError,
    DiskHang,
    BadKey,
}

impl Hazard {
    /// Each with its name, and about how many chances it gets in a seed.
    const ALL: [(Self, &str, u64); 13] = [
        (Self::Stall, "faults: a thread stalls", 1500),
        (Self::Freeze, "faults: a poller freezes under load", 100),
        (Self::Refusal, "faults: a verbs or CM call fails", 100),
        (Self::BrokenChain, "faults: a chain is posted in part", 600),
        (Self::Cut, "faults: a link is cut", 300),
        (Self::PairFault, "faults: a queue pair fails", 300),
        (Self::Removal, "faults: a device vanishes", 1000),
        (Self::Kill, "faults: a process is killed", 600),
        (Self::PowerCut, "faults: a machine loses power", 400),
        (Self::Restart, "faults: a process is stopped and started", 600),
        (Self::DiskError, "faults: the disk fails a request", 60),
        (Self::DiskHang, "faults: the disk hangs on a request", 60),
        (Self::BadKey, "faults: an NFS client sends a bad key", 30),
    ];
}

struct Weather {
    /// One in how many chances each hazard takes.
    odds: [Option<u64>; Hazard::ALL.len()],
    /// Chances to let pass first, so that faults are not all spent on the first login.
    grace: u64,
    /// Chances left at far shorter odds. What is hard to survive is a fault during a fault.
    storm: u64,
    left: u64,
    /// A bit for each hazard.
    struck: u16,
}

pub fn begin(seed: u64) {
    // Neighbouring seeds would otherwise start alike.
    DICE.with(|dice| *dice = Rng::with_seed(Rng::with_seed(seed).u64(..)));
    let paces = [100, 300, 2000, 3000].map(|most| Duration::from_micros(spread(2..=most)));
    PACES.with(|known| *known = paces);
}

/// Chooses the seed's hazards: those of `focus`, once the load has begun, or else any few.
pub fn brew(focus: &[Hazard]) {
    let variety = if focus.is_empty() { pick(&[3, 6]) } else { 6 };
    let odds = Hazard::ALL.map(|(hazard, _, chances)| {
        let is_chosen = if focus.is_empty() { one_in(variety) } else { focus.contains(&hazard) };
        is_chosen.then(|| spread(chances / 4 / variety..=chances * 2 / variety))
    });
    let grace = match focus {
        [] if one_in(4) => 0,
        [] => between(0..=3000),
        _ => between(300..=1200),
    };
    let left = between(1..=5).max(2 * focus.len() as u64);
    WEATHER.with(|weather| *weather = Weather { odds, grace, storm: 0, left, struck: 0 });
}

/// May make further faults likely for a while.
pub fn stir() {
    let storm = if one_in(2) { spread(16..=512) } else { 0 };
    WEATHER.with(|weather| weather.storm = storm);
}

/// No new fault strikes from now on.
pub fn calm() {
    WEATHER.with(|weather| weather.left = 0);
}

/// Whether nothing has gone wrong so far, so that nothing may fail or be retried.
pub fn is_faultless() -> bool {
    WEATHER.with(|weather| weather.struck == 0)
}

pub fn has_struck(hazard: Hazard) -> bool {
    WEATHER.with(|weather| weather.struck >> hazard as u16 & 1 != 0)
}

pub fn strikes(hazard: Hazard) -> bool {
    let strikes = WEATHER.with(|weather| {
        weather.grace = weather.grace.saturating_sub(1);
        let may = weather.grace == 0 && weather.left > 0;
        weather.storm = weather.storm.saturating_sub(1);
        let shorten = |odds: u64| if weather.storm > 0 { odds.div_ceil(12) } else { odds };
        let strikes = may && weather.odds[hazard as usize].map(shorten).is_some_and(one_in);
        weather.left -= u64::from(strikes);
        weather.struck |= u16::from(strikes) << hazard as u16;
        strikes
    });
    if strikes {
        let name = Hazard::ALL[hazard as usize].1;
        trace!("{name}");
        report::count(name);
        stir();
    }
    strikes
}

pub fn between(range: RangeInclusive<u64>) -> u64 {
    DICE.with(|dice| dice.u64(range))
}

pub fn below(end: usize) -> usize {
    DICE.with(|dice| dice.usize(..end))
}

pub fn one_in(chances: u64) -> bool {
    between(1..=chances) == 1
}

pub fn pick<T: Copy>(choices: &[T]) -> T {
    choices[below(choices.len())]
}

pub fn shuffle<T>(items: &mut [T]) {
    DICE.with(|dice| dice.shuffle(items));
}

/// Each power of two is as likely as the next.
pub fn spread(range: RangeInclusive<u64>) -> u64 {
    let (least, most) = range.into_inner();
    let power = between(least.ilog2().into()..=most.ilog2().into());
    between(least.max(1 << power)..=most.min((2 << power) - 1))
}

/// About the seed's pace, and now and then far longer.
pub fn delay(pace: Pace) -> Duration {
    let usual = PACES.with(|paces| paces[pace as usize]);
    let eighths = if one_in(32) { spread(16..=256) } else { between(1..=16) };
    usual * eighths as u32 / 8
}

/// How long a fault lasts: mostly short, as virtual time has a cost, but at times past every
/// timeout that the product has.
pub fn outage() -> Duration {
    let longest = if one_in(48) { 25_000 } else { 1500 };
    Duration::from_millis(spread(longest / 256..=longest))
}
