//! sqlx's ways to name a server.

use crate::support::{builder, pool};
use scopepool::ErrorKind;
use scopepool::sqlx::{Credentials, Sqlx, pool_error};
use server_tests::postgres::{PASSWORD, PostgresServer, Tls, USER, VERIFIER, database};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::{Connection, Executor, query_scalar};
use std::time::Duration;

const ENCRYPTED: &str = "select ssl::text from pg_stat_ssl where pid = pg_backend_pid()";

async fn ask(driver: Sqlx, sql: &'static str) -> Result<String, ErrorKind> {
    let answer = query_scalar(sql).fetch_one(&pool(driver, 1)).await;
    answer.map_err(|error| pool_error(&error).unwrap().kind())
}

fn options(server: &PostgresServer) -> PgConnectOptions {
    let options = PgConnectOptions::new_without_pgpass().host("localhost").port(server.port());
    options.username(USER).password(PASSWORD)
}

#[tokio::test]
async fn options_in_code_keep_their_tls() {
    let (server, stranger) =
        (PostgresServer::start_with_tls(Tls::Offered), server_tests::openssl::OpenSsl::start());
    stranger.self_signed("root", "root", "rsa:2048");
    let mode = |mode| options(&server).ssl_mode(mode);
    let pem = std::fs::read(server.ca_path()).unwrap();
    for (options, expected) in [
        (options(&server), Ok("true")),
        (options(&server).ssl_root_cert(stranger.path("root.crt")), Ok("true")),
        (mode(PgSslMode::Disable), Ok("false")),
        (mode(PgSslMode::Require), Ok("true")),
        (mode(PgSslMode::VerifyFull).ssl_root_cert(server.ca_path()), Ok("true")),
        (mode(PgSslMode::VerifyFull).ssl_root_cert_from_pem(pem), Ok("true")),
        (mode(PgSslMode::VerifyFull), Err(ErrorKind::Rejected)),
        (
            mode(PgSslMode::VerifyCa).ssl_root_cert(stranger.path("root.crt")),
            Err(ErrorKind::Rejected),
        ),
        (mode(PgSslMode::VerifyCa).ssl_root_cert("/absent/ca.pem"), Err(ErrorKind::Rejected)),
    ] {
        let found = ask(Sqlx::from_config(options.clone()), ENCRYPTED).await;
        assert_eq!(found, expected.map(String::from), "{:?}", options.get_ssl_mode());
    }
    let url =
        format!("{}?ssl-mode=verify-ca&ssl-root-cert={}", server.url(), server.ca_path().display());
    assert_eq!(ask(Sqlx::from_url(&url).unwrap(), ENCRYPTED).await.unwrap(), "true");
}

#[tokio::test]
async fn a_demand_for_security_never_gets_plain_text() {
    let server = PostgresServer::start();
    let of_url = |end| Sqlx::from_url(&format!("{}?{end}", server.url())).unwrap();
    for driver in [
        Sqlx::from_config(options(&server).ssl_mode(PgSslMode::Require)),
        of_url("ssl-mode=require"),
        of_url("sslmode=VERIFY-FULL"),
        of_url("ssl=true"),
        of_url("channel_binding=require"),
    ] {
        assert_eq!(ask(driver, ENCRYPTED).await, Err(ErrorKind::Rejected));
    }
}

#[tokio::test]
async fn options_reach_the_server_and_outlast_the_reset() {
    const SHOWN: &str = "select concat_ws('|', current_user, current_setting('application_name'), \
        current_setting('search_path'), current_setting('TimeZone'), current_setting('DateStyle'))";
    let server = PostgresServer::start();
    server.psql(r#"create role "a b" login password 'p@/:%41 ?#'; alter role "a b" set TimeZone = 'Asia/Tokyo'"#);
    let base = options(&server).username("a b").password("p@/:%41 ?#").database("postgres");
    let base = base.application_name("my shop").options([("search_path", "x,y")]);
    let url = server.url().replace(&format!("{USER}:{PASSWORD}"), "a%20b:p%40%2F%3A%2541%20%3F%23");
    let url = url + "?application_name=my+shop&options[search_path]=x,y&statement-cache-capacity=5";
    for driver in [
        Sqlx::from_config(base.clone()),
        Sqlx::from_config(base.socket(server.socket_dir())),
        Sqlx::from_url(&url).unwrap(),
        Sqlx::from_url(&url.replace("p%40%2F%3A%2541%20", "p@%2F:%%341%20")).unwrap(),
    ] {
        let pool = pool(driver, 1);
        for _ in 0..2 {
            let shown: String = query_scalar(SHOWN).fetch_one(&pool).await.unwrap();
            assert_eq!(shown, "a b|my shop|x,y|UTC|ISO, MDY");
        }
    }
}

#[tokio::test]
async fn a_parameter_that_sqlx_ignores_does_not_turn_tls_off() {
    let server = PostgresServer::start_with_tls(Tls::Offered);
    for value in ["false", "False", "FALSE", "0"] {
        let driver = Sqlx::from_url(&format!("{}?ssl={value}", server.url())).unwrap();
        assert_eq!(ask(driver, ENCRYPTED).await.unwrap(), "true", "{value}");
    }
}

#[tokio::test]
async fn floats_keep_their_digits_where_the_server_would_round_them() {
    let db = database();
    db.psql(&format!("alter database {} set extra_float_digits = 0", db.name()));
    let options = || db.url().parse::<PgConnectOptions>().unwrap();
    for (options, expected) in [
        (options(), "0.30000000000000004"),
        (options().extra_float_digits(3), "0.30000000000000004"),
        (options().extra_float_digits(None), "0.3"),
    ] {
        let pool = pool(Sqlx::from_config(options), 1);
        // The second comes after a reset.
        for _ in 0..2 {
            let sum = query_scalar::<_, String>("select ($1 + 0.2::float8)::text").bind(0.1);
            assert_eq!(sum.fetch_one(&pool).await.unwrap(), expected);
        }
    }
}

#[tokio::test]
async fn the_first_host_that_answers_serves() {
    let (server, closed) = (PostgresServer::start(), server_tests::proxy::Proxy::start(1));
    closed.refuse_new();
    let url = server.url().replace('@', &format!("@127.0.0.1:{},", closed.port()));
    assert_eq!(ask(Sqlx::from_url(&url).unwrap(), "select 'here'").await.unwrap(), "here");
}

#[tokio::test]
async fn a_statement_is_cancelled_though_the_hook_has_changed_the_user() {
    let server = PostgresServer::start();
    server.psql(&format!(
        "create role first login password '{VERIFIER}'; create role second login password '{VERIFIER}';
         create table late (id int); grant all on late to public"
    ));
    let users = std::sync::Mutex::new(vec!["first"]);
    let driver = Sqlx::from_url(&server.url()).unwrap().credentials(move || {
        let user = users.lock().unwrap().pop().unwrap_or("second");
        async move { Ok(Credentials::password(PASSWORD).user(user)) }
    });
    let pool = builder(driver, 1).statement_timeout(Duration::from_millis(300)).build().unwrap();
    let error = pool.execute("insert into late select 1 from pg_sleep(300)").await.unwrap_err();
    assert_eq!(pool_error(&error).unwrap().kind(), ErrorKind::StatementTimeout);
    assert_eq!(
        server.psql("select count(*) from pg_stat_activity where wait_event = 'PgSleep'"),
        "0"
    );
}

#[tokio::test]
async fn a_detached_connection_outlives_its_pool() {
    let db = database();
    let pool = crate::one(&db);
    let mut raw = pool.conn().await.unwrap().detach().await.unwrap().into_inner();
    pool.close().await;
    drop(pool);
    let mut transaction = raw.begin().await.unwrap();
    transaction.execute("create table kept ()").await.unwrap();
    transaction.commit().await.unwrap();
    raw.close().await.unwrap();
    assert_eq!(db.psql("select to_regclass('kept')"), "kept");
}
