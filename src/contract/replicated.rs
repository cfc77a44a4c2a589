//! What a driver adds to read from replicas.

use super::Sessions;
use crate::base::{Error, ErrorKind};
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// Eight digits, a dash and sixteen more.
const LONGEST: usize = 25;

pub(crate) const NO_WRITES: &str =
    "a write is not allowed inside on_replica, or on a replica's connection. Move it outside";

/// Whether an error on a replica may say only that it is one: "not supported", as for an unlogged
/// table, or "not in the right state", as for a function that recovery rules out.
pub(crate) fn is_beyond_standby(sqlstate: Option<&str>) -> bool {
    matches!(sqlstate, Some("0A000" | "55000"))
}

/// A driver whose pools have [`replica`](crate::Builder::replica) and
/// [`position`](crate::Pool::position).
#[expect(unused_variables, reason = "the defaults name their parameters for the docs")]
pub trait Replicated: Sessions {
    /// Asks the server how far it has come in the primary's log, in one round trip. `None` if its
    /// answer says nothing.
    fn progress(
        &self,
        connection: &mut Self::Connection,
    ) -> impl Future<Output = Result<Option<Progress>, Self::Error>> + Send;

    /// Says, before its first connect, that this driver's server is one of a pool's replicas. Its
    /// connections should refuse writes even after a promotion.
    fn make_replica(&mut self) {}

    /// Has the server say whether the calls from now on write. It must do no I/O. The pool calls it
    /// on a primary that has replicas, for statements whose writes are [`Writes::Unlikely`].
    fn watch_for_writes(&self, connection: &mut Self::Connection) {}

    /// Ends that watch, without I/O. `false` only if the server has said that no call wrote.
    fn has_written(&self, connection: &mut Self::Connection) -> bool {
        true
    }
}

/// A place in the primary's log, from [`Pool::position`](crate::Pool::position).
///
/// It displays as at most 25 characters that need no escaping in a cookie, a header or a URL, and
/// parses back from them.
///
/// ```
/// let position: scopepool::Position = "1-16B3748".parse()?;
/// assert_eq!(position.to_string(), "1-16B3748");
/// # Ok::<_, scopepool::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    pub(crate) timeline: u32,
    pub(crate) offset: u64,
}

impl Position {
    /// For authors of drivers. A promotion starts a higher `timeline`, whose offsets go on from
    /// those of the one that it left.
    pub fn new(timeline: u32, offset: u64) -> Self {
        Self { timeline, offset }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}-{:X}", self.timeline, self.offset)
    }
}

/// White space around it is ignored. Anything else is a [`Config`](ErrorKind::Config) error.
impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = |(timeline, offset)| {
            let timeline = u32::from_str_radix(timeline, 16).ok()?;
            Some(Self::new(timeline, u64::from_str_radix(offset, 16).ok()?))
        };
        let text = text.trim();
        let parts = text.split_once('-').filter(|_| text.len() <= LONGEST && !text.contains('+'));
        parts.and_then(parse).ok_or_else(|| {
            let shown = String::from_iter(text.chars().take(LONGEST + 1));
            let fix = "Pass on the text of Pool::position(), such as \"1-16B3748\"";
            Error::new(ErrorKind::Config, format!("the position {shown:?} is malformed. {fix}"))
        })
    }
}

/// How far a server has come, from [`Replicated::progress`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// A standby has replayed everything up to here. A primary has committed nothing beyond it.
    pub position: Position,
    /// How far a primary's log is ready to be sent. Lag is measured against this.
    pub sendable: Position,
    /// Whether it replays another's log, and refuses writes.
    pub is_standby: bool,
    /// How old a standby's data is at most, if it is behind at all.
    pub age: Duration,
    /// The same for a primary and its replicas, and for no other server.
    pub cluster: u64,
    /// Tells this server from the others, and from itself before a restart.
    pub instance: u64,
}

impl Progress {
    /// A primary's, of which only the position is known so far.
    pub fn new(position: Position) -> Self {
        let sendable = position;
        let age = Duration::ZERO;
        Self { position, sendable, is_standby: false, age, cluster: 0, instance: 0 }
    }
}

/// Whether a statement writes, for [`Operation::mark_writes`](crate::driver::Operation::mark_writes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Writes {
    /// It cannot write.
    No,
    /// Its text shows no write, but a view or a function may hide one. It is like
    /// [`Perhaps`](Self::Perhaps), unless the driver [finds out](Replicated::has_written) that there was none.
    Unlikely,
    /// Its scope's later reads wait for it to be replayed. Inside
    /// [`on_replica`](crate::Pool::on_replica), the server is asked to refuse any write.
    Perhaps,
    /// The same, but inside `on_replica` it is refused unsent.
    Yes,
}
