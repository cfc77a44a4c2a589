//! A sandboxed pool, for users' tests.

use crate::hooks::Log;
use crate::{Backend, NONE, Postgres, add, give_up, items, kind, on_both, sandboxed, with_pool};
use scopepool::{Error, ErrorKind, Isolation, Pool, isolated};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

on_both!(code_behaves_as_in_production, isolated_scopes_and_tasks_stay_inside);

async fn code_behaves_as_in_production<D: Backend>(real: &Pool<D>) {
    let pool = &sandboxed(real);
    let (log, has_met_conflict) = (Log::new(), AtomicBool::new(false));
    let test = async {
        assert!(!pool.in_transaction() && !pool.release()?);
        add(pool, 1).await?;
        assert_eq!(kind(add(pool, 1).await), ErrorKind::Statement);
        assert!(
            D::run_sql(&mut *pool.conn().await?.lock().await?, "SELECT nothing").await.is_err()
        );
        let retried = pool.transaction_with().isolation(Isolation::Serializable).run(|| async {
            add(pool, 2).await?;
            log.hook(pool, "first")?;
            if has_met_conflict.swap(true, Relaxed) { Ok(()) } else { D::conflict(pool).await }
        });
        retried.await?;
        pool.transaction(|| async {
            add(pool, 3).await.and(log.hook(pool, "second")).and(give_up::<()>())
        })
        .await
        .unwrap_err();
        Ok::<_, Error>(items(pool).await)
    };
    assert_eq!(test.await.unwrap(), [1, 2]);
    assert_eq!(log.lines().await, ["first undone", "first committed", "second undone"]);
    pool.close().await;
    assert_eq!(items(real).await, NONE);
}

async fn isolated_scopes_and_tasks_stay_inside<D: Backend>(real: &Pool<D>) {
    let pool = &sandboxed(real);
    let test = async {
        isolated(pool.transaction(|| add(pool, 1))).await?;
        isolated(add(pool, 2)).await?;
        let child = pool.clone();
        tokio::spawn(async move { child.transaction(|| add(&child, 3)).await }).await.unwrap()?;
        Ok::<_, Error>(items(pool).await)
    };
    assert_eq!(test.await.unwrap(), [1, 2, 3]);
    pool.close().await;
    assert_eq!(items(real).await, NONE);
}

#[tokio::test]
async fn parallel_sandboxes_see_only_their_own_rows() {
    with_pool::<Postgres>(async |pool| {
        let both_wrote = tokio::sync::Barrier::new(2);
        let test = async |id| {
            let pool = &sandboxed(pool);
            pool.transaction(|| add(pool, id)).await.unwrap();
            both_wrote.wait().await;
            items(pool).await
        };
        let (one, two) = tokio::join!(test(1), test(2));
        assert_eq!((one, two, items(pool).await), (vec![1], vec![2], vec![]));
    })
    .await;
}

#[tokio::test]
async fn a_sandboxed_pool_gives_no_scope_what_the_insert_of_another_left() {
    async fn refuses<D: Backend>(table: &str, reads: &[&str]) {
        let (driver, _database) = D::fresh();
        let pool = Pool::builder(driver).sandboxed().build().unwrap();
        D::batch(&pool, table).await.unwrap();
        let insert = || D::batch(&pool, "INSERT INTO things DEFAULT VALUES");
        for read in reads {
            let lent_out = scopepool::scope(async {
                insert().await.and(isolated(insert()).await).unwrap();
                D::batch(&pool, read).await
            });
            assert!(lent_out.await.is_err(), "{read}");
            let its_own = async { insert().await.and(D::batch(&pool, read).await) };
            scopepool::scope(its_own).await.unwrap();
        }
    }
    refuses::<Postgres>("CREATE TABLE things (id serial)", &["SELECT lastval()"]).await;
    let reads = ["SELECT last_insert_rowid()", "SELECT changes()"];
    refuses::<crate::Sqlite>("CREATE TABLE things (id INTEGER PRIMARY KEY)", &reads).await;
}
