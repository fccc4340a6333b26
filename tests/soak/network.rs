//! A link that delays, loses and stops.

use std::thread::sleep;
use std::time::Duration;

use millrace_lab::faults::{Stage, Way, step};
use millrace_lab::load::survive_cuts;
use millrace_lab::{ADDRESS, Cable, crowd, in_guest, sh};

#[test]
fn delay_loss_and_cuts() {
    in_guest(|| {
        let cable = Cable::lay();
        let stage = Stage::set_up_along(&Way::over(&cable));
        let connections = sh("rdma resource show cm_id link rxe_host");
        assert!(connections.contains(":20049") && connections.contains(":5555"), "{connections}");
        let writes = || stage.clients.witnesses.iter().map(|it| it.writes().iter().sum::<u64>());
        // The last lasts until every client's retries have run out.
        for (how, seconds) in
            [("delay 5ms", 3), ("loss 0.5%", 5), ("delay 1ms loss 2%", 5), ("loss 100%", 10)]
        {
            let before: Vec<_> = writes().collect();
            cable.impair(how);
            sleep(Duration::from_secs(seconds));
            let made: Vec<_> = writes().zip(before).map(|(now, before)| now - before).collect();
            cable.mend();
            step(&format!("writes with {how}: {made:?}; recovery"), || stage.clients.wait_for_io());
        }
        stage.finish();
    });
}

#[test]
fn failover_under_large_writes() {
    in_guest(|| {
        let (cable, mut daemon) = (Cable::lay(), crowd::serve("0.0.0.0:5555", 256));
        let first = format!("srp://{}/0?src={}", Cable::TARGET_ADDRESS, Cable::HOST_ADDRESS);
        for block_len in [16 << 10, 256 << 10] {
            survive_cuts(&cable, block_len, 5, &[first.clone(), format!("srp://{ADDRESS}/0")]);
        }
        daemon.stop();
    });
}
