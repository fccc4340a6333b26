use std::cell::{Cell, RefCell};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::future;
use millrace_reactor::ring::{self, Durability};
use millrace_reactor::*;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const MOMENT: Duration = Duration::from_millis(5);

#[test]
fn timers_fire_in_order_and_never_early() {
    let order = Rc::new(RefCell::new(Vec::new()));
    block_on(async {
        let start = Instant::now();
        for n in [3, 1, 2] {
            let order = order.clone();
            spawn(async move {
                sleep_until(start + MOMENT * n).await;
                assert!(start.elapsed() >= MOMENT * n);
                order.borrow_mut().push(n);
            });
        }
        assert_eq!(timeout(MOMENT * 4, future::pending::<()>()).await, None);
        yield_now().await;
    });
    assert_eq!(*order.borrow(), [1, 2, 3]);
}

#[test]
fn no_wake_up_from_another_thread_is_lost() {
    block_on(async {
        for n in 0..1000 {
            // Ends on both sides of the moment at which the poller falls asleep.
            let job = move || {
                std::thread::sleep(Duration::from_micros(n % 300));
                n
            };
            assert_eq!(unblock(job).await, n);
        }
        sleep(MOMENT * 10).await;
        assert!(stats().sleeps > 0);
    });
}

#[test]
fn warm_file_io_allocates_and_registers_nothing() {
    let file = Rc::new(tempfile::tempfile().unwrap());
    let round = async |byte| {
        let (done, result) = oneshot::channel();
        let file = file.clone();
        spawn(async move {
            let buf = buffer(8192).await.unwrap();
            buf.fill(byte);
            assert_eq!(ring::write(&*file, &buf, 0, Durability::Cached).await.unwrap(), 8192);
            buf.fill(!byte);
            assert_eq!(ring::read(&*file, &buf, 0).await.unwrap(), 8192);
            let mut last = [0];
            buf.read(8191, &mut last);
            done.send(last[0]);
        });
        assert_eq!(result.await, Some(byte));
    };
    block_on(async {
        round(0).await;
        let warm = stats();
        assert!(warm.allocations > 0);
        for byte in 1..=255 {
            round(byte).await;
        }
        let after = stats();
        assert_eq!(after.allocations, warm.allocations);
        assert_eq!(after.cache, CacheStats { hits: warm.cache.hits + 255, ..warm.cache });
    });
}

#[test]
fn a_buffer_outlives_its_dropped_operation() {
    let (socket, _peer) = UnixStream::pair().unwrap();
    block_on(async {
        let buf = buffer(10).await.unwrap();
        assert!(timeout(MOMENT, ring::recv(&socket, &buf)).await.is_none());
        drop(buf);
        assert_eq!(stats().cache.buffers_in_use, 1);
        while stats().cache.buffers_in_use > 0 {
            sleep(MOMENT).await;
        }
    });
}

#[test]
fn a_spent_budget_is_back_pressure() {
    Reactor::new(8 << 20).unwrap().block_on(async {
        let first = buffer(MAX_BUFFER_LEN).await.unwrap();
        let _second = buffer(MAX_BUFFER_LEN).await.unwrap();
        assert!(timeout(MOMENT * 4, buffer(MAX_BUFFER_LEN)).await.is_none());
        assert!(buffer(512).await.is_ok(), "other sizes are not starved");
        drop(first);
        assert!(buffer(MAX_BUFFER_LEN).await.is_ok());
        let refusal = Pinned::reserve(1 << 20).err().unwrap();
        assert!(refusal.to_string().contains("pinned_memory"));
    });
}

#[test]
fn a_semaphore_serves_in_order_and_survives_cancellation() {
    block_on(async {
        let semaphore = Semaphore::new(4);
        let held = semaphore.acquire(3).await;
        assert!(timeout(MOMENT, semaphore.acquire(2)).await.is_none());
        let (large, served) = (semaphore.clone(), Rc::new(Cell::new(false)));
        let note = served.clone();
        spawn(async move {
            let _permit = large.acquire(4).await;
            note.set(true);
        });
        yield_now().await;
        assert!(semaphore.try_acquire(1).is_none(), "nobody jumps the line");
        drop(held);
        drop(semaphore.acquire(1).await);
        assert!(served.get());
        assert_eq!(semaphore.available(), 4);
    });
}

#[test]
fn connections_are_spread_and_stopped_pollers_say_so() {
    let core = rustix::thread::sched_getcpu();
    let pollers = Pollers::start(&PollerSettings::on([core, core])).unwrap();
    let (first, second) = (pollers.place(None), pollers.place(None));
    assert_eq!((first.index(), second.index()), (0, 1));
    drop(second);
    assert_eq!(pollers.place(None).index(), 1);
    let name = first.call(|| async { std::thread::current().name().map(String::from) });
    assert_eq!(future::block_on(name).unwrap().unwrap(), "poller-0");
    pollers.stop();
    assert!(future::block_on(first.call(|| async {})).is_err());
    let absent = Pollers::start(&PollerSettings::on([100_000]));
    assert!(matches!(absent, Err(StartError::Core(100_000))));
}

#[test]
fn one_job_at_a_time_keeps_to_one_thread_of_a_pool() {
    static POOL: BlockingPool = BlockingPool::new("test", 8);
    let together = std::sync::Arc::new(std::sync::Barrier::new(4));
    let meet = |together: std::sync::Arc<std::sync::Barrier>| POOL.run(move || together.wait());
    let burst = [(); 4].map(|()| meet(together.clone()));
    let threads = block_on(async {
        for job in burst {
            job.await;
        }
        let mut threads = Vec::new();
        for _ in 0..20 {
            // A thread answers before it is idle again.
            sleep(Duration::from_millis(5)).await;
            threads.push(POOL.run(|| std::thread::current().id()).await);
        }
        threads
    });
    // Taking turns would never use one twice running.
    assert!(threads.windows(2).any(|pair| pair[0] == pair[1]), "{threads:?}");
}

#[test]
fn a_shareable_region_of_whole_huge_pages_is_placed_for_them_and_stays_shared() {
    const LEN: usize = 4 << 20;
    let ours = Region::shareable(LEN).unwrap();
    let theirs = Region::from_peer(ours.memfd().unwrap(), LEN).unwrap();
    let [ours, theirs] = [ours, theirs].map(|region| Buf::from_region(region.into()));
    assert!(ours.as_ptr().addr().is_multiple_of(2 << 20));
    ours.fill(7);
    let (kept, taken_back) = (ours.slice(..PAGE_LEN), ours.slice(PAGE_LEN..2 * PAGE_LEN));
    taken_back.unshare().unwrap();
    theirs.fill(9);
    assert_eq!((kept.to_vec(), taken_back.to_vec()), (vec![9; PAGE_LEN], vec![7; PAGE_LEN]));
}
