//! A workload of transfers with unique ids, and the audit that follows it.

use super::sql::{integer, run};
use scopepool::driver::SqlDriver;
use scopepool::{Error, ErrorKind, Pool};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::JoinSet;

const TASKS: u64 = 32;
const ACCOUNTS: u64 = 500;
const OPENING_BALANCE: u64 = 1000;
/// Bounds the load if a test never stops it.
const MOST_TRANSFERS: i64 = 2_000_000;

/// Creates the tables afresh. `transfers.id` is not unique, so that a doubled transfer would show.
pub async fn create_tables<D: SqlDriver>(pool: &Pool<D>) {
    let accounts: Vec<_> = (0..ACCOUNTS).map(|id| format!("({id}, {OPENING_BALANCE})")).collect();
    for sql in [
        "DROP TABLE IF EXISTS accounts",
        "DROP TABLE IF EXISTS transfers",
        "CREATE TABLE accounts (id BIGINT PRIMARY KEY, cents BIGINT NOT NULL)",
        "CREATE TABLE transfers (attempt BIGINT PRIMARY KEY, id BIGINT NOT NULL, cents BIGINT NOT NULL)",
        &format!("INSERT INTO accounts VALUES {}", accounts.join(", ")),
    ] {
        run(pool, sql).await.unwrap();
    }
}

#[derive(Default)]
struct Book {
    last_number: AtomicI64,
    is_stopped: AtomicBool,
    acknowledged: watch::Sender<Vec<i64>>,
    failed: Mutex<Vec<(i64, Error)>>,
}

/// 32 tasks that transfer money until they are told to finish.
pub struct Transfers {
    book: Arc<Book>,
    tasks: JoinSet<()>,
    exactly_once: bool,
}

impl Transfers {
    pub fn start<D: SqlDriver>(pool: &Pool<D>, exactly_once: bool) -> Self {
        let (book, mut tasks) = (Arc::<Book>::default(), JoinSet::new());
        for seed in 0..TASKS {
            let (pool, book, mut random) =
                (pool.clone(), book.clone(), fastrand::Rng::with_seed(seed));
            tasks.spawn(async move {
                while !book.is_stopped.load(Ordering::Relaxed) {
                    let id = book.last_number.fetch_add(1, Ordering::Relaxed);
                    assert!(id < MOST_TRANSFERS, "nobody stopped the transfers");
                    let (from, to, cents) = (
                        random.u64(..ACCOUNTS / 2),
                        random.u64(ACCOUNTS / 2..ACCOUNTS),
                        random.u64(1..10),
                    );
                    let plain = pool.transaction_with();
                    let transaction = if exactly_once { plain.exactly_once() } else { plain };
                    let transfer = transaction.run(|| async {
                        let attempt = book.last_number.fetch_add(1, Ordering::Relaxed);
                        run(
                            &pool,
                            format!(
                                "UPDATE accounts SET cents = cents - {cents} WHERE id = {from}"
                            ),
                        )
                        .await?;
                        run(
                            &pool,
                            format!("UPDATE accounts SET cents = cents + {cents} WHERE id = {to}"),
                        )
                        .await?;
                        run(
                            &pool,
                            format!("INSERT INTO transfers VALUES ({attempt}, {id}, {cents})"),
                        )
                        .await
                    });
                    match transfer.await {
                        Ok(()) => book.acknowledged.send_modify(|ids| ids.push(id)),
                        Err(error) => book.failed.lock().unwrap().push((id, error)),
                    }
                }
            });
        }
        Self { book, tasks, exactly_once }
    }

    /// How many transfers have been acknowledged, and how many have failed.
    #[allow(dead_code, reason = "only some of the targets that share this file report progress")]
    pub fn counts(&self) -> (usize, usize) {
        (self.book.acknowledged.borrow().len(), self.book.failed.lock().unwrap().len())
    }

    /// Waits until this many more transfers have been acknowledged.
    pub async fn progress(&self, more: usize) {
        let mut ids = self.book.acknowledged.subscribe();
        let target = ids.borrow().len() + more;
        let reached =
            tokio::time::timeout(Duration::from_secs(120), ids.wait_for(|ids| ids.len() >= target));
        assert!(
            reached.await.is_ok(),
            "stalled; first error: {:?}",
            self.book.failed.lock().unwrap().first()
        );
    }

    /// Stops the tasks, and checks the database against what they were told.
    pub async fn audit<D: SqlDriver>(self, pool: &Pool<D>) {
        self.book.is_stopped.store(true, Ordering::Relaxed);
        self.tasks.join_all().await;
        let acknowledged = self.book.acknowledged.borrow().clone();
        let failed = std::mem::take(&mut *self.book.failed.lock().unwrap());
        for (_, error) in &failed {
            assert!(
                !self.exactly_once && error.kind() == ErrorKind::OutcomeUnknown,
                "a caller saw {error:?}"
            );
        }

        let ask = async |sql: String| pool.idempotent(|| integer(pool, sql.clone())).await.unwrap();
        let count = async |ids: &[i64]| {
            let list: String = ids.iter().map(|id| format!(", {id}")).collect();
            ask(format!("SELECT count(*) FROM transfers WHERE id IN (-1{list})")).await as usize
        };
        let stored = ask("SELECT count(*) FROM transfers".into()).await as usize;
        assert_eq!(
            ask("SELECT count(DISTINCT id) FROM transfers".into()).await as usize,
            stored,
            "a transfer was doubled"
        );
        assert_eq!(
            count(&acknowledged).await,
            acknowledged.len(),
            "an acknowledged transfer was lost"
        );
        let unknown: Vec<_> = failed.iter().map(|(id, _)| *id).collect();
        assert_eq!(
            stored,
            acknowledged.len() + count(&unknown).await,
            "a transfer came from nowhere"
        );

        let total = "(SELECT sum(cents) FROM accounts)";
        let received = format!(
            "(SELECT sum(cents - {OPENING_BALANCE}) FROM accounts WHERE id >= {})",
            ACCOUNTS / 2
        );
        let balances = format!(
            "{total} = {} AND {received} = (SELECT sum(cents) FROM transfers)",
            ACCOUNTS * OPENING_BALANCE
        );
        assert_eq!(
            ask(format!("SELECT count(*) FROM accounts WHERE id = 0 AND {balances}")).await,
            1,
            "the books do not balance"
        );
        println!(
            "{} acknowledged, {} unknown, {} retries",
            acknowledged.len(),
            unknown.len(),
            pool.status().retries
        );
    }
}
