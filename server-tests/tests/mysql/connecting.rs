use crate::{
    Database, LONG_QUERY, abandon, builder, builder_for, fresh, in_transaction, pick, session_id,
    status, text, until, until_stopped,
};
use scopepool::mysql::{Credentials, MySql};
use scopepool::{ErrorKind, scope};
use server_tests::mysql::{MySqlServer, PASSWORD};
use server_tests::postgres::Tls;
use server_tests::proxy::Proxy;
use std::sync::{Arc, Mutex};

async fn assert_rejected(url: &str, words: &str) {
    let error = builder(url).build().unwrap().conn().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

#[tokio::test]
async fn a_wrong_password_or_database_is_rejected_in_the_servers_words() {
    let database = Database::new();
    assert_rejected(&database.url().replace(PASSWORD, "wrong"), "Access denied").await;
    assert_rejected(&format!("{}_missing", database.url()), "Unknown database").await;
}

#[tokio::test]
async fn an_escaped_password_logs_in_and_is_never_shown() {
    let database = Database::new();
    let url = database.add_user("hunter@/#2").replace("@/#", "%40%2F%23");
    let pool = builder(&format!(" {}\n", url.replace("mysql:", "mariadb:"))).build().unwrap();
    let conn = pool.conn().await.unwrap();
    let shown = format!("{pool:?} {:?} {:?}", pool.driver(), *conn.lock().await.unwrap());
    assert!(shown.contains(&database.name) && !shown.contains("hunter"), "{shown}");
}

#[tokio::test]
async fn a_proxy_is_not_bypassed_by_the_servers_socket() {
    let (_, database) = fresh();
    let proxy = Proxy::start(database.server.port());
    let pool = builder(&database.url_via(proxy.port())).build().unwrap();
    scope(async {
        session_id(&pool).await;
        proxy.cut_all();
        assert_eq!(pool.batch_execute("DO 0").await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    })
    .await;
}

#[tokio::test]
async fn a_rotated_password_serves_new_connections_and_spares_old_ones() {
    let database = Database::new();
    let (url, password) = (database.add_user("first"), Arc::new(Mutex::new("first")));
    let vault = password.clone();
    let driver = MySql::from_url(&url.replace(":first", ""))
        .unwrap()
        .credentials(move || std::future::ready(Ok(Credentials::password(*vault.lock().unwrap()))));
    let pool = builder_for(driver).build().unwrap();
    let id = session_id(&pool).await;

    database
        .server
        .sql(&format!("ALTER USER {}@'127.0.0.1' IDENTIFIED BY 'second'", database.name));
    *password.lock().unwrap() = "second";
    scope(pool.batch_execute("SET @needs_reset = 1")).await.unwrap();
    abandon(&database.url(), pool.query(LONG_QUERY, ())).await;
    until_stopped(&database.url()).await;
    assert_eq!(session_id(&pool).await, id);
    pool.retire_all();
    assert_ne!(session_id(&pool).await, id);
}

#[tokio::test]
async fn a_servers_own_defaults_are_lived_with() {
    let server =
        MySqlServer::start_with(&["--wait-timeout=4", "--autocommit=0", "--completion-type=CHAIN"]);
    // With no ping, nothing else would notice a connection that the server has closed.
    let pool = builder(&server.url()).ping_after(None).build().unwrap();
    scope(async {
        pool.transaction(|| pool.batch_execute("DO 0")).await.unwrap();
        assert_eq!(text(&pool, &format!("@@autocommit AND NOT {}", in_transaction())).await, "1");
    })
    .await;
    assert_eq!(text(&pool, "@@autocommit + 0").await, "1");

    let id = session_id(&pool).await;
    let is_gone =
        format!("NOT EXISTS (SELECT 1 FROM information_schema.processlist WHERE id = {id})");
    until(&server.url(), &is_gone).await;
    assert_ne!(session_id(&pool).await, id);
}

#[tokio::test]
async fn tls_is_verified_as_the_url_asks() {
    let server = MySqlServer::start_with_tls();
    let (by_address, authority) = (server.url(), server.authority_file());
    let (by_name, authority) = (by_address.replace("127.0.0.1", "localhost"), authority.display());
    let version = &status("ssl_version");
    for url in [
        format!("{by_name}?ssl-mode=VERIFY_IDENTITY&ssl-ca={authority}"),
        format!("{by_address}?ssl-mode=REQUIRED"),
    ] {
        let pool = builder(&url).build().unwrap();
        abandon(&by_address, pool.query(LONG_QUERY, ())).await;
        until_stopped(&by_address).await;
        assert!(text(&pool, version).await.starts_with("TLS"), "{url}");
    }
    assert_rejected(&format!("{by_name}?require_ssl=true"), "UnknownIssuer").await;
    assert_rejected(&format!("{by_address}?ssl-ca={authority}"), "not valid for name").await;
}

#[tokio::test]
async fn the_urls_of_hosted_services_have_their_meaning() {
    let server = MySqlServer::start_with_tls();
    let (url, authority) =
        (server.url().replace("127.0.0.1", "localhost"), server.authority_file());
    for parameters in [
        &format!("sslaccept=strict&sslcert={}", authority.display()),
        r#"ssl={"rejectUnauthorized":false}"#,
        "useSSL=true&characterEncoding=UTF-8&autoReconnect=true",
        "sslMode=PREFERRED",
    ] {
        let pool = builder(&format!("{url}?{parameters}")).build().unwrap();
        assert!(text(&pool, &status("ssl_version")).await.starts_with("TLS"), "{parameters}");
    }
    for parameters in
        ["sslaccept=strict", r#"ssl={"rejectUnauthorized":true}"#, "sslMode=VERIFY_IDENTITY"]
    {
        assert_rejected(&format!("{url}?{parameters}"), "UnknownIssuer").await;
    }

    let rest =
        "charset=utf8mb4&collation=utf8mb4_bin&reconnect=true&connection_limit=3&useSSL=false";
    let pool = scopepool::Pool::builder(MySql::from_url(&format!("{url}?{rest}")).unwrap())
        .build()
        .unwrap();
    for _ in 0..2 {
        assert_eq!(text(&pool, "@@collation_connection").await, "utf8mb4_bin");
    }
    assert_eq!(pool.status().max_size, 3);
}

#[tokio::test]
async fn tls_gives_way_to_plain_text_only_if_it_is_merely_preferred() {
    let database = MySqlServer::start_with(&[pick("--skip-ssl", "--tls-version=")]);
    assert_rejected(&format!("{}?ssl-mode=required", database.url()), "asked for SSL").await;
    assert_rejected(&format!("{}?useSSL=true", database.url()), "asked for SSL").await;
    let preferring = builder(&format!("{}?ssl-mode=preferred", database.url())).build().unwrap();
    assert_eq!(text(&preferring, &status("ssl_version")).await, "");
    let on_socket =
        MySql::from_url(&format!("{}?require_ssl=true&prefer_socket=true", database.url()));
    assert_eq!(on_socket.unwrap_err().kind(), ErrorKind::Config);
}

#[tokio::test]
async fn verify_ca_checks_the_authority_and_not_the_name() {
    let server = MySqlServer::start_with_certificate_for(&[]);
    let (url, authority) = (server.url(), server.authority_file());
    let pool = builder(&format!("{url}?ssl-mode=verify_ca&ssl-ca={}", authority.display()));
    let pool = pool.build().unwrap();
    abandon(&url, pool.query(LONG_QUERY, ())).await;
    until_stopped(&url).await;
    assert!(text(&pool, &status("ssl_version")).await.starts_with("TLS"));

    let stranger = server_tests::postgres::PostgresServer::start_with_tls(Tls::Offered);
    let wrong = format!("{url}?ssl-mode=verify_ca&ssl-ca={}", stranger.ca_path().display());
    assert_rejected(&wrong, "invalid peer certificate").await;
    assert_rejected(&format!("{url}?ssl-ca=/absent/ca.pem"), "/absent/ca.pem").await;
}

#[tokio::test]
async fn the_certificate_that_mysql_makes_for_itself_passes_verify_ca() {
    let database = Database::new();
    let authority = database.server.data_file("ca.pem");
    let url = format!("{}?ssl-mode=verify_ca&ssl-ca={}", database.url(), authority.display());
    let ready = builder(&url).build().unwrap().ready().await.map_err(|error| error.kind());
    // MariaDB 10.11 makes none.
    assert_eq!(ready, pick(Err(ErrorKind::Rejected), Ok(())));
}
