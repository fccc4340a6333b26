//! Listens to one SRP channel: each request is answered once, its buffer is used only meanwhile,
//! and every credit comes back.

use millrace_scsi::TaskFunction;
use millrace_srp::protocol::{Descriptor, InitiatorIu, LoginResponse, ResponseCode, TargetIu};
use millrace_transport::RemoteSegment;

use crate::{chance, report};

pub struct Conversation {
    granted: i64,
    credits: i64,
    /// The requests that have not ended, in order of arrival.
    open: Vec<(u64, InitiatorIu)>,
}

impl Conversation {
    /// `None` unless that is the acceptance of an SRP login.
    pub fn after_login(private_data: &[u8]) -> Option<Self> {
        let granted = LoginResponse::parse(private_data).ok()?.credits.into();
        report::count("SRP logins");
        Some(Self { granted, credits: granted, open: Vec::new() })
    }

    pub fn hear_request(&mut self, pair: usize, message: &[u8]) {
        let iu = InitiatorIu::parse(message).expect("a host sends whole IUs");
        let tag = match iu {
            InitiatorIu::Command(command) => {
                trace!("pair {pair} takes command {:x}: {:02x?}", command.tag, command.cdb);
                command.tag
            }
            InitiatorIu::TaskManagement(management) => {
                trace!("pair {pair} takes {:x}: {:x?}", management.tag, management.function);
                require!(!chance::is_faultless(), "a command needs ending, though nothing failed");
                management.tag
            }
            InitiatorIu::Logout => return,
        };
        self.credits -= 1;
        require!(self.credits >= 0, "request {tag:x} is sent with no credit");
        require!(self.place_of(tag).is_none(), "tag {tag:x} is used by two requests at once");
        self.open.push((tag, iu));
    }

    pub fn hear_response(&mut self, pair: usize, message: &[u8]) {
        let TargetIu::Response(response) = TargetIu::parse(message).expect("a whole IU") else {
            return;
        };
        let (tag, status, code) = (response.tag, response.status, response.sense.get(12..14));
        trace!("pair {pair} answers {tag:x} with status {status:#x}, {code:02x?}");
        let Some(at) = self.place_of(tag) else { violation!("request {tag:x} is answered again") };
        let (_, request) = self.open.remove(at);
        if let (InitiatorIu::TaskManagement(management), Some(ResponseCode::COMPLETE)) =
            (request, response.code)
        {
            if let Some(TaskFunction::AbortTask(aborted)) = management.function {
                report::count("SRP aborts");
                self.open.retain(|(tag, _)| *tag != aborted);
            } else {
                report::count("SRP LUN resets");
                let is_command = |(_, iu): &(_, _)| matches!(iu, InitiatorIu::Command(_));
                require!(!self.open[..at].iter().any(is_command), "a command outlives a reset");
            }
        }
        self.credits += i64::from(response.credits);
        let (credits, granted) = (self.credits, self.granted);
        require!(credits <= granted, "{credits} credits are out, of {granted}");
        require!(
            credits == granted || !self.open.is_empty(),
            "only {credits} of {granted} credits are back"
        );
    }

    /// On a device with no windows, the key alone would allow a late access.
    pub fn check_access(&self, start: u64, len: usize) {
        let covers = |descriptor| match descriptor {
            Descriptor::Direct(RemoteSegment { address, len: offered, .. }) => {
                address <= start && start + len as u64 <= address + u64::from(offered)
            }
            Descriptor::Listed { .. } | Descriptor::External { .. } => true,
            Descriptor::None | Descriptor::Immediate { .. } => false,
        };
        let is_offered = self.open.iter().any(|(_, iu)| {
            matches!(iu, InitiatorIu::Command(it) if covers(it.data_in) || covers(it.data_out))
        });
        require!(is_offered, "the target reaches memory that no open command offers");
    }

    fn place_of(&self, tag: u64) -> Option<usize> {
        self.open.iter().position(|(known, _)| *known == tag)
    }
}
