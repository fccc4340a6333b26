//! Counts a disk's I/O and holds it to the disk's limits, whoever sends it.

use std::rc::Rc;
use std::sync::Arc;

use millrace_meter::{Gauge, Kind, Meter, Wait};
use millrace_reactor::{Arena, Buf, BufferCache};

use crate::interface::shaped_like_base;
use crate::{Bdev, Channel, Exchange, IoResult, Pending, Request};

pub struct MeteredDisk {
    base: Arc<dyn Bdev>,
    meter: Arc<Meter>,
}

impl MeteredDisk {
    pub fn new(base: Arc<dyn Bdev>, meter: Arc<Meter>) -> Self {
        Self { base, meter }
    }
}

impl Bdev for MeteredDisk {
    shaped_like_base!();

    fn open(self: Arc<Self>) -> Rc<dyn Channel> {
        Rc::new(MeteredChannel { base: self.base.clone().open(), gauge: self.meter.open() })
    }
}

struct MeteredChannel {
    base: Rc<dyn Channel>,
    gauge: Gauge,
}

impl Request {
    #[inline]
    pub(crate) fn kind_and_len(&self) -> (Kind, u64) {
        match self {
            Self::Read { buf, .. } => (Kind::Read, buf.len() as u64),
            Self::Write { buf, .. } => (Kind::Write, buf.len() as u64),
            Self::Discard { len, .. } | Self::WriteZeroes { len, .. } => (Kind::Discard, *len),
            Self::Flush => (Kind::Other, 0),
        }
    }
}

impl MeteredChannel {
    async fn in_turn(
        self: Rc<Self>,
        kind: Kind,
        len: u64,
        start: impl FnOnce(Rc<dyn Channel>) -> Pending,
    ) -> IoResult {
        let operation = self.gauge.begin();
        if self.gauge.is_limited() {
            self.gauge.take_turn(kind, len).await;
        }
        let result = self.gauge.waiting_for(Wait::Disk, start(self.base.clone())).await;
        operation.end(kind, len, result.is_ok());
        result
    }

    /// For I/O that ends within `attempt`, and so cannot wait for its turn.
    #[inline]
    fn at_once<T>(&self, kind: Kind, len: usize, attempt: impl FnOnce() -> Option<T>) -> Option<T> {
        if self.gauge.is_limited() {
            return None;
        }
        attempt().inspect(|_| self.gauge.count(kind, len as u64, true))
    }
}

impl Channel for MeteredChannel {
    fn submit(self: Rc<Self>, request: Request) -> Pending {
        let (kind, len) = request.kind_and_len();
        if self.gauge.is_limited() {
            return Pending::spawn(move || self.in_turn(kind, len, |base| base.submit(request)));
        }
        let pending = self.base.clone().submit(request);
        if let Some(result) = pending.result() {
            self.gauge.count(kind, len, result.is_ok());
            return pending;
        }
        Pending::spawn(move || async move {
            let operation = self.gauge.begin();
            let result = self.gauge.waiting_for(Wait::Disk, pending).await;
            operation.end(kind, len, result.is_ok());
            result
        })
    }

    fn view(&self, offset: u64, len: usize) -> Option<Buf> {
        self.at_once(Kind::Read, len, || self.base.view(offset, len))
    }

    fn lend(&self, offset: u64, len: usize, take: &mut dyn FnMut(Buf) -> bool) -> bool {
        let lend = || self.base.view(offset, len).is_some_and(take).then_some(());
        self.at_once(Kind::Read, len, lend).is_some()
    }

    fn store(&self, offset: u64, buf: &Buf) -> bool {
        let store = || self.base.store(offset, buf).then_some(());
        self.at_once(Kind::Write, buf.len(), store).is_some()
    }

    fn buffers(&self) -> Option<Rc<BufferCache>> {
        self.base.buffers()
    }

    fn arena(&self) -> Option<Rc<Arena>> {
        self.base.arena()
    }

    fn compare_and_write(self: Rc<Self>, exchange: Exchange) -> Pending {
        let len = exchange.new.len() as u64;
        Pending::spawn(move || {
            self.in_turn(Kind::Write, len, |base| base.compare_and_write(exchange))
        })
    }
}
