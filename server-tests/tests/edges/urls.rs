//! A connection string means what its own ecosystem means by it, or is refused by name.

use crate::client::Client;
use crate::events::Events;
use crate::{on_each, pool};
use scopepool::{ErrorKind, scope};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, database};

on_each!(
    no_part_of_a_mistyped_url_shows_its_password,
    prismas_parameters_work_or_name_the_setting,
    pgbouncer_true_turns_transaction_pooling_on,
    a_missing_certificate_file_is_named_at_once,
);

async fn no_part_of_a_mistyped_url_shows_its_password<D: Client>() {
    let (events, _guard) = Events::capture();
    for url in [
        "postgres://app:/hunter2@db/shop",
        "postgres://app:1/hunter2@db/shop",
        "postgres://app:1?hunter2@db/shop",
        "postgres://app:1?a=hunter2@db/shop",
        "postgres://hunter2:1#a@db/shop",
        "postgres://app:a@hunter2/b@db/shop",
        "postgres:app:hunter2@db/shop",
        "postgres://db/shop?sslpassword=hunter2",
        "postgres://db/shop?pasword=hunter2",
        "postgres://db/shop?password=a&hunter2",
        "postgres://db/shop?password:hunter2",
        "postgres://db/shop?sslmode=require?password=hunter2",
        "postgres://db/shop?user=app;password=hunter2",
        "host=db password=hunter2 colour=red",
    ] {
        let read = D::at(url);
        // There it is a user's name, which is no secret.
        let is_user =
            read.as_ref().is_ok_and(|it| format!("{it:?}").contains("user: Some(\"hunter2"));
        let shown = format!("{read:?} {}", events.text());
        assert!(is_user || !shown.contains("hunter2"), "{url}: {shown}");
    }
}

async fn prismas_parameters_work_or_name_the_setting<D: Client>() {
    let database = database();
    database.psql(r#"CREATE SCHEMA "My \ ""shop""; --""#);
    let pool = pool::<D>(&format!(
        "{}?schema=My%20%5C%20%22shop%22;%20--&supa=base-pooler.x",
        database.url()
    ));
    for _ in 0..2 {
        assert_eq!(
            D::it(&pool, "SELECT current_schema()::text AS it").await.unwrap(),
            r#"My \ "shop"; --"#
        );
    }
    for (parameters, setting) in [
        ("connection_limit=none", "`connection_limit` must be"),
        ("pgbouncer=true&schema=shop", "search_path"),
        ("pgbouncer=maybe", "true or false"),
    ] {
        let error = D::at(&format!("postgres://db/shop?{parameters}")).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Config && error.to_string().contains(setting),
            "{error}"
        );
    }
}

async fn pgbouncer_true_turns_transaction_pooling_on<D: Client>() {
    let server = PostgresServer::start();
    server.set("log_statement", "all");
    let bouncer = PgBouncer::start(&server, 3);
    let pool =
        pool::<D>(&format!("{}?pgbouncer=true&schema=public&supa=base-pooler.x", bouncer.url()));
    for _ in 0..3 {
        scope(pool.transaction(|| D::batch(&pool, "SELECT 'marker'"))).await.unwrap();
    }
    let log = server.log();
    assert!(log.contains("marker") && !log.contains("RESET ALL"), "{log}");

    // The proxy's own refusal names `options`, which these URLs do not have.
    for setting in ["schema=public", "currentSchema=shop", "lock_timeout=5"] {
        let unannounced = crate::pool::<D>(&format!("{}?{setting}", bouncer.url()));
        let error = unannounced.ready().await.unwrap_err().to_string();
        assert!(error.contains("`schema`") && error.contains("pgbouncer=true"), "{error}");
    }
}

async fn a_missing_certificate_file_is_named_at_once<D: Client>() {
    let url = "postgres://db/shop?sslmode=verify-ca&sslrootcert=/absent/ca.pem";
    assert!(D::at(url).unwrap_err().to_string().contains("/absent/ca.pem"));
}
