//! What a channel has done.

use std::fmt;
use std::ops::AddAssign;

use crate::protocol::Descriptor;

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            /// Each counter with its name.
            pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }

        impl AddAssign for Counters {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counters! {
    logins,
    commands,
    /// Commands that ended with a status other than GOOD.
    failed_commands,
    task_management,
    bytes_in,
    bytes_out,
    direct,
    /// With the whole table in the IU.
    indirect,
    /// With a table that was fetched from the host.
    external_tables,
    immediate,
    doorbells,
    work_requests,
    completions,
    copies,
    waits_for_send_queue,
    waits_for_buffer,
}

/// As `name=value` pairs.
impl fmt::Display for Counters {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.named().map(|(name, value)| format!("{name}={value}")).collect();
        out.write_str(&pairs.join(" "))
    }
}

impl Counters {
    #[inline]
    pub(super) fn count_form(&mut self, descriptor: &Descriptor) {
        match descriptor {
            Descriptor::None => {}
            Descriptor::Direct(_) => self.direct += 1,
            Descriptor::Immediate { .. } => self.immediate += 1,
            Descriptor::Listed { .. } => self.indirect += 1,
            Descriptor::External { .. } => self.external_tables += 1,
        }
    }
}
