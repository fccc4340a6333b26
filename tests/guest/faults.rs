//! Each fault a few times, under verified I/O from every kind of client. The soak has the rest.

use millrace_lab::faults::{Stage, step};
use millrace_lab::in_guest;

#[test]
fn every_client_rides_through_every_fault() {
    in_guest(|| {
        let mut stage = step("no device, and a full store", Stage::set_up_badly);
        step("resets", || stage.reset(2));
        step("a hung store", || stage.hang_the_store());
        step("the device removed", || println!("{:?}", stage.remove_the_device()));
        step("a failing store", || stage.fail_the_store());
        step("kills", || stage.kill(2));
        stage.finish();
    });
}
