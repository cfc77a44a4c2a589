//! pgbench's TPC-B transaction on each pool, and pgbench itself.

use crate::postgres::{Deadpool, Ours, SIZE};
use crate::table::Contender;
use scopepool::postgres::tokio_postgres::types::ToSql;
use scopepool::{Error, scope};
use server_tests::program::{command, run};
use sqlx_postgres::{PgPool, Postgres};

/// One branch for each connection, as pgbench's manual advises.
const SCALE: i32 = SIZE as i32;

/// The statements, each with its parameters.
fn draw() -> [(&'static str, Vec<i32>); 5] {
    let (account, teller) = (fastrand::i32(1..=100_000 * SCALE), fastrand::i32(1..=10 * SCALE));
    let (branch, delta) = (fastrand::i32(1..=SCALE), fastrand::i32(-5000..=5000));
    [
        (
            "UPDATE pgbench_accounts SET abalance = abalance + $1 WHERE aid = $2",
            vec![delta, account],
        ),
        ("SELECT abalance FROM pgbench_accounts WHERE aid = $1", vec![account]),
        ("UPDATE pgbench_tellers SET tbalance = tbalance + $1 WHERE tid = $2", vec![delta, teller]),
        (
            "UPDATE pgbench_branches SET bbalance = bbalance + $1 WHERE bid = $2",
            vec![delta, branch],
        ),
        (
            "INSERT INTO pgbench_history (tid, bid, aid, delta, mtime) VALUES ($1, $2, $3, $4, CURRENT_TIMESTAMP)",
            vec![teller, branch, account, delta],
        ),
    ]
}

fn as_params(values: &[i32]) -> Vec<&(dyn ToSql + Sync)> {
    values.iter().map(|value| value as _).collect()
}

pub async fn ours(pool: Ours) {
    let body = || async {
        for (sql, values) in draw() {
            pool.query(sql, &as_params(&values)).await?;
        }
        Ok::<_, Error>(())
    };
    scope(pool.transaction(body)).await.unwrap();
}

pub async fn deadpool(pool: Deadpool) {
    let mut client = pool.get().await.unwrap();
    let transaction = client.transaction().await.unwrap();
    for (sql, values) in draw() {
        let statement = transaction.prepare_cached(sql).await.unwrap();
        transaction.query(&statement, &as_params(&values)).await.unwrap();
    }
    transaction.commit().await.unwrap();
}

pub async fn sqlx(pool: PgPool) {
    let mut transaction = pool.begin().await.unwrap();
    for (sql, values) in draw() {
        let query = sqlx_core::query::query::<Postgres>(sql);
        let query = values.into_iter().fold(query, |query, value| query.bind(value));
        query.fetch_all(&mut *transaction).await.unwrap();
    }
    transaction.commit().await.unwrap();
}

pub fn create_tables(url: &str) {
    run(command("pgbench", "postgresql").args(["-i", "-q", "-s", &SCALE.to_string(), url]));
}

/// It has no pool and no reset: each of its clients keeps one connection.
pub fn pgbench(url: &str) -> Contender<'_> {
    let measure = move || {
        let options = format!("-n -M prepared -c {SIZE} -j 2 -T 1");
        let report = run(command("pgbench", "postgresql").args(options.split(' ')).arg(url));
        let rate = report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next());
        1e6 / rate.and_then(|rate| rate.parse::<f64>().ok()).expect("pgbench prints its rate")
    };
    ("pgbench, no reset", Box::new(measure))
}
