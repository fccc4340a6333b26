//! A target that is honest until it is asked to read.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use millrace_bdev::{IoError, Request, Stability};
use millrace_lab::rig::eventually;
use millrace_reactor::{PollerSettings, Pollers, block_on, buffer, sleep, spawn};
use millrace_scsi::TaskFunction;
use millrace_srp::protocol::*;
use millrace_transport::{Closed, Incoming, Listener, QueueShape};
use parking_lot::Mutex;

use crate::{Site, read};

/// What to do about a read: the IUs to send, given the honest response. No data is sent.
type Lie = fn(Response<'static>) -> Vec<Vec<u8>>;

struct Script {
    lie: Lie,
    /// Reads that get the lie. Later ones get sevens.
    lies_left: AtomicUsize,
    identity: u8,
    resets: AtomicUsize,
    /// How long a login waits for its answer, and how many have come.
    login_delay: Mutex<Duration>,
    logins: AtomicUsize,
    /// The block of each write. The second is told that power was lost.
    writes: Mutex<Vec<u8>>,
}

fn bytes(response: Response<'_>) -> Vec<u8> {
    response.encode(&mut [0; Response::MAX_SENT_LEN]).to_vec()
}

fn edited(response: Response<'_>, offset: usize, field: &[u8]) -> Vec<Vec<u8>> {
    let mut iu = bytes(response);
    iu[offset..][..field.len()].copy_from_slice(field);
    vec![iu]
}

async fn serve(incoming: Incoming, script: &Script) -> Result<(), Closed> {
    script.logins.fetch_add(1, SeqCst);
    let delay = *script.login_delay.lock();
    sleep(delay).await;
    let shape = QueueShape { receives: 8, message_len: 512, align_at: None };
    let connection = incoming.prepare(shape).await.unwrap();
    let (tag, multichannel, immediate) = (0, 0, false);
    let (max_it_iu_len, max_ti_iu_len) = (512, 256);
    let accept = LoginResponse {
        tag,
        credits: 4,
        max_it_iu_len,
        max_ti_iu_len,
        multichannel,
        immediate,
        can_revoke: false,
    };
    incoming.accept(&connection, &accept.encode()).await.map_err(|_| Closed)?;
    loop {
        let command = match InitiatorIu::parse(&connection.receive().await?.payload().to_vec()) {
            Ok(InitiatorIu::Command(command)) => command,
            // Only a reset works here.
            Ok(InitiatorIu::TaskManagement(TaskManagement { tag, function, .. })) => {
                let resets = function == Some(TaskFunction::LogicalUnitReset);
                script.resets.fetch_add(resets.into(), SeqCst);
                let code = Some(if resets { ResponseCode::COMPLETE } else { ResponseCode::FAILED });
                connection
                    .send(&bytes(Response { tag, credits: 1, code, ..Default::default() }))
                    .await?;
                continue;
            }
            _ => continue,
        };
        let honest = Response { tag: command.tag, credits: 1, ..Default::default() };
        let spend = |left: usize| left.checked_sub(1);
        let data = match command.cdb[..3] {
            [0x12, 1, 0x83] => [&[0, 0x83, 0, 12, 1, 3, 0, 8][..], &[script.identity; 8]].concat(),
            // A block at a time.
            [0x12, 1, 0xb0] => [&[0, 0xb0, 0, 60, 0, 0, 0, 0, 0, 0, 0, 1][..], &[0; 52]].concat(),
            [0x8a, ..] => {
                script.writes.lock().push(command.cdb[9]);
                if script.writes.lock().len() == 2 {
                    let sense = &[0x70, 0, 6, 0, 0, 0, 0, 10, 0, 0, 0, 0, 0x29, 0x01, 0, 0, 0, 0];
                    connection.send(&bytes(Response { status: 2, sense, ..honest })).await?;
                    continue;
                }
                Vec::new()
            }
            [0x9e, ..] => vec![0, 0, 0, 0, 0, 0, 0, 99, 0, 0, 2, 0],
            [0x88, ..] if script.lies_left.try_update(SeqCst, SeqCst, spend).is_ok() => {
                for iu in (script.lie)(honest) {
                    connection.send(&iu).await?;
                }
                continue;
            }
            [0x88, ..] => vec![7; 512],
            _ => Vec::new(),
        };
        if let (Descriptor::Direct(to), false) = (command.data_in, data.is_empty()) {
            let buf = connection.buffer(data.len()).await?;
            buf.write(0, &data);
            connection.write(buf, to).await?;
        }
        connection.send(&bytes(honest)).await?;
    }
}

fn start(site: &Site, name: &str, identity: u8, lies: usize, lie: Lie) -> (Pollers, Arc<Script>) {
    let script = Arc::new(Script {
        lie,
        lies_left: lies.into(),
        identity,
        resets: 0.into(),
        login_delay: Mutex::default(),
        logins: 0.into(),
        writes: Mutex::default(),
    });
    let (listener, shared) = (Listener::bind(&site.endpoint(name)).unwrap(), script.clone());
    let pollers = Pollers::start(&PollerSettings::on([rustix::thread::sched_getcpu()])).unwrap();
    let listen = || async move {
        loop {
            let (incoming, script) = (listener.next().await.unwrap(), shared.clone());
            spawn(async move { _ = serve(incoming, &script).await });
        }
    };
    futures_lite::future::block_on(pollers.all()[0].spawn(listen)).unwrap();
    (pollers, script)
}

/// The result of a read that meets `lie` once, the logins that it took, and the resets.
fn read_through(lie: Lie) -> (Result<u8, IoError>, u64, usize) {
    let site = Site::new();
    let (pollers, script) = start(&site, "a", 1, 1, lie);
    let disk = site.connect(&["a?command_timeout=2"]).unwrap();
    let result = block_on(async { read(&disk.open_ready().await.unwrap(), 0).await });
    let logins = disk.paths()[0].logins;
    disk.close();
    pollers.stop();
    (result, logins, script.resets.load(SeqCst))
}

#[test]
fn a_malformed_response_costs_the_connection_and_the_read_is_made_again() {
    let lies: [Lie; 9] = [
        |honest| vec![bytes(honest)[..20].to_vec()],
        |honest| edited(honest, 0, &[0x77]),
        |honest| vec![bytes(Response { tag: honest.tag + 1, ..honest })],
        |honest| vec![bytes(Response { tag: honest.tag ^ 1 << 16, ..honest })],
        |honest| vec![bytes(Response { tag: u64::MAX, ..honest })],
        |honest| edited(honest, 18, &[0x30]),
        |honest| edited(honest, 18, &[0x02, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff]),
        |honest| vec![bytes(Response { code: Some(ResponseCode(2)), ..honest })],
        |_| vec![target_logout().to_vec()],
    ];
    for (index, lie) in lies.into_iter().enumerate() {
        assert_eq!(read_through(lie), (Ok(7), 2, 0), "lie {index}");
    }
}

#[test]
fn a_false_residual_or_status_is_an_error() {
    let lies: [Lie; 5] = [
        |honest| vec![bytes(Response { data_in: Residual::Under(1), ..honest })],
        |honest| vec![bytes(Response { data_in: Residual::Under(u32::MAX), ..honest })],
        |honest| vec![bytes(Response { data_in: Residual::Over(512), ..honest })],
        |honest| vec![bytes(Response { status: 2, ..honest })],
        |honest| vec![bytes(Response { status: 0x77, ..honest })],
    ];
    for (index, lie) in lies.into_iter().enumerate() {
        assert_eq!(read_through(lie), (Err(IoError::Failed), 1, 0), "lie {index}");
    }
}

#[test]
fn a_busy_target_and_its_own_requests_are_borne() {
    let lie: Lie = |honest| {
        let credit_request = edited(Response::default(), 0, &[0x81]).remove(0);
        vec![credit_request, bytes(Response { status: 0x08, ..honest })]
    };
    assert_eq!(read_through(lie), (Ok(7), 1, 0));
}

#[test]
fn a_command_that_cannot_be_aborted_is_ended_by_a_reset() {
    assert_eq!(read_through(|_| Vec::new()), (Ok(7), 1, 1));
}

#[test]
fn a_write_that_spans_a_loss_of_power_is_made_again_whole() {
    let site = Site::new();
    let (_pollers, script) = start(&site, "a", 1, 0, |_| Vec::new());
    let disk = site.connect(&["a"]).unwrap();
    block_on(async {
        let (buf, stability) = (buffer(1024).await.unwrap(), Stability::Cached);
        let write = Request::Write { offset: 0, buf, stability };
        assert_eq!(disk.open_ready().await.unwrap().submit(write).await, Ok(()));
    });
    assert_eq!(*script.writes.lock(), [0, 1, 1, 0, 1]);
}

#[test]
fn a_different_disk_is_refused_on_another_path_and_after_a_reconnect() {
    let site = Site::new();
    let honest = |name, identity| start(&site, name, identity, 0, |_| Vec::new()).0;
    let (first, _second) = (honest("a", 1), honest("b", 2));
    let refusal = site.connect(&["a", "b"]).err().unwrap().to_string();
    assert!(refusal.contains("different disk"), "{refusal}");

    let disk = site.connect(&["a?no_path_timeout=1"]).unwrap();
    block_on(async {
        let channel = disk.open_ready().await.unwrap();
        assert_eq!(read(&channel, 0).await, Ok(7));
        first.stop();
        let _other = honest("a", 2);
        let refused =
            async || disk.paths()[0].trouble.iter().any(|it| it.contains("different disk"));
        eventually("the refusal", refused).await;
        assert_eq!(read(&channel, 0).await, Err(IoError::Offline));
    });
}

#[test]
fn a_busy_target_is_waited_for_and_not_sent_more_logins() {
    let site = Site::new();
    let (pollers, script) = start(&site, "a", 1, 1, |_| vec![target_logout().to_vec()]);
    let disk = site.connect(&["a"]).unwrap();
    block_on(async {
        let channel = disk.open_ready().await.unwrap();
        *script.login_delay.lock() = Duration::from_secs(1);
        let before = script.logins.load(SeqCst);
        assert_eq!(read(&channel, 0).await, Ok(7));
        // One for the control thread, and one for this poller.
        assert_eq!(script.logins.load(SeqCst) - before, 2);
    });
    disk.close();
    pollers.stop();
}
