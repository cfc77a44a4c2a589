//! A model of a database server, which also checks each statement that reaches it.

use crate::verdict::ensure;
use scopepool::driver::Step;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

pub type SessionId = usize;
pub type OwnerId = usize;
pub type Row = usize;
/// The value of each of two settings that can be declared.
pub type Declared = [Option<u8>; 2];
pub const SETTINGS: [&str; 2] = ["tenant", "role"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DbError {
    Failed,
    NoRows,
    Cancelled,
    Conflict,
    ReadOnly,
    Lost,
    WrongPassword,
    /// A proxy has given up, and sounds like a server that refuses.
    GaveUp,
    /// The driver doubts a success that followed a cancel.
    Unconfirmed,
    NotReset,
}

impl fmt::Display for DbError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl std::error::Error for DbError {}

pub type Reply = Result<Option<i64>, DbError>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Insert,
    /// An insert that also changes a setting of the session.
    InsertAndSet,
    SelectNothing,
    RawBegin,
}

/// A user's statement, labelled with where its author believes that it runs.
#[derive(Clone, Copy, Debug)]
pub struct Statement {
    pub verb: Verb,
    pub row: Row,
    pub owner: OwnerId,
    /// The outermost transaction.
    pub transaction: Option<usize>,
    pub declared: Declared,
    /// It was asked for after its elastic scope had left state, and so must run on that session.
    pub is_pinned: bool,
    /// It is a call on the pool that keeps nothing open.
    pub is_lone: bool,
}

#[derive(Clone, Debug)]
pub enum Request {
    Statement(Statement),
    Step(Step),
    Declare(Declared),
    Ping,
    Reset,
    SetUp,
    CreateLedger,
    PruneLedger,
    InsertToken { token: String, committed: i64 },
    SelectToken(String),
}

#[derive(Clone, Debug)]
enum Change {
    Row(Row),
    Token(String, i64),
}

#[derive(Default)]
struct Transaction {
    label: Option<usize>,
    changes: Vec<Change>,
    /// Each one's name, and how many changes came before it.
    savepoints: Vec<(usize, usize)>,
    is_aborted: bool,
}

#[derive(Default)]
struct Session {
    transaction: Option<Transaction>,
    setting: Option<OwnerId>,
    declared: Declared,
    is_set_up: bool,
    /// In the order in which they had it.
    owners: Vec<OwnerId>,
}

#[derive(Default)]
pub struct Owner {
    /// It is a scope that has neither ended nor given its connection back.
    pub is_holding: bool,
    /// It holds only a session that it has left state in, and may use any other meanwhile.
    pub is_elastic: bool,
    pub has_detached: bool,
    /// It has taken a guard or opened a stream before it had state, so it may have second checkouts. State that
    /// is left through a handle or a stream may then stay with that.
    pub may_ask_twice: bool,
    pub state_in: Option<SessionId>,
}

impl Owner {
    fn may_roam(&self) -> bool {
        self.is_elastic || self.may_ask_twice
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Rules {
    /// As in PostgreSQL, where COMMIT then rolls back and reports success.
    pub errors_abort: bool,
    pub expects_reset: bool,
    pub expects_set_up: bool,
    /// A cancel may end a commit's wait for it, and the commit then reports success.
    pub has_standby: bool,
}

#[derive(Default)]
pub struct Server {
    pub rules: Rules,
    pub rows: BTreeSet<Row>,
    /// Committed rows that the standby has not confirmed. It confirms them with any later commit.
    pub unconfirmed: BTreeSet<Row>,
    pub owners: Vec<Owner>,
    /// From then on, a scope may have lost its connection without knowing.
    pub has_reaper_struck: bool,
    sessions: BTreeMap<SessionId, Session>,
    ledger: Option<BTreeMap<String, i64>>,
}

impl Server {
    pub fn new(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }

    pub fn new_owner(&mut self, is_holding: bool) -> OwnerId {
        self.owners.push(Owner { is_holding, ..Owner::default() });
        self.owners.len() - 1
    }

    pub fn end_session(&mut self, id: SessionId) {
        self.sessions.remove(&id);
    }

    pub fn in_transaction(&self, id: SessionId) -> bool {
        self.sessions.get(&id).is_some_and(|session| session.transaction.is_some())
    }

    pub fn declared(&self, id: SessionId) -> Declared {
        self.sessions.get(&id).map(|session| session.declared).unwrap_or_default()
    }

    /// Whether its latest owner has changed a setting outside a transaction, which the pool knows.
    pub fn has_lasting_state(&self, id: SessionId) -> bool {
        let setter = self.sessions.get(&id).and_then(|session| session.setting);
        setter.is_some_and(|owner| self.owners[owner].state_in == Some(id))
    }

    /// Whether the request must wait for another session's uncommitted key.
    pub fn is_blocked(&self, request: &Request) -> bool {
        let Request::InsertToken { token, .. } = request else { return false };
        let open = self.sessions.values().filter_map(|session| session.transaction.as_ref());
        open.flat_map(|transaction| &transaction.changes)
            .any(|change| matches!(change, Change::Token(held, _) if held == token))
    }

    /// Checks, as a statement is sent, that its owner has this session and no other.
    pub fn check_owner(&mut self, id: SessionId, statement: Statement) {
        let (session, owner) = (self.sessions.entry(id).or_default(), statement.owner);
        if session.owners.last() != Some(&owner) {
            let holds = |it: &Owner| it.is_holding && (!it.may_roam() || it.state_in == Some(id));
            let is_taken = session.owners.last().is_some_and(|&last| holds(&self.owners[last]));
            let is_back = session.owners.contains(&owner) && !self.owners[owner].may_roam();
            ensure!(
                !is_back && (!is_taken || self.has_reaper_struck),
                "session {id} has two owners: {statement:?} came after {:?}",
                session.owners
            );
            session.owners.push(owner);
        }
        let owner = &self.owners[owner];
        let may_be_elsewhere = owner.has_detached
            || (owner.may_roam() && !statement.is_pinned)
            || (owner.may_ask_twice && !statement.is_lone);
        ensure!(
            may_be_elsewhere || owner.state_in.is_none_or(|home| home == id),
            "{statement:?} silently lost its session's state"
        );
    }

    /// Checks, as a statement runs, that it finds the state and the transaction that it expects.
    pub fn check_session(&mut self, id: SessionId, statement: Statement) {
        let (session, owner) = (self.sessions.entry(id).or_default(), statement.owner);
        ensure!(
            !self.rules.expects_reset || session.setting.is_none_or(|setter| setter == owner),
            "{statement:?} sees another owner's setting"
        );
        let found = session.declared;
        ensure!(found == statement.declared, "{statement:?} runs in the session {found:?}");
        ensure!(session.is_set_up || !self.rules.expects_set_up, "{statement:?} misses on_connect");
        match (&mut session.transaction, statement.transaction) {
            (Some(open), Some(meant)) => ensure!(
                *open.label.get_or_insert(meant) == meant,
                "{statement:?} runs in another's transaction"
            ),
            (open, meant) => ensure!(
                open.is_none() && meant.is_none(),
                "{statement:?} runs on the wrong side of a transaction's bounds"
            ),
        }
    }

    pub fn execute(&mut self, id: SessionId, request: &Request) -> Reply {
        self.apply(id, request).map_err(|error| self.fail(id, request, error))
    }

    /// Whether the request would commit something, and so wait for the standby.
    pub fn waits_for_standby(&self, id: SessionId, request: &Request) -> bool {
        let commits = match request {
            Request::Step(step) => *step == Step::Commit,
            Request::Statement(_) | Request::InsertToken { .. } => !self.in_transaction(id),
            _ => false,
        };
        commits && self.rules.has_standby
    }

    /// Commits, and does not wait.
    pub fn execute_unconfirmed(&mut self, id: SessionId, request: &Request) -> Reply {
        let (before, mut unconfirmed) = (self.rows.clone(), self.unconfirmed.clone());
        let reply = self.execute(id, request);
        unconfirmed.extend(self.rows.difference(&before));
        self.unconfirmed = unconfirmed;
        reply
    }

    /// Does what the error does to the transaction, and returns it.
    pub fn fail(&mut self, id: SessionId, request: &Request, error: DbError) -> DbError {
        let transaction = &mut self.sessions.entry(id).or_default().transaction;
        let is_commit = matches!(request, Request::Step(Step::Commit));
        if is_commit || (error == DbError::Conflict && !self.rules.errors_abort) {
            *transaction = None;
        } else if let Some(open) = transaction {
            open.is_aborted |= self.rules.errors_abort && error != DbError::NoRows;
        }
        error
    }

    fn apply(&mut self, id: SessionId, request: &Request) -> Reply {
        let session = self.sessions.entry(id).or_default();
        let is_aborted = session.transaction.as_ref().is_some_and(|open| open.is_aborted);
        let is_the_pools = !matches!(
            request,
            Request::Statement(_)
                | Request::Step(_)
                | Request::Declare(_)
                | Request::Ping
                | Request::Reset
        );
        let found = session.declared;
        ensure!(!is_the_pools || found == [None; 2], "{request:?} runs in the session {found:?}");
        match request {
            Request::Ping => {}
            Request::Reset => {
                session.declared = Declared::default();
                (session.transaction, session.setting, session.is_set_up) = (None, None, false);
            }
            Request::Step(Step::Rollback) => session.transaction = None,
            Request::Step(Step::Commit) => {
                let open = session.transaction.take().filter(|open| !open.is_aborted);
                open.into_iter().flat_map(|open| open.changes).for_each(|it| self.commit(it));
            }
            Request::Step(Step::RollbackTo { depth, .. }) => {
                let open = session.transaction.as_mut().ok_or(DbError::Failed)?;
                let kept = open.end_savepoint(*depth)?;
                open.changes.truncate(kept);
                open.is_aborted = false;
            }
            _ if is_aborted => return Err(DbError::Failed),
            Request::Step(Step::Begin { .. }) => {
                let earlier = session.transaction.replace(Transaction::default());
                ensure!(earlier.is_none(), "session {id} begins inside an open transaction");
            }
            Request::Step(step) => {
                let open = session.transaction.as_mut().ok_or(DbError::Failed)?;
                match *step {
                    Step::Savepoint { depth, .. } => {
                        open.savepoints.push((depth, open.changes.len()));
                    }
                    Step::Release { depth, .. } => _ = open.end_savepoint(depth)?,
                    _ => {}
                }
            }
            Request::Declare(declared) => session.declared = *declared,
            Request::SetUp => session.is_set_up = true,
            Request::Statement(statement) => match statement.verb {
                Verb::SelectNothing => return Err(DbError::NoRows),
                Verb::RawBegin => session.transaction = Some(Transaction::default()),
                Verb::Insert => self.change(id, Change::Row(statement.row)),
                Verb::InsertAndSet => {
                    session.setting = Some(statement.owner);
                    let owner = &mut self.owners[statement.owner];
                    if session.transaction.is_none() && (statement.is_lone || !owner.may_ask_twice)
                    {
                        owner.state_in = Some(id);
                    }
                    self.change(id, Change::Row(statement.row));
                }
            },
            Request::CreateLedger => _ = self.ledger.get_or_insert_default(),
            Request::PruneLedger => _ = self.ledger()?,
            Request::SelectToken(token) => return Ok(self.ledger()?.get(token).copied()),
            Request::InsertToken { token, committed } => {
                if self.ledger()?.contains_key(token) {
                    return Err(DbError::Failed);
                }
                self.change(id, Change::Token(token.clone(), *committed));
            }
        }
        Ok(None)
    }

    fn ledger(&self) -> Result<&BTreeMap<String, i64>, DbError> {
        self.ledger.as_ref().ok_or(DbError::Failed)
    }

    fn change(&mut self, id: SessionId, change: Change) {
        match &mut self.sessions.entry(id).or_default().transaction {
            Some(open) => open.changes.push(change),
            None => self.commit(change),
        }
    }

    fn commit(&mut self, change: Change) {
        self.unconfirmed.clear();
        match change {
            Change::Row(row) => ensure!(self.rows.insert(row), "row {row} is committed twice"),
            Change::Token(token, committed) => {
                self.ledger.get_or_insert_default().insert(token, committed);
            }
        }
    }
}

impl Transaction {
    /// Returns how many changes came before it.
    fn end_savepoint(&mut self, name: usize) -> Result<usize, DbError> {
        let index = self.savepoints.iter().rposition(|(open, _)| *open == name);
        let index = index.ok_or(DbError::Failed)?;
        Ok(self.savepoints.split_off(index)[0].1)
    }
}
