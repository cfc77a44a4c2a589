//! A driver for one address of the cluster. It checks each statement as that runs.

use super::cluster::{Cluster, NodeId, Row};
use crate::chance;
use crate::server::DbError;
use crate::verdict::{ensure, trace};
use scopepool::driver::{
    Effect, Fault, Progress, Replicated, Sessions, Step, Transactional, Usage,
};
use scopepool::{Driver, Session};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const READ_ONLY: &str = "read_only";

#[derive(Clone)]
pub struct Address {
    pub cluster: Cluster,
    /// `None` leads to whichever node is the primary.
    pub node: Option<NodeId>,
    pub refuses_writes: bool,
    /// Each connection has a clone, so its count shows how many are open.
    pub _open: Arc<()>,
}

/// A setting that a scope has made, by its number. Zero while the scope counts on none.
pub type Setting = Arc<AtomicUsize>;

#[derive(Clone, Debug, Default)]
pub struct Statement {
    pub inserts: Option<Row>,
    pub sets: Option<usize>,
    /// Its author is inside `on_replica`.
    pub is_read: bool,
    pub must_see: Vec<Row>,
    /// The setting that it must find, unless its scope has given that up since.
    pub must_find: Option<(Setting, usize)>,
}

pub struct Connection {
    address: Address,
    node: NodeId,
    instance: u64,
    is_declared_read_only: bool,
    settings: Vec<usize>,
    /// For each open level: whether it is read-only, and how many rows came before it.
    levels: Vec<(bool, usize)>,
    uncommitted: Vec<Row>,
    has_written: bool,
}

impl Connection {
    async fn round_trip<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, DbError>,
    ) -> Result<T, DbError> {
        self.travel().await?;
        let result = work(self);
        self.travel().await?;
        result
    }

    async fn travel(&mut self) -> Result<(), DbError> {
        chance::wait(chance::millis(&[0, 0, 0, 1, 3, 20])).await;
        if chance::is_faulty() {
            self.instance = 0;
        }
        if self.is_alive() { Ok(()) } else { Err(DbError::Lost) }
    }

    fn is_alive(&self) -> bool {
        self.address.cluster.nodes().all[self.node].instance == Some(self.instance)
    }

    pub async fn run(&mut self, statement: Statement) -> Result<(), DbError> {
        self.round_trip(|this| this.execute(statement)).await
    }

    fn execute(&mut self, statement: Statement) -> Result<(), DbError> {
        let node = self.node;
        trace!("node {node} runs {statement:?}");
        self.check(&statement);
        let is_standby = node != self.address.cluster.nodes().primary;
        if is_standby && chance::is_faulty() {
            return Err(DbError::Conflict);
        }
        self.address.cluster.nodes().standby_reads += usize::from(is_standby);
        self.settings.extend(statement.sets);
        let Some(row) = statement.inserts else { return Ok(()) };
        let is_read_only = match self.levels.is_empty() {
            true => self.is_declared_read_only,
            false => self.levels.iter().any(|(is_read_only, _)| *is_read_only),
        };
        if is_standby || is_read_only || self.address.refuses_writes {
            return Err(DbError::ReadOnly);
        }
        ensure!(!statement.is_read, "node {node} takes row {row} from inside on_replica");
        self.has_written = true;
        self.uncommitted.push(row);
        self.commit_unless_open();
        Ok(())
    }

    fn check(&self, statement: &Statement) {
        let node = self.node;
        let nodes = self.address.cluster.nodes();
        for &row in statement.must_see.iter().filter(|row| nodes.keeps(**row)) {
            ensure!(nodes.all[node].log.contains(&row), "a read on node {node} misses row {row}");
        }
        if let Some((current, setting)) = &statement.must_find {
            let is_found = current.load(Relaxed) != *setting || self.settings.contains(setting);
            ensure!(is_found, "a statement on node {node} misses setting {setting}");
        }
        let is_routed_right = statement.is_read || self.address.node.is_none();
        ensure!(is_routed_right, "replica {node} gets a statement from outside on_replica");
    }

    fn commit_unless_open(&mut self) {
        if self.levels.is_empty() {
            self.address.cluster.nodes().all[self.node].log.append(&mut self.uncommitted);
        }
    }

    fn take_step(&mut self, step: Step) {
        match step {
            Step::Begin { read_only, .. } | Step::Savepoint { read_only, .. } => {
                self.levels.push((read_only, self.uncommitted.len()));
            }
            Step::Commit => self.levels.clear(),
            Step::Release { depth, .. } => self.levels.truncate(depth - 1),
            Step::Rollback => self.roll_back_to(0),
            Step::RollbackTo { depth, .. } => self.roll_back_to(depth - 1),
            _ => {}
        }
        self.commit_unless_open();
    }

    fn roll_back_to(&mut self, depth: usize) {
        if let Some((_, rows)) = self.levels.get(depth) {
            self.uncommitted.truncate(*rows);
        }
        self.levels.truncate(depth);
    }
}

impl Driver for Address {
    type Connection = Connection;
    type Error = DbError;

    async fn connect(&self) -> Result<Connection, DbError> {
        chance::wait(chance::latency()).await;
        let nodes = self.cluster.nodes();
        let node = self.node.unwrap_or(nodes.primary);
        Ok(Connection {
            address: self.clone(),
            node,
            instance: nodes.all[node].instance.ok_or(DbError::Lost)?,
            is_declared_read_only: false,
            settings: Vec::new(),
            levels: Vec::new(),
            uncommitted: Vec::new(),
            has_written: false,
        })
    }

    fn ping(
        &self,
        connection: &mut Connection,
    ) -> Option<impl Future<Output = Result<(), DbError>>> {
        Some(async move { connection.round_trip(|_| Ok(())).await })
    }

    fn reset(
        &self,
        connection: &mut Connection,
        _: Usage,
    ) -> Option<impl Future<Output = Result<(), DbError>>> {
        Some(async move {
            let reset = connection.round_trip(|it| {
                it.roll_back_to(0);
                it.settings.clear();
                it.is_declared_read_only = false;
                Ok(())
            });
            reset.await
        })
    }

    fn classify(&self, error: &DbError) -> Fault {
        match error {
            DbError::Lost => Fault::Disconnected,
            DbError::Conflict => Fault::Conflict,
            DbError::ReadOnly => Fault::ReadOnly,
            _ => Fault::Other,
        }
    }
}

impl Sessions for Address {
    async fn apply_session(
        &self,
        connection: &mut Connection,
        session: &Session,
        _: Effect,
    ) -> Result<(), DbError> {
        connection.travel().await?;
        connection.is_declared_read_only = session.get(READ_ONLY).is_some();
        Ok(())
    }

    fn read_only_session(&self) -> Option<Session> {
        Some(Session::new().set(READ_ONLY, "on"))
    }
}

impl Replicated for Address {
    async fn progress(&self, connection: &mut Connection) -> Result<Option<Progress>, DbError> {
        connection.round_trip(|it| Ok(Some(self.cluster.nodes().progress(it.node)))).await
    }

    fn make_replica(&mut self) {
        self.refuses_writes = true;
    }

    fn watch_for_writes(&self, connection: &mut Connection) {
        connection.has_written = false;
    }

    fn has_written(&self, connection: &mut Connection) -> bool {
        connection.has_written
    }
}

impl Transactional for Address {
    async fn step(&self, connection: &mut Connection, step: Step) -> Result<(), DbError> {
        let taken = connection.round_trip(|it| {
            it.take_step(step);
            Ok(())
        });
        taken.await
    }
}
