//! Reading on a replica what a notification has announced.

use crate::cluster::{Cluster, INSERT, PORT, ROWS, read};
use crate::{soon, until};
use scopepool::listen::Event;
use scopepool::postgres::Postgres;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_notifications_position_shows_its_transaction() {
    let cluster = Cluster::start();
    let pool = cluster.pool::<Postgres>().await;
    let mut listener = pool.listener().listen(["notes"]).await.unwrap();
    let pause = || [0, 1].map(|standby| cluster.pause_replay(standby));
    let mut earlier = listener.position().await.unwrap();
    for rows in 1..=2 {
        pause();
        cluster.primary.psql(&format!("{INSERT}; NOTIFY notes"));
        let Some(Event::Notification(it)) = soon(listener.recv()).await else { panic!() };
        let position = it.position().await.unwrap();
        assert!(position > earlier);
        assert_eq!(pool.with_position(position, read(&pool, ROWS)).await, rows);
        assert!(read(&pool, ROWS).await < rows);

        cluster.resume_replay(0);
        cluster.resume_replay(1);
        until(async || cluster.is_standby(pool.with_position(position, read(&pool, PORT)).await))
            .await;
        cluster.primary.psql("CREATE TABLE other (); DROP TABLE other");
        assert_eq!(it.position().await.unwrap(), position);
        earlier = listener.position().await.unwrap();
        assert!(earlier > position);
    }
}
