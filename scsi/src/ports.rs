//! The target ports that lead to a unit, and their access states (ALUA, SPC-4 5.15).

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AccessState {
    #[default]
    Optimized = 0,
    NonOptimized = 1,
    /// Answers questions about the unit, but neither reads nor writes.
    Standby = 2,
    Unavailable = 3,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortGroup {
    /// Group 0 holds the ports that were put in no other. A unit that has only it has no ALUA.
    pub id: u16,
    /// Relative target ports. One number must mean one port, across all of the unit's targets.
    pub ports: Vec<u16>,
    pub state: AccessState,
    pub preferred: bool,
}

/// Why a group is in its state, as REPORT TARGET PORT GROUPS tells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    None = 0,
    Host = 1,
    Target = 2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Group {
    pub configured: PortGroup,
    pub state: AccessState,
    pub cause: Cause,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ports(pub Vec<Group>);

impl Ports {
    /// A state that a host chose stands until that group's configured state changes.
    pub fn reconfigured(&self, groups: Vec<PortGroup>) -> Self {
        let group = |configured: PortGroup| {
            let (state, cause) = match self.0.iter().find(|old| old.configured.id == configured.id)
            {
                Some(old) if old.configured.state == configured.state => (old.state, old.cause),
                Some(_) => (configured.state, Cause::Target),
                None => (configured.state, Cause::None),
            };
            Group { configured, state, cause }
        };
        Self(groups.into_iter().map(group).collect())
    }

    pub fn is_asymmetric(&self) -> bool {
        self.0.iter().any(|group| group.configured.id != 0)
    }

    pub fn group_of(&self, port: u16) -> Option<&Group> {
        self.0.iter().find(|group| group.configured.ports.contains(&port))
    }

    pub fn state_of(&self, port: u16) -> AccessState {
        self.group_of(port).map_or_default(|group| group.state)
    }

    pub fn all(&self) -> Vec<u16> {
        self.0.iter().flat_map(|group| group.configured.ports.clone()).collect()
    }
}
