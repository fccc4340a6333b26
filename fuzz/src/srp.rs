//! IUs in both directions, logins, and management datagrams.

use millrace_scsi::{Lun, TaskAttribute, TaskFunction};
use millrace_srp::protocol::device_management::{Controller, Profile, Service, answer, enumerate};
use millrace_srp::protocol::*;
use millrace_transport::mad::{MAD_LEN, Mad, path_records};
use millrace_transport::{Limits, MemoryModel, RemoteSegment};

use crate::{GAP, messages};

const FORMS: [LoginForm; 2] = [LoginForm::InfiniBand, LoginForm::RdmaCm];

fn controllers() -> Vec<Controller> {
    let profile =
        Profile { guid: 7, name: "store".into(), max_it_iu_size: 8276, ..Profile::default() };
    vec![Controller { profile, services: vec![Service { id_ext: 7, id: 7 }] }]
}

fn mad(bytes: &[u8]) -> Mad {
    let mut mad = Mad([0; MAD_LEN]);
    mad.put(0, &bytes[..bytes.len().min(MAD_LEN)]);
    mad
}

pub fn run(input: &[u8]) {
    if let Ok(InitiatorIu::Command(command)) = InitiatorIu::parse(input) {
        for descriptor in [command.data_out, command.data_in] {
            if let Descriptor::Listed { offset, count, .. } = descriptor {
                assert!(offset as usize + usize::from(count) * DESCRIPTOR_LEN <= input.len());
            }
        }
    }
    if let Ok(TargetIu::Response(response)) = TargetIu::parse(input) {
        assert!(36 + response.sense.len() <= input.len());
    }
    FORMS.into_iter().for_each(|form| login(form, input));
    if let Ok(response) = LoginResponse::parse(input) {
        assert_eq!(LoginResponse::parse(&response.encode()), Ok(response));
    }
    if let Ok(reject) = LoginReject::parse(input) {
        assert_eq!(LoginReject::parse(&reject.encode()), Ok(reject));
    }
    assert_eq!(answer(&mad(input), &controllers(), 0).method(), 0x81);
    assert!(path_records(input).len() * 64 <= input.len());
    let mut answers = messages(input).map(mad);
    let found = enumerate(|_| answers.next().ok_or(std::io::ErrorKind::TimedOut.into()));
    assert!(found.unwrap_or_default().len() <= 255);
}

fn login(form: LoginForm, input: &[u8]) {
    let Ok(request) = LoginRequest::parse(form, input) else { return };
    assert_eq!(LoginRequest::parse(form, &request.encode(form)).as_ref(), Ok(&request));
    let limits = Limits {
        max_receives: 64,
        max_message_len: 1 << 20,
        send_depth: 64,
        reads_issued: 1,
        reads_served: 0,
        memory: MemoryModel::Closed,
    };
    if let Ok(terms) = negotiate(&request, DEFAULT_MAX_IT_IU_LEN, &limits) {
        assert!((MIN_IT_IU_LEN..=DEFAULT_MAX_IT_IU_LEN).contains(&terms.it_iu_len));
        assert!(terms.immediate_offset.is_none_or(|offset| offset < terms.it_iu_len as usize));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (lun, none) = (Lun::new(0), Descriptor::None);
    let command = |data_out, data_in| {
        let attribute = TaskAttribute::Simple;
        let command =
            Command { tag: 1, lun, attribute, cdb: [0; 16], data_out, data_in, revoke: true };
        command.encode(&mut [0; IMMEDIATE_OFFSET as usize]).to_vec()
    };
    let direct = Descriptor::Direct(RemoteSegment { address: 4096, key: 1, len: 512 });
    // A table of two descriptors, both of them in the IU.
    let mut indirect = command(none, none);
    (indirect[5], indirect[7]) = (0x02, 2);
    indirect.extend(
        [0_u32, 0, 1, 32, 1024, 0, 0, 1, 512, 0, 512, 1, 512].map(u32::to_be_bytes).as_flattened(),
    );
    let (data_out, data_in) = (Residual::None, Residual::Under(1));
    let response = Response {
        tag: 1,
        credits: 1,
        status: 2,
        data_out,
        data_in,
        code: None,
        sense: &[0x70; 18],
    };
    let request = LoginRequest::new(PortId::new(1, 2), PortId::new(3, 4), 8276);
    let accept = LoginResponse {
        tag: 1,
        credits: 9,
        max_it_iu_len: 64,
        max_ti_iu_len: 64,
        multichannel: 0,
        immediate: true,
        can_revoke: true,
    };
    let mut seeds = vec![
        command(direct, none),
        command(Descriptor::Immediate { len: 512 }, none),
        indirect,
        TaskManagement::encode(1, lun, TaskFunction::AbortTask(2)).into(),
        response.encode(&mut [0; Response::MAX_SENT_LEN]).into(),
        target_logout().into(),
        accept.encode(),
        LoginReject { tag: 1, reason: RejectReason::IU_TOO_LARGE }.encode(),
    ];
    seeds.extend(FORMS.map(|form| request.encode(form)));
    let mut answers = Vec::new();
    let found = enumerate(|request| {
        seeds.push(request.0.into());
        answers.push(answer(request, &controllers(), 0).0);
        Ok(answer(request, &controllers(), 0))
    });
    assert_eq!(found.expect("a sound exchange"), controllers());
    seeds.push(answers.iter().map(|it| it.to_vec()).collect::<Vec<_>>().join(GAP));
    seeds
}
