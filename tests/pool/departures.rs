//! The hooks of a transaction whose caller leaves before it knows the outcome.

use crate::support::*;
use scopepool::driver::{Fault, SqlDriver, Step, Transactional};
use scopepool::{Driver, Error, Retry};
use std::sync::Mutex;
use tokio::time::timeout;

/// Its first COMMIT takes this long and then ends this way. Its ledger takes a second to answer.
struct Slow {
    commit: Mutex<Option<(Duration, Result<(), Failure>)>>,
    has_committed: bool,
}

impl Driver for Slow {
    type Connection = bool;
    type Error = Failure;

    async fn connect(&self) -> Result<bool, Failure> {
        Ok(self.has_committed)
    }

    fn classify(&self, failure: &Failure) -> Fault {
        match failure {
            Failure::Lost => Fault::Disconnected,
            Failure::Refused => Fault::Conflict,
            _ => Fault::Other,
        }
    }
}

impl Transactional for Slow {
    async fn step(&self, _: &mut bool, step: Step) -> Result<(), Failure> {
        let commit = self.commit.lock().unwrap().take_if(|_| step == Step::Commit);
        let Some((takes, result)) = commit else { return Ok(()) };
        sleep(takes).await;
        result
    }
}

impl SqlDriver for Slow {
    const UNIX_TIME: &str = "0";

    async fn run_sql(has_committed: &mut bool, sql: &str) -> Result<(), Failure> {
        if sql.ends_with("0, 0)") {
            sleep(secs(1)).await;
            // The transaction's own token is in the way, once.
            if std::mem::take(has_committed) {
                return Err(Failure::Syntax);
            }
        }
        Ok(())
    }

    async fn query_integer(_: &mut bool, sql: &str) -> Result<Option<i64>, Failure> {
        Ok(Some(sql.contains("WHERE token = '").into()))
    }
}

fn slow(takes: Duration, result: Result<(), Failure>, has_committed: bool) -> Pool<Slow> {
    let driver = Slow { commit: Mutex::new(Some((takes, result))), has_committed };
    Pool::builder(driver).build().unwrap()
}

/// The hooks that run, if the caller leaves after `patience`.
async fn hooks_after(db: &Pool<Slow>, is_once: bool, patience: Duration) -> Vec<&'static str> {
    let log = Log::default();
    let note = |words| {
        let log = log.clone();
        async move { log.push(words) }
    };
    let body = || async {
        db.after_commit(note("committed"))?;
        db.after_undo(note("undone"))
    };
    let with = db.transaction_with().retry(Retry::default().backoff(secs(10), secs(10)));
    let with = if is_once { with.exactly_once() } else { with };
    let left: Result<Result<(), Error>, _> = timeout(patience, with.run(body)).await;
    left.unwrap_err();
    sleep(secs(600)).await;
    assert_eq!(db.snapshot().holders.len(), 0);
    log.take()
}

const ROLLED_BACK: [&str; 1] = ["undone"];

#[tokio::test(start_paused = true)]
async fn they_follow_the_answer_to_commit() {
    let run = async |takes, result| hooks_after(&slow(takes, result, false), false, secs(1)).await;
    assert_eq!(run(secs(2), Ok(())).await, ["committed"]);
    assert_eq!(run(secs(30), Ok(())).await, ["committed"], "longer than cleanup_timeout");
    assert_eq!(run(secs(2), Err(Failure::Syntax)).await, ROLLED_BACK);
    assert_eq!(run(secs(2), Err(Failure::Refused)).await, ROLLED_BACK, "nobody is left to retry");
    assert!(run(secs(2), Err(Failure::Lost)).await.is_empty());
    assert!(run(secs(9999), Ok(())).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn they_follow_the_ledger_if_that_answer_is_lost() {
    // The caller leaves during the COMMIT, or while the ledger is asked.
    for patience in [secs(1), millis(2500)] {
        let db = |has_committed| slow(secs(2), Err(Failure::Lost), has_committed);
        assert_eq!(hooks_after(&db(true), true, patience).await, ["committed"]);
        assert_eq!(hooks_after(&db(false), true, patience).await, ROLLED_BACK);
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_is_undone_once_if_its_caller_leaves_before_the_next() {
    let db = slow(millis(1), Err(Failure::Refused), false);
    assert_eq!(hooks_after(&db, false, secs(1)).await, ROLLED_BACK);
}
