//! SQLite's names, its one writer at a time, and commits that the pool did not send.

use futures::future::join_all;
use futures::{FutureExt, StreamExt, stream};
use scopepool::sqlite::{Sqlite, rusqlite};
use scopepool::{Builder, Error, ErrorKind, Pool, Retry, isolated, scope};
use std::time::Duration;
use tempfile::TempDir;
use tokio::sync::{Semaphore, oneshot};

const CREATE: &str = "CREATE TABLE items (n INTEGER)";

fn builder(driver: Sqlite) -> Builder<Sqlite> {
    Pool::builder(driver).checkout_timeout(Duration::from_secs(60))
}

async fn shop(adjust: impl FnOnce(Sqlite) -> Builder<Sqlite>) -> (Pool<Sqlite>, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let pool = adjust(Sqlite::file(folder.path().join("shop.db"))).build().unwrap();
    pool.batch_execute(CREATE).await.unwrap();
    (pool, folder)
}

async fn add(pool: &Pool<Sqlite>, n: i64) -> Result<(), Error> {
    pool.execute("INSERT INTO items VALUES (?)", &[&n]).await.map(drop)
}

async fn items(pool: &Pool<Sqlite>) -> Vec<i64> {
    let rows = pool.query("SELECT n FROM items ORDER BY rowid", &[]).await.unwrap();
    rows.iter().map(|row| row.get(0).unwrap()).collect()
}

fn files(folder: &TempDir) -> Vec<String> {
    let names = folder.path().read_dir().unwrap().map(|file| file.unwrap().file_name());
    let mut names = Vec::from_iter(names.map(|name| name.into_string().unwrap()));
    names.retain(|name| !name.ends_with("-wal") && !name.ends_with("-shm"));
    names.sort();
    names
}

#[tokio::test]
async fn each_name_for_a_database_in_memory_keeps_its_tables() {
    let uris = ["file::memory:", "file:", "file:a?mode=memory", "file:b?mode=memory&cache=shared"];
    let urls =
        ["sqlite:///:memory:", "sqlite://:memory:", "jdbc:sqlite::memory:", "sqlite:file::memory:"];
    let drivers = uris.into_iter().chain(urls).map(|url| Sqlite::from_url(url).unwrap());
    for driver in drivers.chain([Sqlite::file("file::memory:")]) {
        let pool = builder(driver).build().unwrap();
        pool.batch_execute(CREATE).await.unwrap();
        pool.pause().await;
        pool.resume();
        add(&pool, 1).await.unwrap_or_else(|error| panic!("{:?}: {error}", pool.driver()));
        let file = pool.call(|raw| Ok(raw.path().map(str::to_owned))).await.unwrap();
        assert!(!std::path::Path::new(&file.unwrap_or_default()).exists(), "{:?}", pool.driver());
    }
}

#[tokio::test]
async fn a_url_opens_the_file_that_it_means_and_makes_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let at = folder.path().display();
    let open = async |url: String| {
        builder(Sqlite::from_url(&url)?).build()?.batch_execute("SELECT 1").await
    };
    for url in [
        "jdbc:sqlite:@/a b",
        "sqlite3://@/a b",
        "SQLite:@/a%20b",
        "file://@/a%20b",
        "file:@/a b?mode=rwc",
    ] {
        open(url.replace('@', &at.to_string()))
            .await
            .unwrap_or_else(|error| panic!("{url}: {error}"));
    }
    assert_eq!(files(&folder), ["a b"]);

    let literal = rusqlite::Connection::open(folder.path().join("c%20d")).unwrap();
    literal.execute_batch(CREATE).unwrap();
    open(format!("sqlite:{at}/c%20d")).await.unwrap();
    assert_eq!(files(&folder), ["a b", "c%20d"]);

    for url in
        ["sqlite:memory:", "sqllite:a", "Data Source=a", "host=a password=secret", "\"sqlite:a\""]
    {
        let error = Sqlite::from_url(url).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Config && !error.to_string().contains("secret"),
            "{url}"
        );
    }
}

#[tokio::test]
async fn a_read_only_uri_reads_a_file_that_is_not_in_wal_mode() {
    let (writer, folder) = shop(|driver| builder(driver.wal(false))).await;
    add(&writer, 7).await.unwrap();
    for parameter in ["mode=ro", "immutable=1"] {
        let uri = format!("file:{}/shop.db?{parameter}", folder.path().display());
        let reader = builder(Sqlite::file(uri)).build().unwrap();
        assert_eq!(items(&reader).await, [7]);
        assert_eq!(add(&reader, 8).await.unwrap_err().kind(), ErrorKind::Statement);
    }
}

#[tokio::test]
async fn writers_wait_in_order_without_a_connection_and_reads_go_by() {
    let (pool, _folder) =
        shop(|driver| builder(driver.busy_timeout(Duration::from_secs(60)))).await;
    let (pool, gate) = (&pool, &Semaphore::new(0));
    let (has_begun, begun) = oneshot::channel();
    let first = pool.transaction_with().run_once(async {
        add(pool, 0).await?;
        has_begun.send(()).unwrap();
        drop(gate.acquire().await);
        Ok::<_, Error>(())
    });
    let others = async {
        begun.await.unwrap();
        let write = |n| match n % 3 {
            0 => add(pool, n).boxed(),
            1 => pool.transaction(move || add(pool, n)).boxed(),
            _ => scope(pool.transaction(move || add(pool, n))).boxed(),
        };
        let mut writers = join_all((1..30).map(write));
        assert!(futures::poll!(&mut writers).is_pending());
        assert_eq!((pool.status().in_use, pool.status().waiting), (1, 29));
        assert_eq!(items(pool).await, [0; 0]);
        gate.add_permits(1);
        writers.await.into_iter().collect::<Result<(), Error>>()
    };
    tokio::try_join!(first, others).unwrap();
    assert_eq!((items(pool).await, pool.status().retries), (Vec::from_iter(0..30), 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn writers_with_and_without_a_connection_all_get_their_turn() {
    let (pool, _folder) = shop(|driver| builder(driver).max_size(2)).await;
    let tasks = (0..120).map(|n| {
        let pool = pool.clone();
        tokio::spawn(scope(async move {
            let once = pool.transaction_with().retry(Retry::never());
            match n % 3 {
                0 => once.run(|| add(&pool, n)).await,
                // The scope gets its connection while its write is already waiting.
                1 => tokio::join!(add(&pool, n), items(&pool)).0,
                _ => items(&pool).then(|_| once.run(|| add(&pool, n))).await,
            }
        }))
    });
    for written in join_all(tasks).await {
        written.unwrap().unwrap();
    }
    assert_eq!(items(&pool).await.len(), 120);
}

#[tokio::test]
async fn a_writer_that_nobody_polls_or_that_gives_up_holds_nobody_up() {
    let (pool, _folder) =
        shop(|driver| builder(driver.busy_timeout(Duration::from_secs(600)))).await;
    let mut writes = stream::iter(0..6).map(|n| add(&pool, n)).buffered(3);
    while let Some(written) = writes.next().await {
        drop(add(&pool, -1).now_or_never());
        written.and(add(&pool, 9).await).unwrap();
    }
    assert_eq!(items(&pool).await.iter().filter(|&&n| n >= 0).count(), 12);
}

#[tokio::test]
async fn a_writer_behind_its_own_transaction_is_told_that_the_database_is_busy() {
    let (pool, _folder) =
        shop(|driver| builder(driver.busy_timeout(Duration::from_millis(50)))).await;
    let outer = pool.transaction(|| async {
        let holds_one = isolated(items(&pool).then(|_| add(&pool, 1))).await;
        let kinds =
            [isolated(add(&pool, 1)).await, holds_one].map(|it| it.map_err(|error| error.kind()));
        assert_eq!(kinds, [Err(ErrorKind::Conflict); 2]);
        // Its own database, which the transaction does not lock.
        isolated(pool.batch_execute("CREATE TEMP TABLE mine (n); INSERT INTO mine VALUES (1)"))
            .await
    });
    outer.await.unwrap();
}

#[tokio::test]
async fn a_call_that_a_timeout_cannot_stop_is_an_unknown_outcome() {
    let limit = Duration::from_millis(500);
    let (pool, _folder) =
        shop(|driver| builder(driver).statement_timeout(limit).ping_timeout(limit)).await;
    let (go_on, may_go_on) = std::sync::mpsc::channel::<()>();
    let slow = pool.call(move |raw| {
        _ = may_go_on.recv();
        raw.execute("INSERT INTO items VALUES (1)", [])
    });
    let result = slow.await;
    drop(go_on);
    assert_eq!(result.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
}

#[tokio::test]
async fn a_commit_inside_call_is_an_unknown_outcome_however_the_body_ends() {
    let (pool, _folder) = shop(builder).await;
    for sql in ["COMMIT", "COMMIT; BEGIN", "COMMIT; BEGIN; ROLLBACK"] {
        for end in [Ok(()), Err(Error::new(ErrorKind::Config, "the body gives up"))] {
            let result = pool.transaction(|| async {
                add(&pool, 1).await?;
                pool.call(|raw| raw.execute_batch(sql)).await.and(end.clone())
            });
            assert_eq!(result.await.unwrap_err().kind(), ErrorKind::OutcomeUnknown, "{sql}");
            assert_eq!(pool.execute("DELETE FROM items", &[]).await.unwrap(), 1);
        }
    }
}

#[tokio::test]
async fn max_waiters_caps_the_writers_that_wait() {
    let (pool, _folder) = shop(|driver| builder(driver).max_size(2).max_waiters(3)).await;
    let outer = pool.transaction(|| async {
        let mut writers = Vec::from_iter((0..4).map(|n| isolated(add(&pool, n)).boxed()));
        assert!(writers.iter_mut().all(|writer| writer.now_or_never().is_none()));
        isolated(add(&pool, 4)).await
    });
    assert_eq!(outer.await.unwrap_err().kind(), ErrorKind::QueueFull);
}

#[tokio::test]
async fn an_elastic_scope_refuses_the_last_rowid_unless_it_is_pinned() {
    let (pool, _folder) = shop(builder).await;
    let add_and_read = || async {
        add(&pool, 7).await?;
        pool.query_one("SELECT last_insert_rowid()", &[]).await?.get::<i64>(0)
    };
    scopepool::elastic(async {
        assert_eq!(add_and_read().await.unwrap_err().kind(), ErrorKind::Misuse);
        assert_eq!(pool.transaction(add_and_read).await.unwrap(), 2);
        assert_eq!(scope(add_and_read()).await.unwrap(), 3);
    })
    .await;
}

#[tokio::test]
async fn a_savepoint_that_opens_a_transaction_pins_an_elastic_scope() {
    let (pool, _folder) = shop(Pool::builder).await;
    scopepool::elastic(async {
        pool.batch_execute("SAVEPOINT a").await.unwrap();
        add(&pool, 1).await.unwrap();
        pool.batch_execute("ROLLBACK TO a; RELEASE a").await.unwrap();
    })
    .await;
    assert_eq!(items(&pool).await, [0; 0]);
}

#[tokio::test]
async fn a_sandboxed_pool_keeps_its_set_up_and_nothing_else() {
    let (real, _folder) = shop(builder).await;
    let set_up =
        "PRAGMA synchronous = NORMAL; PRAGMA recursive_triggers = ON; CREATE TEMP TABLE kept (n)";
    let pool = builder(real.driver().clone()).sandboxed();
    let pool = pool.on_connect(move |raw| Box::pin(raw.call(move |raw| raw.execute_batch(set_up))));
    let pool = pool.build().unwrap();
    add(&pool, 1).await.unwrap();
    scope(pool.batch_execute("PRAGMA recursive_triggers = OFF; CREATE TEMP TABLE gone (n)"))
        .await
        .unwrap();
    let shown = "SELECT group_concat(name) || (SELECT * FROM pragma_recursive_triggers) FROM sqlite_temp_schema";
    assert_eq!(pool.query_one(shown, &[]).await.unwrap().get::<String>(0).unwrap(), "kept1");
    assert_eq!((items(&pool).await, items(&real).await), (vec![1], vec![]));
}

#[tokio::test]
async fn branches_that_would_change_each_others_results_are_refused() {
    let (pool, _folder) = shop(builder).await;
    let insert = "INSERT INTO items VALUES (1)";
    let programs: [&[&str]; 4] = [
        &["PRAGMA foreign_keys = OFF", insert],
        &["BEGIN", insert, "COMMIT"],
        &[insert, "SELECT last_insert_rowid()"],
        &[insert, "SELECT changes()"],
    ];
    let branch = async |program: &[&str]| {
        let conn = pool.conn().await?;
        for sql in program {
            // A call on a blocking thread may be over before its first poll.
            tokio::task::yield_now().await;
            conn.batch_execute(sql).await?;
        }
        Ok::<_, Error>(())
    };
    for program in programs {
        let both = scope(async { tokio::try_join!(branch(program), branch(program)) });
        assert_eq!(both.await.expect_err(program[0]).kind(), ErrorKind::Misuse, "{program:?}");
        scope(async { branch(program).await.and(branch(program).await) }).await.unwrap();
    }
}

#[tokio::test]
async fn a_read_beside_a_transaction_by_hand_is_outside_it_and_both_are_shown() {
    let (pool, _folder) = shop(builder).await;
    scope(async {
        let transaction = pool.transaction_with().begin().await.unwrap();
        transaction.run(add(&pool, 1)).await.unwrap();
        assert_eq!(items(&pool).await, [0; 0]);
        let holder = pool.snapshot().holders.remove(0);
        assert_eq!(holder.state, Some(scopepool::HolderState::IdleInTransaction));
        assert_eq!(holder.statement.as_deref(), Some("INSERT INTO items VALUES (?)"));
        transaction.commit().await.unwrap();
    })
    .await;
}
