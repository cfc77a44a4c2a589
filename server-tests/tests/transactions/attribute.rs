//! `#[transactional]`.

use crate::{Backend, Postgres, add, give_up, items, kind, with_pool};
use scopepool::{Error, ErrorKind, Pool, Retry, transactional};

struct Service<D: Backend> {
    db: Pool<D>,
}

impl<D: Backend> Service<D> {
    #[transactional(self.db, exactly_once)]
    async fn add_all(&self, ids: Vec<i64>) -> Result<(), Error> {
        for id in ids {
            add(&self.db, id).await?;
        }
        if self.db.status().retries == 0 { D::conflict(&self.db).await } else { Ok(()) }
    }

    #[transactional(self.db, once)]
    async fn drain(&self, ids: &mut Vec<i64>) -> Result<(), Error> {
        add(&self.db, ids.remove(0)).await?;
        give_up()
    }
}

#[transactional(db, isolation = serializable, read_only, retry = Retry::never())]
async fn modes(db: &Pool<Postgres>) -> anyhow::Result<String> {
    let sql = "SELECT current_setting('transaction_isolation') || ' ' || current_setting('transaction_read_only')";
    Ok(db.query_one(sql, &[]).await?.get(0))
}

#[tokio::test]
async fn arguments_are_cloned_for_each_attempt_and_options_reach_the_server() {
    with_pool::<Postgres>(async |pool| {
        let service = Service { db: pool.clone() };
        let service =
            tokio::spawn(async move { service.add_all(vec![1, 2]).await.map(|()| service) })
                .await
                .unwrap()
                .unwrap();
        let mut ids = vec![3, 4];
        assert_eq!(kind(service.drain(&mut ids).await), ErrorKind::Config);
        assert_eq!((items(pool).await, ids, pool.status().retries), (vec![1, 2], vec![4], 1));
        assert_eq!(modes(pool).await.unwrap(), "serializable on");
    })
    .await;
}
