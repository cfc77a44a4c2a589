//! SeaORM's entities on the pool.

use crate::support::{ids, raise, shop};
use crate::{builder, one};
use futures::TryStreamExt;
use scopepool::sea_orm::pool_error;
use scopepool::{ErrorKind, Session, scope};
use sea_orm::entity::prelude::*;
use sea_orm::{
    AccessMode, IntoActiveModel, IsolationLevel, QueryOrder, Set, SqlErr, Statement,
    TransactionError, TransactionTrait,
};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

mod item {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "items")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: i64,
        pub name: String,
    }

    #[derive(Copy, Clone, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

async fn add(db: &impl ConnectionTrait, id: i64) -> Result<item::Model, DbErr> {
    item::ActiveModel { id: Set(id), name: Set(format!("'{id}'")) }.insert(db).await
}

async fn text(db: &impl ConnectionTrait, sql: &str) -> Result<String, DbErr> {
    let row = db.query_one_raw(Statement::from_string(db.get_database_backend(), sql)).await?;
    row.unwrap().try_get_by_index(0)
}

#[tokio::test]
async fn entities_are_written_read_and_streamed_in_a_spawned_task() {
    let db = shop();
    let pool = one(&db);
    let work = async move {
        for id in 1..=5 {
            add(&pool, id).await?;
        }
        let mut second = item::Entity::find_by_id(2).one(&pool).await?.unwrap().into_active_model();
        second.name = Set("renamed".to_owned());
        second.update(&pool).await?;
        assert_eq!(item::Entity::delete_by_id(5).exec(&pool).await?.rows_affected, 1);
        assert_eq!(item::Entity::find_by_id(5).one(&pool.conn().await?).await?, None);
        let twice = add(&pool, 1).await.unwrap_err();
        assert!(matches!(twice.sql_err(), Some(SqlErr::UniqueConstraintViolation(_))), "{twice}");
        let all = || item::Entity::find().order_by_asc(item::Column::Id);
        assert_eq!(all().paginate(&pool, 3).num_pages().await?, 2);
        all().stream(&pool).await?.map_ok(|item| item.name).try_collect::<Vec<_>>().await
    };
    assert_eq!(tokio::spawn(work).await.unwrap().unwrap(), ["'1'", "renamed", "'3'", "'4'"]);
}

#[tokio::test]
async fn they_join_a_scope_and_a_transaction_that_runs_again() {
    let db = shop();
    let (pool, attempts) = (builder(&db, 2).build().unwrap(), AtomicU32::new(0));
    let body = || async {
        add(&pool, 1).await?;
        if attempts.fetch_add(1, Relaxed) == 0 {
            pool.execute_unprepared(&raise("40001")).await?;
        }
        text(&pool, "select note from draft").await
    };
    let work = async {
        pool.execute_unprepared("create temp table draft as select 'mine' as note").await?;
        pool.transaction(body).await
    };
    assert_eq!(scope(work).await.unwrap(), "mine");
    assert_eq!((ids(&db).as_str(), attempts.into_inner()), ("1", 2));
    text(&pool, "select note from draft").await.unwrap_err();
}

#[tokio::test]
async fn its_own_transactions_commit_nest_and_roll_back_when_dropped() {
    let db = shop();
    let pool = one(&db);
    let transaction = pool.begin().await.unwrap();
    add(&transaction, 1).await.unwrap();
    let dropped = TransactionTrait::begin(&transaction).await.unwrap();
    add(&dropped, 2).await.unwrap();
    drop(dropped);
    let failed =
        transaction.transaction(|inner| Box::pin(async move { add(inner, 1).await })).await;
    assert!(matches!(failed, Err(TransactionError::Transaction(_))));
    add(&transaction, 3).await.unwrap();
    assert_eq!(ids(&db), "");
    transaction.commit().await.unwrap();

    add(&pool.begin().await.unwrap(), 4).await.unwrap();
    let undone = pool.transaction(|| async {
        let savepoint = pool.begin().await?;
        add(&savepoint, 5).await?;
        savepoint.commit().await?;
        Err::<(), _>(DbErr::RecordNotInserted)
    });
    assert_eq!(undone.await, Err(DbErr::RecordNotInserted));
    assert_eq!(ids(&db), "1,3");
}

#[tokio::test]
async fn its_closure_is_ambient_and_its_options_reach_the_server() {
    let db = shop();
    let pool = one(&db);
    let inside = pool.clone();
    let (level, mode) = (Some(IsolationLevel::Serializable), Some(AccessMode::ReadOnly));
    let show = "select current_setting('transaction_isolation') || ' ' || current_setting('transaction_read_only')";
    let shown = pool.transaction_with_config(
        |_| Box::pin(async move { text(&inside, show).await }),
        level,
        mode,
    );
    assert_eq!(shown.await.unwrap(), "serializable on");
}

#[tokio::test]
async fn they_join_sessions_and_both_sandboxes() {
    let db = shop();
    let sandboxed = builder(&db, 1).sandboxed().build().unwrap();
    let work = async |pool: &scopepool::Pool<_>| {
        add(pool, 1).await?;
        let transaction = TransactionTrait::begin(pool).await?;
        add(&transaction, 2).await?;
        let tenant = text(&transaction, "select current_setting('app.tenant')").await?;
        transaction.commit().await?;
        Ok::<_, DbErr>((tenant, item::Entity::find().count(pool).await?))
    };
    let (session, expected) =
        (Session::new().set("app.tenant", "acme"), Ok(("acme".to_owned(), 2)));
    assert_eq!(sandboxed.with_session(session, work(&sandboxed)).await, expected);
    assert_eq!(ids(&db), "");
}

#[tokio::test]
async fn the_pools_own_error_can_be_found() {
    let db = shop();
    let pool = one(&db);
    pool.close().await;
    for error in [add(&pool, 1).await.unwrap_err(), pool.begin().await.unwrap_err()] {
        assert!(matches!(error, DbErr::Conn(_)), "{error:?}");
        assert_eq!(pool_error(&error).unwrap().kind(), ErrorKind::Closed);
    }
}

#[tokio::test]
async fn read_write_overrules_a_read_only_default() {
    let db = shop();
    let url = format!("{}?options=-c%20default_transaction_read_only%3Don", db.url());
    let pool = crate::support::pool(scopepool::sqlx::Sqlx::from_url(&url).unwrap(), 1);
    let txn = pool.begin_with_config(None, Some(AccessMode::ReadWrite)).await.unwrap();
    add(&txn, 1).await.unwrap();
    txn.commit().await.unwrap();
    add(&pool.begin_with_config(None, None).await.unwrap(), 2).await.unwrap_err();
    assert_eq!(ids(&db), "1");
}
