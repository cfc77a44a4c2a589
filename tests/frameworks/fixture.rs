//! A throwaway database, and ways to see which session and transaction some code is in.

use scopepool::sqlite::Sqlite;
use scopepool::{Builder, Error, Pool, Report};
use std::time::Duration;
use tempfile::TempDir;
use tokio::sync::{mpsc, oneshot};

pub type Db = Pool<Sqlite>;

/// Only a broken test waits this long.
const PATIENCE: Duration = Duration::from_secs(90);

pub struct Fixture {
    pub db: Db,
    pub reports: mpsc::UnboundedReceiver<Report>,
    _directory: TempDir,
}

impl Fixture {
    pub async fn new(max_size: usize) -> Self {
        Self::with(|builder| builder.max_size(max_size)).await
    }

    pub async fn with(configure: impl FnOnce(Builder<Sqlite>) -> Builder<Sqlite>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let driver = Sqlite::file(directory.path().join("db")).busy_timeout(PATIENCE / 3);
        let (report, reports) = mpsc::unbounded_channel();
        let builder = Pool::builder(driver)
            .checkout_timeout(PATIENCE / 3)
            .on_report(move |found| drop(report.send(found.clone())));
        let db = configure(builder).build().unwrap();
        db.batch_execute("create table notes (text)").await.unwrap();
        Self { db, reports, _directory: directory }
    }

    /// On a pool of one, this also shows that the connection came back, and without its lock.
    pub async fn assert_rolled_back(&mut self) {
        write(&self.db, "after").await.unwrap();
        assert_eq!(notes(&self.db).await, ["after"]);
        assert_eq!(self.db.status().in_use, 0);
        self.assert_no_report();
    }

    #[track_caller]
    pub fn assert_no_report(&mut self) {
        assert_eq!(self.reports.try_recv().ok().map(|report| report.to_string()), None);
    }
}

pub async fn in_time<F: Future>(test: F) -> F::Output {
    tokio::time::timeout(PATIENCE, test).await.expect("the test hung")
}

pub async fn write(db: &Db, text: &str) -> Result<(), Error> {
    db.execute("insert into notes values (?1)", &[&text]).await.map(drop)
}

pub async fn notes(db: &Db) -> Vec<String> {
    let rows = db.query("select text from notes order by rowid", &[]).await.unwrap();
    rows.iter().map(|row| row.get(0).unwrap()).collect()
}

/// Leaves something that only this session can see, and that is gone once it is given back.
pub async fn mark_session(db: &Db) {
    db.batch_execute("create temp table mark (x)").await.unwrap();
}

pub async fn is_marked(db: &Db) -> bool {
    db.query_opt("select 1 from temp.sqlite_master", &[]).await.unwrap().is_some()
}

/// Work that writes in a transaction and never commits, and an event for when it has written.
pub fn stuck_transaction(
    db: &Db,
) -> (impl Future<Output = ()> + Send + use<>, oneshot::Receiver<()>) {
    let (db, (written, has_written)) = (db.clone(), oneshot::channel());
    let work = async move {
        let body = async {
            write(&db, "uncommitted").await?;
            written.send(()).unwrap();
            std::future::pending::<Result<(), Error>>().await
        };
        db.transaction_with().run_once(body).await.unwrap();
    };
    (work, has_written)
}

pub async fn panic_in_transaction(db: Db) {
    db.transaction::<(), Error, _, _>(|| async {
        write(&db, "uncommitted").await?;
        assert_eq!(notes(&db).await, ["uncommitted"]);
        panic!("the handler fails on purpose")
    })
    .await
    .unwrap();
}

/// Whether the caller is in an elastic scope: a read holds nothing, and state pins its connection.
pub async fn is_elastic(db: Db) -> bool {
    notes(&db).await;
    let holds_nothing = db.status().in_use == 0;
    mark_session(&db).await;
    holds_nothing && is_marked(&db).await
}
