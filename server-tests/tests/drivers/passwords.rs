//! Wherever a mistyped connection string has its password, nothing shows it.

use scopepool::diesel::Diesel;
use scopepool::mysql::MySql;
use scopepool::postgres::Postgres;
use scopepool::redis::Redis;
use scopepool::sqlite::Sqlite;
use scopepool::sqlx::Sqlx;
use scopepool::{Error, ErrorKind};
use std::fmt::Debug;

/// A string that is refused reaches no server, log or span.
fn assert_refused<D: Debug>(read: impl Fn(&str) -> Result<D, Error>, texts: &[&str]) {
    let is_safe = |error: Error| {
        error.kind() == ErrorKind::Config && !format!("{error:?}").to_lowercase().contains("hunter")
    };
    let shown = texts.iter().filter(|text| !read(text).is_err_and(is_safe));
    assert_eq!(Vec::from_iter(shown), [&""; 0]);
}

const POSTGRES_URLS: &[&str] = &[
    "postgres://ann%3Ahunter2@db.test/shop",
    "postgres://ann%3Ahunter2%40db.test/shop",
    "postgres://db.test/shop;Password=hunter2",
    "postgres://db.test;pwd=hunter2/shop",
    "postgres://db.test?user=ann:hunter2@db.test",
    "postgres://db.test?dbname=postgres://ann:hunter2@db.test",
];

#[test]
fn on_postgresql() {
    let pairs = [
        "host=postgres://u:hunter2@h/db",
        "host=u:hunter2@h",
        "host=u:hunter2",
        "host=h dbname=postgres://u:hunter2@h/db",
        "host=h user=u:hunter2",
        "host=h user=u,PASSWORD=hunter2",
        "host='h password hunter2'",
        "host=h options='-c a=1 password=hunter2'",
        "host=h application_name=postgres://u:hunter2@h/db",
        "host=h sslrootcert=ca.pem;Pwd=hunter2",
        "host=h passwordhunter2==",
        "psql --password hunter2 postgres://h/db",
    ];
    for texts in [POSTGRES_URLS, &pairs] {
        assert_refused(Postgres::from_url, texts);
        assert_refused(Diesel::from_url, texts);
    }
    assert_refused(|text| Postgres::from_config(text.parse().unwrap()), &pairs[..4]);
    assert_refused(Sqlx::from_url, POSTGRES_URLS);
    for text in [
        "host=/run/my:sockets,::1,fe80::1%eth0 user=me@corp dbname=passport",
        "host=h user=IAM:ann password=a options='-c app.password=a -c app.site=https://a.test'",
        "postgres://h?application_name=web:1@node",
    ] {
        Postgres::from_url(text).unwrap();
    }
}

#[test]
fn on_mysql() {
    let urls = [
        "mysql://app%3Ahunter2@db.test/shop",
        "mysql://app%3Ahunter2%40db.test/shop",
        "mysql://db.test/shop&password=hunter2",
        "mysql://db.test;user=app;Pwd=hunter2",
        "mysql://db.test?socket=mysql://app:hunter2%40db.test",
        "mysql://db.test?app:hunter2",
        "mysql://db.test?passwordhunter2",
        "mysql://db.test?ssl-ca=ca.pem;password=hunter2",
    ];
    assert_refused(MySql::from_url, &urls);
}

#[test]
fn on_redis() {
    let urls = [
        "redis://cache.test,password=hunter2",
        "redis://app%3Ahunter2%40cache.test",
        "redis://cache.test?protocol=3;password=hunter2",
        "unix:///run/redis.sock&pass=hunter2",
    ];
    assert_refused(Redis::from_url, &urls);
}

#[test]
fn on_sqlite() {
    let urls = [
        "data/shop.db;Password=hunter2",
        "file:shop.db?password=hunter2",
        "file:shop.db?mode=ro&key=hunter2",
        "sqlite://u:hunter2@h/db",
        "/u:hunter2@h/db",
    ];
    assert_refused(Sqlite::from_url, &urls);
    for name in ["postgres://u:hunter2@h/db", "file:shop.db?key=hunter2"] {
        assert!(!format!("{:?}", Sqlite::file(name)).contains("hunter2"), "{name}");
    }
}
