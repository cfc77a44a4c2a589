//! A transaction that asks to write, where the server's default is read-only.

use crate::client::Client;
use crate::{on_each, pool};
use server_tests::postgres::database;

on_each!(it_overrules_the_default);

async fn it_overrules_the_default<D: Client>() {
    let database = database();
    database.psql("CREATE TABLE items (id int)");
    let pool =
        pool::<D>(&format!("{}?options=-c%20default_transaction_read_only%3Don", database.url()));
    let add = || D::batch(&pool, "INSERT INTO items VALUES (1)");
    // Twice, since the second BEGIN travels with a reset.
    for _ in 0..2 {
        pool.transaction_with().read_write().run(add).await.unwrap();
    }
    pool.transaction(add).await.unwrap_err();
    assert_eq!(database.psql("SELECT count(*) FROM items"), "2");
}
