//! What the stock initiator never sends. Each runs on every fabric.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_lite::future::zip;
use millrace_lab::rig::{Rig, STRANGER, eventually};
use millrace_reactor::sleep;
use millrace_srp::target::MAX_CHANNELS_PER_NEXUS;
use millrace_transport::{Access, MemoryModel, RemoteSegment};

use crate::client::*;

/// Long enough for a wrong answer to come; a right target gives none however long it is.
const A_WHILE: Duration = Duration::from_millis(200);
const MULTICHANNEL: usize = 10;
const CAN_REVOKE: u8 = 0x40;

fn part(segment: RemoteSegment, offset: u32, len: u32) -> RemoteSegment {
    RemoteSegment { address: segment.address + u64::from(offset), len, ..segment }
}

fn indirect(table: RemoteSegment, len: u32, listed: &[u8]) -> Vec<u8> {
    [&descriptor(table), &len.to_be_bytes()[..], listed].concat()
}

fn table_of(len: u32) -> RemoteSegment {
    RemoteSegment { len, ..RemoteSegment::default() }
}

pub async fn bad_logins_get_their_reasons(rig: &Rig) {
    for (request, reason) in [
        (login(STRANGER), 0x1_0000),
        (edited(login(1), 11, &[0x02]), 0x1_0000),
        (edited(login(1), 12, &63u32.to_be_bytes()), 0x1_0000),
        (edited(login(1), 12, &4149u32.to_be_bytes()), 0x1_0002),
        (edited(login(1), 47, &[0]), 0x1_0003),
        (edited(login(1), 9, &[0x16]), 0x1_0004),
        (edited(login(1), MULTICHANNEL, &[2]), 0x1_0005),
    ] {
        assert_eq!(Client::try_connect(&rig.to, &request).await.err(), Some(reason));
    }
}

/// For a rig with little pinned memory.
pub async fn logins_past_the_memory_budget_are_refused(rig: &Rig) {
    let mut clients = Vec::new();
    let reason = loop {
        match Client::try_connect(&rig.to, &login(clients.len().try_into().unwrap())).await {
            Ok(client) => clients.push(client),
            Err(reason) => break reason,
        }
    };
    assert_eq!(reason, 0x1_0001);
    assert_eq!(clients[0].ask(&command(1, &[0x12], 0, &[])).await.status(), 0);
}

pub async fn channels_of_one_nexus_are_limited(rig: &Rig) {
    let (request, mut clients) = (edited(login(1), MULTICHANNEL, &[1]), Vec::new());
    for _ in 0..MAX_CHANNELS_PER_NEXUS {
        clients.push(Client::try_connect(&rig.to, &request).await.unwrap());
    }
    assert_eq!(Client::try_connect(&rig.to, &request).await.err(), Some(0x1_0006));
}

pub async fn every_descriptor_form_moves_the_right_bytes(rig: &Rig) {
    let request = edited(edited(login(1), 10, &[0x80]), 48, &[0, 52]);
    let client = Client::connect(&rig.to, &request).await;
    assert_eq!(client.acceptance[26], 0x80 | CAN_REVOKE);
    let bytes: Vec<u8> = (0..=250).cycle().take(1024).collect();
    let whole = client.expose(&bytes, Access::Read).await.1.segment;
    // Out of order, not on block boundaries, and with an empty one.
    let table = [part(whole, 1000, 24), part(whole, 5, 0), part(whole, 0, 1000)];
    let table = table.map(descriptor).concat();
    let shuffled = [&bytes[1000..], &bytes[..1000]].concat();
    let outside = client.expose(&table, Access::Read).await.1.segment;
    for (lba, count, descriptors) in [
        (0, 3, indirect(table_of(48), 1024, &table)),
        (2, 1, indirect(outside, 1024, &table[..16])),
    ] {
        let iu = edited(command(1, &write_10(lba, 2), 0x20, &descriptors), 6, &[count]);
        assert_eq!(client.ask(&iu).await.status(), 0);
        assert_eq!(client.read(lba, 2).await, shuffled);
    }

    let (buf, exposure) = client.expose(&[0xee; 1030], Access::Write).await;
    let table = [part(exposure.segment, 1003, 24), part(exposure.segment, 3, 1000)];
    let descriptors = indirect(table_of(32), 1024, &table.map(descriptor).concat());
    let iu = edited(command(1, &read_10(0, 2), 0x02, &descriptors), 7, &[2]);
    assert_eq!(client.ask(&iu).await.status(), 0);
    assert_eq!(buf.to_vec(), [&[0xee; 3], &bytes[..], &[0xee; 3]].concat());

    // An UNMAP of the first block, since its list fits the shortest fabric's messages.
    let mut list = vec![0, 0, 0, 24, 0, 22, 0, 16];
    list.extend(edited(vec![0; 20], 15, &[1]));
    let unmap = command(1, &[0x42, 0, 0, 0, 0, 0, 0, 0, 24], 0x30, &list);
    assert_eq!(client.ask(&unmap).await.status(), 0);
    assert_eq!(client.read(0, 2).await, [&[0; 512], &shuffled[512..]].concat());

    let counters = rig.target.counters().await;
    assert_eq!((counters.indirect, counters.external_tables, counters.immediate), (2, 1, 1));
}

pub async fn residuals_are_true(rig: &Rig) {
    let client = Client::connect(&rig.to, &login(1)).await;
    let (buf, sink) = client.expose(&[0xee; 1024], Access::Write).await;
    let source = client.expose(&[7; 1024], Access::Read).await.1.segment;
    let ask = async |cdb: &[u8], format, segment| {
        let reply = client.ask(&command(1, cdb, format, &descriptor(segment))).await;
        (reply.status(), reply.residuals())
    };
    assert_eq!(ask(&write_10(0, 1), 0x10, source).await, (0, (0x08, 512, 0)));
    assert_eq!(ask(&write_10(0, 3), 0x10, source).await, (2, (0x04, 512, 0)));
    assert_eq!(ask(&read_10(0, 2), 0x01, part(sink.segment, 0, 700)).await, (0, (0x10, 0, 324)));
    assert_eq!(buf.to_vec(), [&[7; 512][..], &[0; 188], &[0xee; 324]].concat());
    assert_eq!(ask(&read_10(0, 1), 0x01, sink.segment).await, (0, (0x20, 0, 512)));
    let past_the_end = command(1, &read_10(255, 2), 0x01, &descriptor(sink.segment));
    let reply = client.ask(&past_the_end).await;
    assert_eq!((reply.sense(), reply.residuals()), ([5, 0x21, 0], (0x20, 0, 1024)));
}

pub async fn a_malformed_iu_costs_only_its_connection(rig: &Rig) {
    let bystander = Client::connect(&rig.to, &login(2)).await;
    let write = |format, descriptors: &[u8]| command(1, &write_10(0, 1), format, descriptors);
    let one_entry = |descriptors: Vec<u8>| edited(write(0x20, &descriptors), 6, &[1]);
    let bad_key = descriptor(RemoteSegment { address: 4096, key: 0x00ab_cdef, len: 512 });
    for iu in [
        vec![0x02; 7],
        vec![0x55; 48],
        edited(vec![0; 16], 0, &[0x41]),
        write(0x10, &[0; 15]),
        write(0x50, &[0; 16]),
        write(0x03, &[0; 4]),
        write(0x30, &[0, 0, 2, 0]),
        edited(write(0x10, &[0; 16]), 31, &[0xfc]),
        one_entry(indirect(table_of(17), 512, &bad_key)),
        one_entry(indirect(table_of(16), 1024, &bad_key)),
        one_entry(indirect(table_of(1 << 30), 512, &bad_key)),
        one_entry(indirect(table_of(32), 512, &bad_key)),
        write(0x10, &bad_key),
        command(1, &read_10(0, 1), 0x01, &bad_key),
        [write(0, &[]), vec![0; 300]].concat(),
    ] {
        let client = Client::connect(&rig.to, &edited(login(1), 12, &256u32.to_be_bytes())).await;
        client.send(&iu).await;
        assert!(client.is_disconnected().await, "{iu:02x?}");
    }
    assert_eq!(bystander.read(0, 1).await, [0; 512]);
    eventually("one session", async || rig.target.sessions().await.len() == 1).await;
}

pub async fn overrunning_credits_costs_only_that_connection(rig: &Rig) {
    let (client, bystander) =
        (Client::connect(&rig.to, &login(1)).await, Client::connect(&rig.to, &login(2)).await);
    rig.hold_writes(true);
    let credits = be32(&client.acceptance, 4);
    let source = client.expose(&[1; 512], Access::Read).await.1.segment;
    let write = |tag| command(tag, &write_10(1, 1), 0x10, &descriptor(source));
    for tag in 0..credits {
        client.send(&write(tag.try_into().unwrap())).await;
    }
    rig.until_held(credits as usize).await;
    assert!(client.connection.is_open());
    client.send(&write(255)).await;
    assert!(client.is_disconnected().await);
    assert_eq!(bystander.read(0, 1).await, [0; 512]);
    rig.hold_writes(false);
}

pub async fn abort_task_waits_for_the_disk_and_returns_the_credit(rig: &Rig) {
    let client = Client::connect(&rig.to, &login(1)).await;
    rig.hold_writes(true);
    client.start_write(1, 0, 1).await;
    rig.until_held(1).await;
    client.send(&management(2, 0x01, 1)).await;
    eventually("the abort", async || rig.target.counters().await.task_management == 1).await;
    assert!(client.reply_within(A_WHILE).await.is_none());
    rig.hold_writes(false);
    let reply = client.reply().await;
    assert_eq!((reply.tag(), reply.management_code(), reply.credits()), (2, 0, 2));
    // An unknown tag, an unsupported function and a missing LUN; and no late response.
    assert_eq!(client.ask(&management(3, 0x01, 77)).await.management_code(), 0);
    assert_eq!(client.ask(&management(3, 0x40, 0)).await.management_code(), 4);
    assert_eq!(client.ask(&edited(management(3, 0x08, 0), 21, &[9])).await.management_code(), 5);
}

pub async fn task_set_functions_cover_every_channel(rig: &Rig) {
    let first = Client::connect(&rig.to, &login(1)).await;
    let second = Client::connect(&rig.to, &edited(login(1), MULTICHANNEL, &[1])).await;
    assert_eq!(second.acceptance[26], 2 | CAN_REVOKE);
    let sessions = rig.target.sessions().await;
    assert_ne!(sessions[0].poller, sessions[1].poller);
    let other_host = Client::connect(&rig.to, &login(2)).await;
    for function in [0x02, 0x04, 0x08] {
        rig.hold_writes(true);
        second.start_write(1, 0, function).await;
        rig.until_held(1).await;
        first.send(&management(2, function, 0)).await;
        assert!(first.reply_within(A_WHILE).await.is_none());
        rig.hold_writes(false);
        assert_eq!(first.reply().await.management_code(), 0);
        assert_eq!(second.reply().await.tag(), 1);
    }
    assert_eq!(other_host.ask(&command(1, &[0], 0, &[])).await.sense(), [6, 0x29, 0x03]);
}

pub async fn a_replacing_login_waits_for_the_old_writes(rig: &Rig) {
    let old = Client::connect(&rig.to, &login(1)).await;
    rig.hold_writes(true);
    old.start_write(1, 0, 0xaa).await;
    rig.until_held(1).await;
    let replace = async {
        let new = Client::connect(&rig.to, &login(1)).await;
        assert!(!rig.disk.holding.load(SeqCst), "accepted while an old write was in the disk");
        new
    };
    let release = async {
        assert!(old.is_disconnected().await);
        sleep(A_WHILE).await;
        rig.hold_writes(false);
    };
    let (new, ()) = zip(replace, release).await;
    assert_eq!(new.acceptance[26], 1 | CAN_REVOKE);
    new.start_write(1, 0, 0xbb).await;
    assert_eq!(new.reply().await.status(), 0);
    assert_eq!(new.read(0, 1).await, [0xbb; 512]);
}

pub async fn logout_revocation_and_shutdown_end_sessions(rig: &Rig) {
    let client = Client::connect(&rig.to, &login(1)).await;
    client.send(&edited(vec![0; 16], 0, &[0x03])).await;
    assert!(client.is_disconnected().await);

    let client = Client::connect(&rig.to, &login(1)).await;
    rig.rules.revoked.store(true, SeqCst);
    rig.target.readmit().await;
    assert!(rig.target.sessions().await.is_empty() && client.is_disconnected().await);
    rig.rules.revoked.store(false, SeqCst);

    let client = Client::connect(&rig.to, &login(1)).await;
    rig.hold_writes(true);
    client.start_write(1, 0, 1).await;
    rig.until_held(1).await;
    let finish = async {
        assert_eq!(Client::try_connect(&rig.to, &login(2)).await.err(), Some(0x1_0001));
        rig.hold_writes(false);
        assert_eq!(client.reply().await.status(), 0);
    };
    zip(rig.target.shutdown(), finish).await;
    assert!(client.is_disconnected().await);
}

/// For fabrics with memory windows.
pub async fn a_revoked_key_no_longer_works(rig: &Rig) {
    let client = Client::connect(&rig.to, &login(1)).await;
    assert_eq!(client.connection.path().limits.memory, MemoryModel::Windows);
    let (buf, exposure) = client.expose(&[0xee; 512], Access::Write).await;
    let read = command(1, &read_10(0, 1), 0x01, &descriptor(exposure.segment));
    assert_eq!(client.ask(&read).await.status(), 0);
    client.connection.revoke(exposure).await;
    buf.fill(0xee);
    client.send(&read).await;
    assert!(client.is_disconnected().await);
    assert_eq!(buf.to_vec(), [0xee; 512]);
}

/// For fabrics with memory windows.
pub async fn a_response_revokes_the_key_if_asked(rig: &Rig) {
    let client = Client::connect(&rig.to, &login(1)).await;
    let (buf, exposure) = client.expose(&[0xee; 512], Access::Write).await;
    let read = command(1, &read_10(0, 1), 0x01, &descriptor(exposure.segment));
    client.send(&edited(read.clone(), 4, b"R")).await;
    let response = client.connection.receive().await.unwrap();
    assert_eq!(response.revoked_key(), Some(exposure.segment.key));
    assert!(client.connection.try_revoke(exposure, response.revoked_key()).is_ok());
    buf.fill(0xee);
    client.send(&read).await;
    assert!(client.is_disconnected().await);
    assert_eq!(buf.to_vec(), [0xee; 512]);
}
