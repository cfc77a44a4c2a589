//! What a request costs on a busy pool. docs/performance.md has these counts.

use crate::counting::{Counts, count};
use crate::{Database, builder, pick};
use server_tests::proxy::Proxy;

#[tokio::test]
async fn each_step_and_the_reset_is_a_round_trip() {
    let database = Database::new();
    let proxy = Proxy::start(database.server.port());
    let pool = builder(&database.url_via(proxy.port())).build().unwrap();
    let read = async || pool.query("SELECT n FROM items WHERE id = ?", (1,)).await.map(drop);
    let expected = Counts {
        unscoped_read: pick(3, 4),
        read: pick(3, 4),
        transaction_of_three: pick(7, 8),
        savepoint: pick(7, 8),
        empty_transaction: pick(3, 4),
        transaction_around_run: pick(5, 6),
        transaction_around_lock: pick(5, 6),
        lone_run: pick(3, 4),
    };
    assert_eq!(count(&pool, &proxy, read).await, expected);
}
