//! Taking a flight's answers, one at a time and in order.
//!
//! Each is supervised and judged as a lone call is, from when it becomes the head. So it has its own
//! `statement_timeout`, and is cancelled only once the server can have come to it.
//!
//! | The head | Outside a transaction, those behind it | Inside one |
//! |---|---|---|
//! | Fails | Are not concerned | Fail with it |
//! | Is cancelled | Are sent again if that cancel hits them | Fail with it |
//! | Costs the connection, which still answers | Have their answers first | Fail with it |
//! | Loses the connection | Have an unknown outcome | Fail with it |
//! | Finds that the reset has failed | Are sent again | Are sent again |

use super::outcome::explain;
use super::supervise::Supervisor;
use super::{Call, End, Hold, Lease, Needs, Place, Sent, State, Trouble, Turn};
use super::{Frame, frame, statement};
use crate::base::{Error, ErrorKind, shielded};
use crate::contract::{BoxFuture, Driver, Fault};
use crate::rt::Ordering;
use crate::server::Link;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::poll_immediate;
use scopeguard::{ScopeGuard, guard};
use std::any::Any;
use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

/// The SQLSTATE of a statement that was cancelled.
const CANCELLED: &str = "57014";
const FAILED_AHEAD: &str = "the transaction has failed";
const LOST_AHEAD: &str = "the connection was lost with an earlier statement of the same flight";

type Sender<D> = oneshot::Sender<Landed<D, Value>>;

/// A follower's result, whatever its type.
struct Value(Box<dyn Any + Send>);

/// Makes that of its answer.
#[expect(clippy::type_complexity, reason = "this names it")]
struct Finish<D: Driver>(Box<dyn FnOnce(&mut D::Connection) -> Result<Value, D::Error> + Send>);

/// How a statement of a flight has ended.
pub(crate) struct Landed<D: Driver, T> {
    /// `None` if it has had no effect, and must be sent again.
    pub(crate) result: Option<Result<T, Error>>,
    /// Unless it has worked, it goes on ahead of those that were behind it.
    pub(crate) place: Option<Box<Place<D>>>,
}

/// A statement that has been sent, and waits to be the head.
pub(super) struct Follower<D: Driver> {
    pub(super) turn: u64,
    pub(super) hold: Hold,
    frame: Option<Arc<Frame>>,
    sent: Sent,
    size: usize,
    answer: BoxFuture<'static, Finish<D>>,
    reply: Sender<D>,
}

/// Dropping it tells a follower's caller.
pub(super) struct Reply<D: Driver>(Option<(Sender<D>, Landed<D, Value>)>);

impl<D: Driver> Drop for Reply<D> {
    fn drop(&mut self) {
        if let Some((reply, landed)) = self.0.take() {
            drop(reply.send(landed));
        }
    }
}

impl<D: Driver> State<D> {
    /// Passes the turn to the next follower.
    fn next_head(&mut self) -> Option<Follower<D>> {
        let flight = self.flight.as_mut()?;
        let head = flight.followers.pop_front()?;
        flight.bytes -= head.size;
        self.turn = head.turn;
        self.last_taken_over = head.turn;
        self.set_holder(head.hold);
        Some(head)
    }
}

impl<D: Driver> Lease<D> {
    /// Breaks if a flight goes on with the turn that has ended. `replies` gets those of the followers
    /// whose connection has been lost.
    pub(super) fn pass_to_followers(
        self: &Arc<Self>,
        link: Option<Box<Link<D>>>,
        replies: &mut Vec<Reply<D>>,
    ) -> ControlFlow<(), Option<Box<Link<D>>>> {
        let next = |state: &mut State<D>| {
            state.next_head().ok_or_else(|| state.flight.as_mut()?.loss.take())
        };
        loop {
            match self.update(next) {
                Ok(head) if link.is_none() => {
                    replies.push(self.strand(head));
                    continue;
                }
                Ok(head) => self.fly(link, head),
                Err(Some(cause)) if link.is_some() => {
                    Turn::new(self, link, None, Hold::CLEANUP).lose(cause);
                }
                Err(_) => return Continue(link),
            }
            return Break(());
        }
    }

    /// In a task of its own: takes the answers of `head` and of all that follow it.
    fn fly(self: &Arc<Self>, link: Option<Box<Link<D>>>, mut head: Follower<D>) {
        // The leader's caller goes on before the server has said whether it wrote.
        self.tell_of_dropped_call();
        let mut turn = Turn::new(self, link, head.frame.clone(), head.hold);
        turn.begin_shared_call();
        statement::run_abandoned(self, async move {
            loop {
                let reply = turn.land_follower(head).await;
                match turn.link.is_some().then(|| turn.lease.update(State::next_head)).flatten() {
                    Some(next) => head = next,
                    None => return (turn, Ok(reply)),
                }
            }
        });
    }

    /// Ends a follower whose connection has been lost.
    fn strand(self: &Arc<Self>, follower: Follower<D>) -> Reply<D> {
        let Follower { turn, hold, frame, sent, reply, .. } = follower;
        let is_unused = self.state.lock().flight.as_ref().is_some_and(|it| it.is_unused);
        let error = match frame.as_ref().and_then(|frame| frame.failure()) {
            Some(cause) => Some(frame::failed(&cause, FAILED_AHEAD)),
            None if is_unused => None,
            None => {
                // Only the words, since the driver must not take that error for this statement's.
                let words = format!("{LOST_AHEAD}: {}", self.loss_cause());
                Some(explain(sent, None, Error::new(ErrorKind::Disconnected, words)))
            }
        };
        self.update(|state| state.set_holder(Hold::CLEANUP));
        let place = error.is_none().then(|| Place::new(self, frame, hold, turn, true));
        Reply(Some((reply, Landed { result: error.map(Err), place })))
    }
}

impl<D: Driver> Turn<D> {
    /// Marks a call as begun. Until it has ended, nothing but its answer shows the connection to be fit.
    pub(crate) fn begin_shared_call(&mut self) {
        self.call = Call { must_finish: true, ..Call::default() };
        if let Some(link) = &mut self.link {
            link.session.begin_call();
        }
    }

    /// For [`statement::run`]: waits for the answer to a call that others may follow.
    pub(crate) async fn lead<T, R>(
        mut self,
        needs: Needs,
        answer: impl Future<Output = R>,
        finish: impl FnOnce(&mut D::Connection, R) -> Result<T, D::Error>,
    ) -> (Self, Result<Landed<D, T>, Error>) {
        self.begin_flight(needs);
        let landed = self.land(answer, finish).await;
        (self, Ok(landed))
    }

    /// Adds a boarder's call to the flight. Returns the name of its turn, and how it ends.
    pub(crate) fn follow<T: Send + 'static, R: Send + 'static>(
        mut self,
        size: usize,
        answer: impl Future<Output = R> + Send + 'static,
        finish: impl FnOnce(&mut D::Connection, R) -> Result<T, D::Error> + Send + 'static,
    ) -> (u64, impl Future<Output = Landed<D, T>> + Send) {
        let answer = Box::pin(
            answer.map(|answer| Finish(Box::new(|raw| Ok(Value(Box::new(finish(raw, answer)?)))))),
        );
        let (reply, landed) = oneshot::channel();
        let ((turn, hold), frame, sent) = (self.boarder(), self.frame.clone(), self.statement());
        let follower = Follower { turn, hold, frame, sent, size, answer, reply };
        if let Some(flight) = &mut self.lease.state.lock().flight {
            flight.bytes += size;
            flight.followers.push_back(follower);
        }
        self.call.must_finish = false;
        let typed =
            |value: Value| value.0.downcast().map(|it| *it).map_err(|_| statement::task_lost());
        let landed = landed.map(move |landed| match landed {
            Ok(Landed { result, place }) => {
                Landed { result: result.map(|it| it.and_then(typed)), place }
            }
            Err(_) => Landed { result: Some(Err(statement::task_lost())), place: None },
        });
        (turn, landed)
    }

    async fn land_follower(&mut self, follower: Follower<D>) -> Reply<D> {
        let Follower { hold, frame, mut answer, mut reply, .. } = follower;
        let failure = || frame.as_ref().and_then(|frame| frame.failure());
        let (lease, is_doomed) = (self.lease.clone(), failure().is_some());
        self.site = hold.site;
        self.begin_shared_call();
        let mut landing = pin!(
            self.land(poll_fn(move |cx| answer.poll_unpin(cx)), |raw, it: Finish<D>| it.0(raw))
        );
        let mut landed = poll_fn(|cx| {
            let is_unwanted = is_doomed || reply.poll_canceled(cx).is_ready();
            lease.is_abandoned.store(is_unwanted, Ordering::Relaxed);
            landing.as_mut().poll(cx)
        })
        .await;
        if let Some(cause) = is_doomed.then(failure).flatten() {
            landed.result = Some(Err(frame::failed(&cause, FAILED_AHEAD)));
        }
        Reply(Some((reply, landed)))
    }

    /// Waits for the head's answer, and acts on it.
    async fn land<T, R>(
        &mut self,
        answer: impl Future<Output = R>,
        finish: impl FnOnce(&mut D::Connection, R) -> Result<T, D::Error>,
    ) -> Landed<D, T> {
        let end = self.wait_for(answer).await.and_then(|answer| {
            let link = self.link.as_mut().ok_or(Trouble::Stuck)?;
            Ok(answer.and_then(|answer| finish(&mut link.connection, answer)))
        });
        match self.sift(end) {
            Ok(value) if !self.call.timed_out => Landed { result: Some(Ok(value)), place: None },
            end => Box::pin(self.judge(end)).await,
        }
    }

    /// Others may board meanwhile.
    async fn wait_for<R>(&mut self, answer: impl Future<Output = R>) -> End<R, D::Error> {
        let mut answer = pin!(answer);
        if let Some(answer) = poll_immediate(&mut answer).await {
            return Ok(Ok(answer));
        }
        let mut link = self.link.take().ok_or(Trouble::Stuck)?;
        let (lease, remote) = (self.lease.clone(), link.remote.clone());
        link.is_in_flight = true;
        lease.update(|state| state.open_flight(Some(link)));
        let mut turn = guard(self, Self::give_up_flight);
        let supervisor =
            Supervisor { lease: &lease, remote: remote.as_deref(), call: &mut turn.call };
        let end = supervisor.run(answer.map(Ok), true).await;
        let link = poll_fn(|cx| {
            let mut waker = Some(cx.waker().clone());
            let mut state = lease.state.lock();
            let Some(flight) = &mut state.flight else { return Poll::Ready(None) };
            flight.is_recalled = flight.link.is_none();
            if !flight.is_recalled {
                return Poll::Ready(flight.link.take());
            }
            std::mem::swap(&mut flight.head, &mut waker);
            Poll::Pending
        })
        .await;
        ScopeGuard::into_inner(turn).take_back(link);
        end
    }

    fn take_back(&mut self, link: Option<Box<Link<D>>>) {
        self.link = link;
        if let Some(link) = &mut self.link {
            link.is_in_flight = false;
        }
    }

    /// The head's task is gone. Whoever has the connection gives it up.
    fn give_up_flight(&mut self) {
        let link = self.lease.state.lock().flight.as_mut().and_then(|flight| {
            flight.is_orphaned = flight.link.is_none();
            flight.link.take()
        });
        self.is_handed_on = link.is_none();
        self.take_back(link);
    }

    /// Acts on a head that has failed, or has run past its time.
    async fn judge<T>(&mut self, end: Result<T, Trouble<D::Error>>) -> Landed<D, T> {
        let (is_shared, is_cancelled, has_followers, is_awaited) = self
            .lease
            .update(|state| {
                let flight = state.flight.as_ref()?;
                Some((
                    flight.boarders > 0,
                    flight.is_cancelled,
                    !flight.followers.is_empty(),
                    flight.is_awaited(),
                ))
            })
            .unwrap_or_default();
        // Its cancel may yet fail the transaction, for which no other statement must be blamed.
        let overdue = (has_followers && self.call.timed_out).then(|| self.overdue());
        let mut result = match end {
            Ok(value) => Some(Ok(value)),
            Err(Trouble::Error(error, _)) if is_cancelled && self.was_hit(&error) => {
                self.call = Call::default();
                if let Some(link) = &mut self.link {
                    link.session.end_call();
                }
                None
            }
            Err(trouble) => {
                self.keeps_link = is_awaited && self.frame.is_none() && may_still_answer(&trouble);
                let error = self.look_into(self.statement(), trouble).await;
                self.keeps_link = false;
                Some(Err(error))
            }
        };
        if let Some((frame, error)) = self.frame.as_ref().zip(overdue)
            && frame.failure().is_none()
        {
            frame.fail(&error);
            result = Some(Err(error));
        }
        if !is_shared || matches!(result, Some(Ok(_))) {
            return Landed { result, place: None };
        }
        let may_move = std::mem::take(&mut self.call.may_move);
        let (turn, hold) = self.lease.update(|state| {
            if let Some(flight) = &mut state.flight {
                flight.is_unused = may_move;
            }
            (state.turn, state.holder.unwrap_or(Hold::CLEANUP))
        });
        let place = Place::new(&self.lease, self.frame.clone(), hold, turn, may_move);
        Landed { result, place: Some(place) }
    }

    /// Whether a cancel that was meant for an earlier statement has ended this one.
    fn was_hit(&self, error: &D::Error) -> bool {
        let sqlstate = shielded(|| self.lease.pool.driver.sqlstate(error)).flatten();
        !self.call.timed_out && self.frame.is_none() && sqlstate.as_deref() == Some(CANCELLED)
    }
}

/// Whether the followers' answers can still come after this.
fn may_still_answer<E>(trouble: &Trouble<E>) -> bool {
    use Fault::{Disconnected, IdleTooLong, NotReset, OverLimit};
    !matches!(
        trouble,
        Trouble::Silent | Trouble::Error(_, Disconnected | IdleTooLong | NotReset | OverLimit)
    )
}
