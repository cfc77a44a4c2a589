//! What passes between a client library and the server, and what the pool adds to it.
//!
//! A deferred reset, a declared session and deferred transaction steps form the *front* of the
//! client's next request. They go before it with no Sync between, so the server skips the request if
//! one of them fails. Its answers are kept from the client. Later requests are held back until those have
//! come, unless they follow in a flight (`flight.rs`). A front that has failed goes before the next request
//! again, so no request ever runs without it.
//!
//! The wire reads the text of every request, so what holds for the driver's own statements holds
//! under `lock()` and `run` too.
//!
//! [`Wire`] is a plain state machine, and [`Tap`] does its I/O.
//!
//! # The front
//!
//! ```text
//!  BEGIN  RESET ALL .. END    set_config ..  DISCARD PLANS  BEGIN  END    BEGIN  SAVEPOINT    Bind  Execute  Sync
//!  └───── the reset ─────┘    └──────────── the settings ────────────┘    └── the steps ─┘    └── the carrier ──┘
//! ```
//!
//! - **The reset has a transaction of its own**, or a failing request, its *carrier*, would undo it.
//! - **Settings are committed by themselves**, with the BEGIN last, so that one that fails leaves no
//!   transaction open. Inside a transaction they follow the steps, and go as SET commands if a query
//!   would take the snapshot too soon. While a rollback could undo them, a request waits for the
//!   answers before it.
//! - **Behind a pooler they are local**, and a lone carrier gets a BEGIN in front and an END behind.
//!   The client hears only the last ReadyForQuery, and so also of a commit that fails.
//! - **A reset that failed ends the connection.**
//! - **"Not run" needs a ReadyForQuery.** A proxy that gives up sends an error too, while the carrier
//!   runs on.
//! - **The status is the server's.** Before a step, the driver waits for the answers that are due.
//!   After `lock()` or `run` it also has the I/O task empty the client's queue, or BEGIN could go
//!   before a request that the guard left there.
//! - **The connection's task keeps the time**, so a reset is sent alone after 40 to 60 ms whether its
//!   connection is idle, granted or lent.
//! - **A deferred reset leaves out two things that it can rule out.** The server reports a change of
//!   the session's user. And the wire sees a `PREPARE`.
//!
//! # What it reads
//!
//! It looks the names in a request up in the driver's copy of the catalog (`rules/catalog.rs`). That
//! says what each function's source does, and which triggers, views and the like lead to it.
//!
//! | It finds | It does |
//! |---|---|
//! | State that would stay behind a pooler, or a change to a declared setting | Sends a syntax error in the request's place, which quotes the reason (`text.rs`) |
//! | Code that may change a setting without naming it | Has the server check the declared values in front of the next request |
//! | Other settings than the server's plans were made under | Discards those, or between two tenants has the server show that no function could be folded into one. A setting that an owner changes stands as a number (`own_settings.rs`) |
//! | DDL | Starts a new *generation* of the schema, as every 30 s do. Caches and the catalog hold for one |
//! | A named statement, behind a pooler | Parses it again, unnamed, in front of each Bind (`statements.rs`) |
//! | A tag or an idle status that ends the pool's transaction | Fails that, as rolled back or as unknown (`watch.rs`) |

mod flight;
mod framer;
mod front;
#[cfg_attr(not(feature = "sqlx"), allow(dead_code))]
mod guest;
mod heard;
mod own_settings;
mod pulse;
mod raw_state;
mod receive;
#[cfg_attr(not(feature = "sqlx"), allow(dead_code))]
mod relay;
mod script;
mod send;
mod statements;
mod tap;
#[cfg(test)]
mod tests;
mod text;
mod watch;
mod witness;

pub(crate) use heard::{Heard, Status};
pub(super) use tap::Tap;
pub(super) use text::OWN;
pub(super) use watch::Watch;
#[cfg(feature = "sqlx")]
pub(super) use {
    guest::{ECHO, ECHOED_ROWS, Guest, Nesting},
    relay::{Relay, Socket},
    script::reply,
};

use crate::driver::Usage;
use crate::drivers::declared::Declared;
use crate::drivers::pg::rules::{Schema, ServerError, Unsent, shorten};
use crate::drivers::sql::Traits;
use bytes::BytesMut;
use framer::Framer;
use front::{Front, PlanKey};
use own_settings::OwnSettings;
use parking_lot::Mutex;
use postgres_protocol::message::frontend;
use receive::Incoming;
use script::Script;
use send::Progress;
use statements::Statements;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

/// How long a deferred reset waits for a request to carry it. The pool promises 100 ms.
const CARRIED_WITHIN: Duration = Duration::from_millis(60);

pub(super) type SharedWire = Arc<Mutex<Wire>>;

/// A proxy that may give each transaction any backend.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pooler {
    /// It was noticed at the login, and may as well keep one backend for the whole session.
    Unknown,
    Transaction,
}

#[derive(Default)]
pub(crate) struct Wire {
    pub(super) heard: Arc<Heard>,
    /// Until then the client's messages have no tags.
    is_logged_in: bool,
    /// What to add to the StartupMessage.
    pub(super) startup: Vec<u8>,
    /// Until then the requests are the driver's own, and get no front.
    is_set_up: bool,
    outgoing: Framer,
    incoming: Incoming,
    /// What is ready for the socket.
    out: BytesMut,
    progress: Progress,
    /// The start of the body of the client's current message, until it is passed on.
    head: Vec<u8>,
    /// How many requests have had their ReadyForQuery.
    answered: u64,
    /// The requests that have had no ReadyForQuery yet, oldest first.
    awaited: VecDeque<Request>,
    /// The last of them has yet to end.
    is_mid_request: bool,
    /// The tag of the client's last message, if that ended the data of a COPY. The Sync after it
    /// ends no request, if one was sent as the COPY began.
    copy_end: Option<u8>,
    /// The request that is being sent needs [`script::commit`] behind it.
    owes_commit: bool,
    /// It is the driver's `copy_in`, whose Sync comes only after the client has had an answer.
    is_in_copy: bool,
    /// The socket takes no more for now.
    is_blocked: bool,
    writer: Option<Waker>,
    pub(super) guest: Option<guest::Guest>,
    /// The guest's, until the tap takes it over.
    pub(super) relay: Option<Box<relay::Relay>>,

    /// `None` unless a rehearsal has shown that the reset works.
    script: Option<Script>,
    reset: Reset,
    front: Option<Front>,
    pub(super) flight: flight::Flight,
    /// A step stays here until the server has confirmed it.
    pub(super) steps: Unsent,
    /// Why a step failed, until a rollback has made up for that.
    pub(super) refusal: Option<ServerError>,
    pub(super) declared: Declared,
    /// Code that no text shows may have changed a declared setting.
    is_session_suspect: bool,
    pub(super) pooler: Option<Pooler>,
    /// It serves the reads of a pool whose primary is another server.
    pub(super) is_replica: bool,
    pub(super) watch: Watch,
    /// The client's next request is a rollback of the pool's, which needs no session.
    pub(super) is_rollback_next: bool,
    /// Replies may be miscounted from now on, so no other owner should get the connection.
    pub(super) is_spent: bool,
    /// The server has named the session's user since the last reset, as it does at a change.
    has_new_user: bool,
    /// The owner's requests are all answered, and what runs now is the pool's own.
    pub(super) is_resetting: bool,
    /// Something has run since the last reset.
    pub(super) is_used: bool,
    /// The next request that executes anything is the client's `copy_in`.
    pub(super) is_copy_next: bool,
    pub(super) witness: witness::Witness,

    pub(super) schema: Arc<Schema>,
    pub(super) statements: Statements,
    own_settings: OwnSettings,
    /// Stands for the settings and the schema under which the server made the plans that it keeps.
    planned_under: Option<PlanKey>,
    /// The client's next request is a statement that the driver sends again if it is asked to.
    pub(super) may_ask_again: bool,
    /// Its requests are not the driver's own statements.
    pub(super) is_exposed: bool,
    /// All that the owner's texts may have done.
    left: Traits,
    raw_state: raw_state::RawState,
    /// How many texts have surely left state, of any owner.
    pub(super) state_changes: u64,
    pub(super) pulse: pulse::Pulse,
    /// The open transaction has changed the schema, which others see only at its commit.
    is_defining: bool,
    /// Behind a pooler: the open transaction has had the backend forget other clients' sequence values.
    has_own_sequences: bool,
    /// `client_min_messages` may hold warnings back, or does so after each reset.
    may_be_quiet: bool,
    pub(super) is_quiet_by_default: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Request {
    /// One of the client's that runs nothing: a ping, or the closing of a statement.
    Passive,
    Active,
    /// An active one behind a front that has yet to be answered. A simple query has no Sync, which
    /// would end the skipping.
    Carrier {
        is_simple: bool,
    },
    /// One with the wire's commit behind it. Its own ReadyForQuery is kept back.
    Uncommitted,
    /// That commit, whose error and ReadyForQuery the client takes for the request's.
    Committing,
    /// The rest are the wire's own, and the client hears nothing of them.
    Reset,
    /// One whose answer tells nothing more, such as a reset that has been confirmed.
    Own,
    Rehearsal,
}

#[derive(Default)]
enum Reset {
    #[default]
    Done,
    Owed {
        waited: Duration,
        timeout: Duration,
    },
    /// Only one that travels alone has a deadline. The other shares its carrier's.
    Sent {
        time_left: Option<Duration>,
    },
    /// The server's error, unless no answer came in time.
    Failed(Option<ServerError>),
}

impl Wire {
    /// Prepares the reset, and tries it. It can be deferred only if that works.
    pub(super) fn rehearse(&mut self, reset: &[String]) -> io::Result<()> {
        if self.pooler.is_some() {
            return Ok(());
        }
        let mut rehearsal = BytesMut::new();
        // A server that has named the user at the login will also say if that changes.
        self.script = Some(Script::new(shorten(reset, self.has_new_user), &mut rehearsal)?);
        self.out.extend_from_slice(&rehearsal);
        self.awaited.extend([Request::Rehearsal; 2]);
        Ok(())
    }

    /// Has the session reset before anything more runs in it. `false` if that cannot be promised.
    pub(super) fn defer_reset(&mut self, timeout: Duration) -> bool {
        // A call ends at its error, a little before its ReadyForQuery.
        let is_over = self.unanswered() == 0 || (self.unanswered() == 1 && self.has_just_failed());
        let is_idle = self.heard.status() == Status::Idle && self.steps.0.is_empty();
        let is_enough = match self.pooler {
            Some(_) => !self.needs_reset(),
            None => {
                self.script.is_some() && !self.has_new_user && !self.left.contains(Traits::PREPARES)
            }
        };
        if !is_over || !is_idle || !is_enough || self.heard.is_ended() || self.is_guest_copying() {
            return false;
        }
        self.forget_owner();
        if std::mem::take(&mut self.is_used) && self.pooler.is_none() {
            self.reset = Reset::Owed { waited: Duration::ZERO, timeout };
        }
        true
    }

    /// Behind a pooler the session may be anybody's, so it is reset only if it could have been
    /// left with something, and could be ours.
    pub(super) fn needs_reset(&self) -> bool {
        self.pooler.is_none_or(|pooler| pooler == Pooler::Unknown && self.may_have_state())
    }

    pub(super) fn may_have_state(&self) -> bool {
        self.left.contains(Traits::STATE)
    }

    /// Code in a string that is built at run time may have prepared a statement unseen.
    pub(super) fn may_have_prepared(&self, usage: Usage) -> bool {
        let is_unseen = !usage.is_plain() && self.may_have_state();
        self.pooler.is_none() && (is_unseen || self.left.contains(Traits::PREPARES))
    }

    pub(super) fn has_script(&self) -> bool {
        self.script.is_some()
    }

    /// Stands for what names and literals mean now. It is zero as after the login.
    pub(super) fn meaning(&self) -> u64 {
        self.declared.meaning() ^ self.own_settings.meaning
    }

    /// The session is about to be reset.
    pub(super) fn forget_owner(&mut self) {
        (self.declared, self.left, self.is_session_suspect) = Default::default();
        (self.raw_state, self.pulse.latest) = Default::default();
        self.own_settings.note_reset();
        self.may_ask_again = false;
        self.may_be_quiet = self.is_quiet_by_default;
    }

    /// The session is as it was after the login.
    pub(super) fn mark_clean(&mut self) {
        self.forget_owner();
        self.is_used = false;
        self.has_new_user = false;
        self.is_resetting = false;
        if !std::mem::replace(&mut self.is_set_up, true) {
            self.note_no_plans();
        }
    }

    /// Whether [`tick`](Self::tick) has anything to wait for.
    pub(super) fn needs_ticks(&self) -> bool {
        matches!(self.reset, Reset::Owed { .. } | Reset::Sent { time_left: Some(_) })
    }

    /// Sends a reset that no request has come to carry, and gives up on one that is not answered.
    pub(super) fn tick(&mut self, elapsed: Duration) {
        let is_between_requests = self.is_between_requests();
        match &mut self.reset {
            Reset::Owed { waited, timeout } => {
                *waited += elapsed;
                if *waited >= CARRIED_WITHIN && is_between_requests {
                    let time_left = Some(*timeout);
                    self.send_reset(time_left);
                    frontend::sync(&mut self.out);
                    self.awaited.push_back(Request::Reset);
                }
            }
            Reset::Sent { time_left: Some(time_left) } => {
                *time_left = time_left.saturating_sub(elapsed);
                if time_left.is_zero() {
                    self.fail_reset(None);
                }
            }
            _ => {}
        }
    }

    fn is_between_requests(&self) -> bool {
        !self.is_mid_request && self.outgoing.is_between_messages() && !self.is_held()
    }

    fn send_reset(&mut self, time_left: Option<Duration>) {
        let Some(script) = &self.script else { return self.fail_reset(None) };
        self.out.extend_from_slice(&script.reset);
        self.reset = Reset::Sent { time_left };
        self.front = Some(Front::for_reset(script.statements));
    }

    fn fail_reset(&mut self, error: Option<ServerError>) {
        self.reset = Reset::Failed(error);
        self.heard.end();
    }

    /// If a reset has failed: the server's error, unless no answer came in time.
    pub(super) fn reset_failure(&self) -> Option<Option<ServerError>> {
        if let Reset::Failed(error) = &self.reset { Some(error.clone()) } else { None }
    }

    /// How many requests that can change the transaction's status are under way.
    pub(super) fn unanswered(&self) -> usize {
        use Request::{Active, Carrier, Committing, Uncommitted};
        let counts =
            |it: &&Request| matches!(it, Active | Carrier { .. } | Uncommitted | Committing);
        self.awaited.iter().filter(counts).count()
    }

    /// Whether the client has been given the answer to each of them.
    pub(super) fn is_quiet(&self) -> bool {
        self.unanswered() == 0 && !self.is_guest_copying()
    }

    /// Whether the client may have requests that the wire has not seen, for want of room.
    pub(super) fn is_holding_back(&self) -> bool {
        self.is_blocked || self.is_held()
    }

    fn check(&self) -> io::Result<()> {
        match self.reset {
            Reset::Failed(_) => Err(io::Error::other("the session could not be reset")),
            _ => Ok(()),
        }
    }
}
