//! What a driver tells of replication.

use crate::{Error, ErrorKind};
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// Eight digits, a dash and sixteen more.
const LONGEST: usize = 25;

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

/// How far a server has come, from [`Driver::progress`](super::Driver::progress).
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
        let (sendable, age) = (position, Duration::ZERO);
        Self { position, sendable, is_standby: false, age, cluster: 0, instance: 0 }
    }
}

/// Whether a statement writes, for [`Operation::mark_writes`](super::Operation::mark_writes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Writes {
    /// It cannot write.
    No,
    /// Its text shows no write, but a view or a function may hide one. It is like
    /// [`Perhaps`](Self::Perhaps), unless the driver [finds out](super::Driver::has_written) that there was none.
    Unlikely,
    /// Its scope's later reads wait for it to be replayed. Inside
    /// [`on_replica`](crate::Pool::on_replica), the server is asked to refuse any write.
    Perhaps,
    /// The same, but inside `on_replica` it is refused unsent.
    Yes,
}
