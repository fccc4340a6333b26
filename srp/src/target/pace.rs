//! Slows a host that logs in without pause, since a login costs far more than a command.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::protocol::PortId;

/// What each login adds to a host's debt, which time pays off. It is also the longest wait.
const COST: Duration = Duration::from_millis(100);
/// The debt that costs no wait.
const ALLOWANCE: Duration = Duration::from_secs(2);

/// When each host's debt is paid.
#[derive(Default)]
pub(super) struct Pace(BTreeMap<[u8; 16], Instant>);

impl Pace {
    /// How long the first channel of a login waits.
    pub fn delay(&mut self, host: PortId, now: Instant) -> Duration {
        self.0.retain(|_, paid| *paid > now);
        let paid = self.0.entry(host.0).or_insert(now);
        *paid = (*paid).min(now + ALLOWANCE) + COST;
        paid.saturating_duration_since(now + ALLOWANCE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_restless_host_waits_and_never_for_long() {
        let (mut pace, now, [restless, other]) =
            (Pace::default(), Instant::now(), [1, 2].map(|it| PortId::new(it, it)));
        let delays: Vec<_> = (0..100).map(|_| pace.delay(restless, now)).collect();
        assert_eq!(delays, [[Duration::ZERO; 20].as_slice(), &[COST; 80]].concat());
        assert_eq!(pace.delay(other, now), Duration::ZERO);
        assert_eq!(pace.delay(restless, now + 2 * ALLOWANCE), Duration::ZERO);
        assert_eq!(pace.0.len(), 1);
    }
}
