//! Copies that take the shared-memory fabric more than one turn.

use futures_lite::future::zip;
use millrace_reactor::{Buf, block_on};
use millrace_transport::{Access, Connection, Destination, Endpoint, Listener, QueueShape};
use millrace_transport::{RemoteSegment, Route};

const PIECE_LEN: usize = 256 << 10;
const PIECES: u8 = 8;

/// The listening end, then the connecting one.
async fn connect() -> (Connection, Connection) {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("socket");
    let listener = Listener::bind(&Endpoint::Shm(socket.clone())).unwrap();
    let shape = QueueShape { receives: 4, message_len: 512, align_at: None };
    let accept = async {
        let incoming = listener.next().await.unwrap();
        let connection = incoming.prepare(shape).await.unwrap();
        incoming.accept(&connection, &[]).await.unwrap();
        connection
    };
    let dial = async {
        let route = Route::resolve(&Destination::Shm(socket)).await.unwrap();
        route.connect(shape, &[]).await.unwrap().0
    };
    zip(accept, dial).await
}

async fn filled(connection: &Connection, byte: u8) -> Buf {
    connection.buffer(PIECE_LEN).await.inspect(|buf| buf.fill(byte)).unwrap()
}

/// Writes numbered pieces and then a message, all in one turn. Returns where they were to land.
async fn write_then_send(
    target: &Connection,
    host: &Connection,
    alter: impl Fn(u8, &mut RemoteSegment),
) -> Vec<Buf> {
    let (mut sinks, mut writes) = (Vec::new(), Vec::new());
    for number in 1..=PIECES {
        let sink = filled(host, 0).await;
        let mut segment = host.expose(&sink, Access::Write).await.unwrap().segment;
        alter(number, &mut segment);
        sinks.push(sink);
        writes.push((filled(target, number).await, segment));
    }
    for (source, segment) in writes {
        assert!(target.try_write(source, segment).is_ok());
    }
    target.send_at_once(b"done", None);
    sinks
}

fn holds(buf: &Buf, byte: u8) -> bool {
    buf.to_vec() == [byte; PIECE_LEN]
}

#[test]
fn a_message_never_overtakes_the_writes_before_it() {
    block_on(async {
        let (target, host) = connect().await;
        let sinks = write_then_send(&target, &host, |_, _| {}).await;
        assert_eq!(host.receive().await.unwrap().payload().to_vec(), b"done");
        assert!((1..).zip(&sinks).all(|(number, sink)| holds(sink, number)));
    });
}

#[test]
fn a_bad_key_in_a_later_turn_stops_all_that_follows() {
    block_on(async {
        let (target, host) = connect().await;
        let spoil_third = |number, segment: &mut RemoteSegment| {
            if number == 3 {
                segment.key = !segment.key;
            }
        };
        let sinks = write_then_send(&target, &host, spoil_third).await;
        assert!(target.closing().await.contains("a bad key or range"));
        assert!(host.receive().await.is_err());
        assert!(holds(&sinks[1], 2));
        assert!(sinks[2..].iter().all(|sink| holds(sink, 0)));
    });
}
