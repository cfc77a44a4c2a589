//! Where a database is, and how a connection to it is opened. Everything here blocks.

use super::url::holds_password;
use super::writers::Writers;
use parking_lot::Mutex;
use rusqlite::{Connection, MAIN_DB};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

const CACHED_STATEMENTS: usize = 256;

#[derive(Clone)]
pub(super) struct Database {
    path: PathBuf,
    /// For a database in memory: a connection that keeps it alive while the pool has none.
    anchor: Option<Arc<Mutex<Option<Connection>>>>,
    pub(super) busy_timeout: Duration,
    pub(super) wal: bool,
    pub(super) writers: Arc<Writers>,
}

impl Database {
    /// Takes a path, or whatever else SQLite reads as the name of a database.
    pub(super) fn named(name: &Path) -> Self {
        let uri = name.to_str().and_then(|name| name.strip_prefix("file:"));
        let (path, query) = uri.map_or(("", ""), |uri| uri.split_once('?').unwrap_or((uri, "")));
        let has = |parameter| query.split('&').any(|given| given == parameter);
        let is_temporary = name == Path::new("") || (uri.is_some() && path.is_empty());
        let is_in_memory = name == Path::new(":memory:")
            || path == ":memory:"
            || has("mode=memory")
            || has("vfs=memdb");
        let is_shared = has("cache=shared") || (has("vfs=memdb") && path.starts_with('/'));
        if is_temporary || (is_in_memory && !is_shared) {
            // SQLite would give each connection a database of its own.
            return Self::memory();
        }
        Self { anchor: is_in_memory.then(Arc::default), ..Self::file(name) }
    }

    fn file(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            anchor: None,
            busy_timeout: Duration::from_secs(5),
            wal: true,
            writers: Arc::default(),
        }
    }

    /// The memdb VFS shares by name with ordinary locks. A shared cache ignores the busy timeout.
    pub(super) fn memory() -> Self {
        let uri = format!("file:/scopepool-{}?vfs=memdb", uuid::Uuid::new_v4());
        Self { anchor: Some(Arc::default()), ..Self::file(Path::new(&uri)) }
    }

    pub(super) fn open(&self) -> rusqlite::Result<Connection> {
        self.replace(None)
    }

    /// The path, unless it may hold a password.
    fn shown_path(&self) -> Option<&Path> {
        Some(&*self.path).filter(|path| !holds_password(&path.to_string_lossy()))
    }

    fn connect(&self) -> rusqlite::Result<Connection> {
        Connection::open(&self.path).map_err(|error| match (error, self.shown_path()) {
            // Its words repeat the path.
            (rusqlite::Error::SqliteFailure(code, _), None) => {
                rusqlite::Error::SqliteFailure(code, None)
            }
            (error, _) => error,
        })
    }

    /// Opens a connection in place of `old`, which must have no transaction open.
    pub(super) fn replace(&self, old: Option<Connection>) -> rusqlite::Result<Connection> {
        if let Some(anchor) = &self.anchor
            && let empty @ None = &mut *anchor.lock()
        {
            *empty = Some(self.connect()?);
        }
        let new = self.connect()?;
        if old.is_some() {
            // Reading first keeps the old one from being the last, whose close rewrites the file.
            new.busy_timeout(Duration::ZERO)?;
            drop(new.pragma_query(None, "schema_version", |_| Ok(())));
        }
        drop(old);
        new.busy_timeout(self.busy_timeout)?;
        new.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
        if self.wal && self.anchor.is_none() && !new.is_readonly(MAIN_DB)? {
            new.pragma_update(None, "journal_mode", "WAL")?;
        }
        Ok(new)
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Database")
            .field("path", &self.shown_path())
            .field("busy_timeout", &self.busy_timeout)
            .field("wal", &self.wal)
            .finish_non_exhaustive()
    }
}
