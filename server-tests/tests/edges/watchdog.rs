//! Waits that would never end, and what a snapshot shows of those that go on.

use crate::client::Client;
use crate::{PATIENCE, builder, on_each, until};
use futures::future::{join_all, try_join_all};
use scopepool::postgres::Postgres;
use scopepool::{Error, ErrorKind, HolderState, Pool, isolated, lend, scope};
use server_tests::postgres::{PostgresServer, database};
use server_tests::proxy::Proxy;
use std::time::Duration;
use tokio::time::{sleep, timeout};

on_each!(
    statements_that_the_network_has_lost_end,
    honest_waits_go_on_and_are_shown,
    a_wait_for_the_callers_own_lock_fails_with_both_lines,
);

const ROWS: &str =
    "CREATE TABLE items (id int PRIMARY KEY, n int DEFAULT 0); INSERT INTO items VALUES (1), (2)";
const UPDATE: &str = "UPDATE items SET n = n + 1 WHERE id = 1";

async fn statements_that_the_network_has_lost_end<D: Client>() {
    let server = PostgresServer::start();
    server.psql(ROWS);
    let proxy = Proxy::start(server.port());
    let pool = builder::<D>(&server.url_via(proxy.port())).max_size(4).build().unwrap();
    let warm = try_join_all((0..4).map(|_| pool.lock_owned())).await.unwrap();
    drop(warm);
    D::batch(&pool, "SELECT 1").await.unwrap();

    // Its first attempt leaves a backend behind that has the row's lock.
    let mut attempts = 0;
    let transaction = pool.transaction(|| {
        attempts += 1;
        let (pool, wait) = (&pool, if attempts == 1 { "SELECT pg_sleep(1)" } else { "SELECT 1" });
        async move {
            let conn = pool.conn().await?;
            D::batch_on(&conn, UPDATE).await?;
            D::batch_on(&conn, wait).await
        }
    });
    let lone = join_all((0..3).map(|_| D::batch(&pool, "SELECT pg_sleep(1)")));
    let outage = async {
        let sleepers = "(SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep')";
        until(&server.url(), &format!("{sleepers} = 4")).await;
        proxy.go_silent();
        until(&server.url(), &format!("{sleepers} = 0")).await;
        sleep(Duration::from_millis(200)).await;
        proxy.come_back();
    };
    let (committed, lone, ()) =
        timeout(PATIENCE, async { tokio::join!(transaction, lone, outage) }).await.unwrap();
    committed.unwrap();
    for told in lone.into_iter().map(Result::unwrap_err) {
        assert!(told.words.contains("idle or gone"), "{told:?}");
        assert_eq!(told.kind, Some(ErrorKind::OutcomeUnknown));
    }
    assert_eq!(server.psql("SELECT n FROM items WHERE id = 1"), "1");
    timeout(PATIENCE, pool.close()).await.unwrap();
}

async fn honest_waits_go_on_and_are_shown<D: Client>() {
    let db = database();
    db.psql(ROWS);
    let (pool, other) =
        (builder::<D>(&db.url()).max_size(3).build().unwrap(), crate::pool::<Postgres>(&db.url()));
    let lock = other.transaction_with().begin().await.unwrap();
    lock.conn().batch_execute(UPDATE).await.unwrap();
    let open = pool.transaction_with().begin().await.unwrap();
    D::batch_on(open.conn(), "SELECT 'secret'").await.unwrap();

    let slow = D::batch(&pool, "SELECT pg_sleep(7)");
    let watch = async {
        let is_blocked = || {
            pool.snapshot().holders.iter().any(|it| it.state == Some(HolderState::WaitingForLock))
        };
        while !is_blocked() {
            sleep(Duration::from_millis(50)).await;
        }
        let holders = pool.snapshot().holders;
        let text =
            |state| holders.iter().find(|it| it.state == Some(state)).unwrap().statement.as_deref();
        assert_eq!(
            text(HolderState::WaitingForLock),
            Some("UPDATE items SET n = n + ? WHERE id = ?")
        );
        assert_eq!(text(HolderState::Running), Some("SELECT pg_sleep(?)"));
        assert_eq!(text(HolderState::IdleInTransaction), Some("SELECT ?"));
        for backend in holders.iter().map(|it| it.backend.unwrap()) {
            let name = db.psql(&format!(
                "SELECT application_name FROM pg_stat_activity WHERE pid = {backend}"
            ));
            assert!(name.starts_with("scopepool edges"), "{name}");
        }
    };
    let release = async {
        tokio::join!(slow, watch).0.unwrap();
        lock.commit().await.unwrap();
    };
    timeout(PATIENCE, async { tokio::join!(D::batch(&pool, UPDATE), release) })
        .await
        .unwrap()
        .0
        .unwrap();
}

async fn a_wait_for_the_callers_own_lock_fails_with_both_lines<D: Client>() {
    let db = database();
    db.psql(ROWS);
    let pool = builder::<D>(&db.url()).max_size(2).build().unwrap();
    let update = async || D::batch_on(&pool.conn().await?, UPDATE).await;
    let body = || async {
        update().await?;
        isolated(update()).await
    };
    let (ended, line) = (pool.transaction(body), line!());
    let error = timeout(PATIENCE, ended).await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Misuse, "{error}");
    assert!(error.to_string().contains(&format!("transaction at {}:{line}", file!())), "{error}");
    assert_eq!(db.psql("SELECT sum(n) FROM items"), "0");
}

#[tokio::test]
async fn a_closure_that_awaits_a_borrower_fails_with_both_lines() {
    let db = database();
    let pool =
        builder::<Postgres>(&db.url()).max_size(2).lock_timeout(crate::HASTY).build().unwrap();
    scope(async {
        let (lent, borrower) = (lend(), pool.clone());
        let (query, inner) = (async move { borrower.batch_execute("SELECT 1").await }, line!());
        let (closure, outer) =
            (pool.run(async |_| Ok(tokio::spawn(lent.run(query)).await)), line!());
        let error = timeout(PATIENCE, closure).await.unwrap().unwrap().unwrap().unwrap_err();
        for line in [inner, outer] {
            assert!(error.to_string().contains(&format!("{}:{line}", file!())), "{error}");
        }
    })
    .await;
}

#[tokio::test]
async fn so_does_one_in_a_transaction_that_began_after_the_loan() {
    let db = database();
    let pool =
        builder::<Postgres>(&db.url()).max_size(2).lock_timeout(crate::HASTY).build().unwrap();
    scope(async {
        let (lent, borrower) = (lend(), pool.clone());
        let query = async move { borrower.batch_execute("SELECT 1").await };
        let transaction = pool.transaction_with().begin().await.unwrap();
        let closure = transaction.conn().run(async |_| Ok(tokio::spawn(lent.run(query)).await));
        let error = timeout(PATIENCE, closure).await.unwrap().unwrap().unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LockTimeout, "{error}");
    })
    .await;
}

#[tokio::test]
async fn a_stream_that_lies_unread_is_not_taken_for_lost() -> Result<(), Error> {
    use futures::TryStreamExt;
    let db = database();
    let pool = crate::pool::<Postgres>(&db.url());
    let rows =
        pool.query_stream("SELECT repeat('x', 1000) FROM generate_series(1, 20000)", &[]).await?;
    sleep(Duration::from_secs(6)).await;
    assert_eq!(rows.try_fold(0, async |count, _| Ok(count + 1)).await?, 20000);
    Ok(())
}

#[tokio::test]
async fn a_name_of_the_users_own_is_kept() {
    let db = database();
    for query in ["application_name=shop", "options=-c%20application_name%3Dshop"] {
        let url = format!("{}{}{query}", db.url(), if db.url().contains('?') { '&' } else { '?' });
        let name = Postgres::it(
            &crate::pool::<Postgres>(&url),
            "SELECT current_setting('application_name') AS it",
        )
        .await;
        assert_eq!(name.unwrap(), "shop");
    }
}

mod actors {
    use super::*;
    use scopepool::Lent;
    use scopepool::kameo::kameo::error::{Infallible, SendError};
    use scopepool::kameo::kameo::prelude::*;
    use scopepool::kameo::{SendScoped, accept_scoped};
    use tokio::sync::Barrier;

    struct Stock(Pool<Postgres>);

    impl Actor for Stock {
        type Args = Self;
        type Error = Infallible;

        async fn on_start(stock: Self, _: ActorRef<Self>) -> Result<Self, Infallible> {
            Ok(stock)
        }
    }

    accept_scoped!(Stock);

    struct Take(i32, Lent);

    impl Message<Take> for Stock {
        type Reply = Result<u64, Error>;

        async fn handle(
            &mut self,
            Take(id, lent): Take,
            _: &mut Context<Self, Self::Reply>,
        ) -> Self::Reply {
            lent.run(self.0.execute("UPDATE items SET n = n + 1 WHERE id = $1", &[&id])).await
        }
    }

    async fn two_transactions_ask_one_actor_twice(is_by_hand: bool) {
        let db = database();
        db.psql(ROWS);
        let pool = builder::<Postgres>(&db.url()).max_size(2).build().unwrap();
        let (stock, both_have_one) = (Stock::spawn(Stock(pool.clone())), Barrier::new(2));
        let take = async |id| {
            let answer = match is_by_hand {
                true => stock.ask(Take(id, lend())).await,
                false => stock.ask_scoped(Take(id, Lent::default())).await,
            };
            answer.map_err(SendError::unwrap_err)
        };
        let order = |first, second| {
            let (mut attempts, take, both_have_one) = (0, &take, &both_have_one);
            pool.transaction(move || {
                attempts += 1;
                async move {
                    take(first).await?;
                    if attempts == 1 {
                        both_have_one.wait().await;
                    }
                    take(second).await
                }
            })
        };
        timeout(PATIENCE, async { tokio::try_join!(order(1, 2), order(2, 1)) })
            .await
            .unwrap()
            .unwrap();
        assert_eq!(db.psql("SELECT string_agg(n::text, ',') FROM items"), "2,2");
        assert!(pool.status().retries > 0);
    }

    #[tokio::test]
    async fn a_deadlock_through_a_mailbox_is_a_conflict() {
        two_transactions_ask_one_actor_twice(false).await;
    }

    #[tokio::test]
    async fn so_it_is_with_loans_by_hand() {
        two_transactions_ask_one_actor_twice(true).await;
    }
}
