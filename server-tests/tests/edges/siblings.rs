//! Handles of one scope that are used side by side, and calls beside a transaction by hand.

use crate::client::Client;
use crate::{builder, on_each};
use scopepool::{Error, ErrorKind, Pool, scope};
use server_tests::postgres::{Database, database};

on_each!(
    branches_that_would_change_each_others_results_are_refused,
    so_are_branches_that_do_it_under_run,
    branches_that_leave_each_other_alone_work,
    a_query_beside_a_transaction_by_hand_is_outside_it,
    an_id_is_not_read_from_the_wrong_connection,
    a_handle_that_has_gone_was_no_helper_if_the_other_ran_meanwhile,
    a_late_branch_does_not_get_a_lock_whose_name_is_not_shown,
    a_handle_stays_in_the_transaction_that_its_raw_code_has_begun,
);

const SHOP: &str = "
    CREATE TABLE items (id serial PRIMARY KEY, who text);
    CREATE FUNCTION switch(who text) RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', who, false) $$;
    CREATE FUNCTION note(who text) RETURNS void LANGUAGE sql AS $$ INSERT INTO items (who) VALUES (who) $$";

fn shop<D: Client>() -> (Pool<D>, Database) {
    let db = database();
    db.psql(SHOP);
    (builder(&db.url()).max_size(4).build().unwrap(), db)
}

/// Runs statements on a handle of its own, with its name in place of `WHO`.
async fn branch<D: Client>(pool: &Pool<D>, who: &str, statements: &[&str]) -> Result<(), Error> {
    let conn = pool.conn().await?;
    for sql in statements {
        D::batch_on(&conn, &sql.replace("WHO", who)).await?;
    }
    Ok(())
}

async fn branches_that_would_change_each_others_results_are_refused<D: Client>() {
    let (pool, _db) = shop::<D>();
    let read = "SELECT current_setting('app.tenant', true)";
    let insert = "INSERT INTO items (who) VALUES ('WHO')";
    let programs: [&[&str]; 8] = [
        &["SET app.tenant = 'WHO'", read],
        &["SELECT set_config('app.tenant', 'WHO', false)", read],
        &["SELECT switch('WHO')", read],
        &["CREATE TEMP TABLE IF NOT EXISTS draft (n int)", "DELETE FROM draft"],
        &["SELECT pg_try_advisory_lock(7)", "SELECT pg_advisory_unlock(7)"],
        &["BEGIN", insert, "COMMIT"],
        &[insert, "SELECT lastval()"],
        &[insert, "SELECT currval('items_id_seq')"],
    ];
    for program in programs {
        let both =
            async { tokio::try_join!(branch(&pool, "a", program), branch(&pool, "b", program)) };
        let error = scope(both).await.expect_err(program[0]);
        assert_eq!(error.kind(), ErrorKind::Misuse, "{program:?}: {error}");
        assert_eq!(
            error.to_string().matches(&format!("handle taken at {}", file!())).count(),
            2,
            "{error}"
        );
    }
    let local: &[&str] = &["SET LOCAL app.tenant = 'WHO'", read];
    let both = || async { tokio::try_join!(branch(&pool, "a", local), branch(&pool, "b", local)) };
    assert_eq!(pool.transaction(both).await.unwrap_err().kind(), ErrorKind::Misuse);
}

async fn so_are_branches_that_do_it_under_run<D: Client>() {
    let (pool, _db) = shop::<D>();
    let branch = async |who| {
        let conn = pool.conn().await?;
        conn.run(async |raw| D::run_sql(raw, &format!("SET app.tenant = '{who}'")).await).await?;
        conn.run(async |raw| D::run_sql(raw, "SHOW app.tenant").await).await
    };
    let error = scope(async { tokio::try_join!(branch("a"), branch("b")) }).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Misuse, "{error}");
}

async fn branches_that_leave_each_other_alone_work<D: Client>() {
    let (pool, db) = shop::<D>();
    let plain: &[&str] =
        &["INSERT INTO items (who) VALUES ('WHO')", "SELECT note('WHO')", "TABLE items"];
    scope(async {
        // What their caller has set is for both, and a lock is nothing to one who takes none.
        let own = pool.conn().await.unwrap();
        D::batch_on(&own, "SET app.tenant = 'acme'").await.unwrap();
        let locking = &["SELECT pg_advisory_lock(7)", "SELECT pg_advisory_unlock(7)"];
        tokio::try_join!(
            branch(&pool, "a", plain),
            branch(&pool, "b", plain),
            branch(&pool, "c", locking)
        )
        .unwrap();
        branch(&pool, "d", &["SET lock_timeout = '7s'"]).await.unwrap();
        D::batch_on(&own, "SELECT 1 / (current_setting('lock_timeout') = '7s')::int")
            .await
            .unwrap();
    })
    .await;
    assert_eq!(db.psql("SELECT count(*) FROM items"), "4");
}

async fn a_query_beside_a_transaction_by_hand_is_outside_it<D: Client>() {
    let (pool, db) = shop::<D>();
    scope(async {
        let transaction = pool.transaction_with().begin().await.unwrap();
        D::batch_on(transaction.conn(), "INSERT INTO items (who) VALUES ('inside')").await.unwrap();
        D::batch(&pool, "INSERT INTO items (who) VALUES ('beside')").await.unwrap();
        assert_eq!(
            D::it(&pool, "SELECT string_agg(who, ',') AS it FROM items").await.unwrap(),
            "beside"
        );
        D::batch(&pool, "SELECT switch('acme')").await.unwrap();
        transaction.rollback().await.unwrap();
        assert_eq!(
            D::it(&pool, "SELECT current_setting('app.tenant') AS it").await.unwrap(),
            "acme"
        );
    })
    .await;
    assert_eq!(db.psql("SELECT string_agg(who, ',') FROM items"), "beside");
}

async fn an_id_is_not_read_from_the_wrong_connection<D: Client>() {
    let (pool, _db) = shop::<D>();
    scope(async {
        D::batch(&pool, "INSERT INTO items (who) VALUES ('first')").await.unwrap();
        let guard = pool.lock_owned().await.unwrap();
        D::batch(&pool, "INSERT INTO items (who) VALUES ('second')").await.unwrap();
        drop(guard);
        let told = D::it(&pool, "SELECT lastval()::text AS it").await.unwrap_err();
        assert_eq!(told.kind, Some(ErrorKind::Misuse), "{told:?}");
        D::batch(&pool, "INSERT INTO items (who) VALUES ('third')").await.unwrap();
        assert_eq!(D::it(&pool, "SELECT lastval()::text AS it").await.unwrap(), "3");
    })
    .await;
}

async fn a_late_branch_does_not_get_a_lock_whose_name_is_not_shown<D: Client>() {
    let (pool, _db) = shop::<D>();
    let lock = "SELECT pg_try_advisory_lock(hashtext('job'))";
    scope(async {
        let first = pool.conn().await.unwrap();
        D::batch_on(&first, lock).await.unwrap();
        assert_eq!(branch(&pool, "late", &[lock]).await.unwrap_err().kind(), ErrorKind::Misuse);
    })
    .await;
}

async fn a_handle_stays_in_the_transaction_that_its_raw_code_has_begun<D: Client>() {
    let (pool, db) = shop::<D>();
    scope(async {
        let conn = pool.conn().await.unwrap();
        D::batch_on(&conn, "INSERT INTO items (who) VALUES ('kept')").await.unwrap();
        conn.run(async |raw| D::run_sql(raw, "BEGIN").await).await.unwrap();
        let guard = pool.lock_owned().await.unwrap();
        let helper = async {
            tokio::time::sleep(std::time::Duration::from_millis(300)).await;
            drop(guard);
        };
        tokio::join!(D::batch_on(&conn, "INSERT INTO items (who) VALUES ('undone')"), helper)
            .0
            .unwrap();
        conn.run(async |raw| D::run_sql(raw, "ROLLBACK").await).await.unwrap();
    })
    .await;
    assert_eq!(db.psql("SELECT count(*) FROM items"), "1");
}

async fn a_handle_that_has_gone_was_no_helper_if_the_other_ran_meanwhile<D: Client>() {
    let (pool, _db) = shop::<D>();
    scope(async {
        let (older, younger) = (pool.conn().await.unwrap(), pool.conn().await.unwrap());
        D::batch_on(&older, "SELECT 1").await.unwrap();
        D::batch_on(&younger, "SET app.tenant = 'zeta'").await.unwrap();
        drop(younger);
        assert_eq!(D::batch_on(&older, "TABLE items").await.unwrap_err().kind(), ErrorKind::Misuse);
    })
    .await;
}
