//! One poller's channel on one path, through all of that path's logins.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::FutureExt;
use millrace_reactor::WaitList;

use super::board::{Board, Life};
use super::dial::Ticket;
use super::error::PathError;
use super::probe::Prober;
use super::session::Session;
use super::supervisor::{Held, PATIENT_LIMIT};

#[derive(Clone)]
pub(super) struct Lane {
    pub session: Rc<Session>,
    pub life: Life,
}

/// A poller's lanes, in the order of the paths.
pub(super) struct Lanes {
    pub joined: RefCell<Vec<Option<Lane>>>,
    /// Why the latest try to join failed.
    pub failure: RefCell<Option<String>>,
    pub changed: WaitList,
}

impl Lanes {
    pub fn new(paths: usize) -> Rc<Self> {
        let (failure, changed) = Default::default();
        Rc::new(Self { joined: RefCell::new(vec![None; paths]), failure, changed })
    }

    /// Joins each login of the path until dropped. If a lane fails, so does its whole path, since
    /// only a new login fences what was lost on it.
    pub async fn follow(&self, board: &Board, path: usize) {
        loop {
            let up = |state: &super::board::State| {
                let life = state.life(path);
                state.ticket(life).map(|ticket| (life, ticket.clone()))
            };
            let (life, ticket) = board.until(up).await;
            let taken_down = board.until(|state| state.ticket(life).is_none().then_some(()));
            taken_down
                .or(async { board.path_down(life, &self.serve(board, life, ticket).await) })
                .await;
            self.set(path, None);
        }
    }

    async fn serve(&self, board: &Board, life: Life, ticket: Arc<Ticket>) -> PathError {
        let join = async {
            let held = Held(ticket.join(PATIENT_LIMIT).await?);
            // Another target may have taken the address since the path was checked.
            Prober { session: &held.0, board, lun: board.lun_of[life.path] }
                .confirm_identity()
                .await?;
            Ok::<_, PathError>(held)
        };
        match join.await {
            Ok(held) => {
                self.set(life.path, Some(Lane { session: held.0.clone(), life }));
                PathError::Lost(held.0.connection.closing().await.into())
            }
            Err(error) => {
                self.failure.replace(Some(error.to_string()));
                error
            }
        }
    }

    fn set(&self, path: usize, lane: Option<Lane>) {
        self.joined.borrow_mut()[path] = lane;
        self.changed.wake_all();
    }
}
