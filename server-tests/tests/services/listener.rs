//! The listener, on each driver.

use crate::events::Events;
use crate::{OTHERS, Service, blocking, builder, on_each, pool, soon, sql, until};
use futures::{FutureExt, StreamExt};
use scopepool::diesel::Diesel;
use scopepool::listen::{Event, Listener};
use scopepool::postgres::{Credentials, Postgres};
use scopepool::{BoxError, Error, ErrorKind, Pool, Session, scope};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PASSWORD, PostgresServer, Shutdown, database};
use server_tests::proxy::{Fault, Moment, Proxy};
use std::future::{Ready, ready};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const HASTY: Duration = Duration::from_millis(50);

/// The next event, as `channel=payload` or `missed`.
async fn next(listener: &mut Listener) -> String {
    describe(soon(listener.recv()).await.expect("the stream has ended"))
}

fn describe(event: Event) -> String {
    match event {
        Event::Notification(it) => format!("{}={}", it.channel, it.payload),
        Event::Missed => "missed".to_owned(),
        Event::Outage(it) => format!("{:?}", it.kind),
        other => panic!("{other:?}"),
    }
}

async fn names_are_taken_as_they_are<D: Service>() {
    let db = database();
    db.psql("CREATE TABLE kept ()");
    let pool = pool::<D>(&db.url());
    let longest = "é".repeat(31) + "x";
    let names = ["Jobs", "a b.c", "x\"; DROP TABLE kept; --", r"it's\", "*", &longest];
    let mut listener = D::listener(&pool).listen(names).await.unwrap();
    sql::run(&pool, "NOTIFY jobs, 'another channel'").await.unwrap();
    for name in names {
        sql::run(&pool, format!("SELECT pg_notify($q${name}$q$, 'ü')")).await.unwrap();
        assert_eq!(next(&mut listener).await, format!("{name}=ü"));
    }
    assert_eq!(db.psql("SELECT count(*) FROM kept"), "0");

    let too_long = "é".repeat(32);
    let bad = [(&[""][..], "empty"), (&["a\0b"], "zero"), (&["a", &too_long], "64 bytes")];
    for (names, words) in bad {
        let error = D::listener(&pool).listen(names).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(words), "{error}");
    }
    for zero in [D::listener(&pool).capacity(0), D::listener(&pool).ping_after(Duration::ZERO)] {
        assert_eq!(zero.listen(["a"]).await.unwrap_err().kind(), ErrorKind::Config);
    }
}

async fn channels_come_and_go_while_it_runs<D: Service>() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let pool = pool::<D>(&server.url_via(proxy.port()));
    let mut listener = D::listener(&pool).listen([""; 0]).await.unwrap();
    let channels = listener.channels().clone();
    let many = (0..500).map(|n| channels.listen([format!("room {n}")]));
    soon(futures::future::try_join_all(many)).await.unwrap();
    channels.listen(["a", "b", "a"]).await.unwrap();
    assert_eq!(channels.listen(["c", ""]).await.unwrap_err().kind(), ErrorKind::Config);
    server.psql("NOTIFY c; NOTIFY a, '1'; NOTIFY \"room 499\"");
    channels.unlisten(["a", "never added"]).await.unwrap();
    server.psql("NOTIFY a, '2'; NOTIFY b, '3'");
    for expected in ["a=1", "room 499=", "b=3"] {
        assert_eq!(next(&mut listener).await, expected);
    }

    // Changes during an outage do not wait for its end, and hold afterwards.
    proxy.refuse_new();
    proxy.cut_all();
    soon(channels.listen(["c"])).await.unwrap();
    soon(channels.unlisten(["b"])).await.unwrap();
    proxy.accept_new();
    assert_eq!(next(&mut listener).await, "missed");
    server.psql("NOTIFY a; NOTIFY b; NOTIFY c, '4'; NOTIFY \"room 0\"");
    assert_eq!([next(&mut listener).await, next(&mut listener).await], ["c=4", "room 0="]);

    drop(listener);
    assert_eq!(soon(channels.listen(["d"])).await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_channel_that_is_added_during_a_reconnect_is_live_before_missed() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let pool = pool::<Postgres>(&server.url_via(proxy.port()));
    let mut listener = pool.listener().listen(["a"]).await.unwrap();
    let before = proxy.accepted();
    proxy.set_delay(HASTY);
    proxy.cut_all();
    until(async || proxy.accepted() > before).await;
    listener.channels().listen(["b"]).await.unwrap();
    assert_eq!(next(&mut listener).await, "missed");
    server.psql("NOTIFY b, 'heard'");
    assert_eq!(next(&mut listener).await, "b=heard");
}

#[tokio::test]
async fn a_channel_that_is_removed_during_a_reconnect_stays_silent() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let pool = pool::<Postgres>(&server.url_via(proxy.port()));
    let mut listener = pool.listener().listen(["a", "b"]).await.unwrap();
    let before = proxy.accepted();
    proxy.set_delay(HASTY);
    proxy.cut_all();
    until(async || proxy.accepted() > before).await;
    listener.channels().unlisten(["a"]).await.unwrap();
    let direct = crate::pool::<Postgres>(&server.url());
    let chatter = async {
        loop {
            direct.batch_execute("NOTIFY a").await.unwrap();
        }
    };
    tokio::select! {
        event = next(&mut listener) => assert_eq!(event, "missed"),
        () = chatter => {}
    }
}

#[tokio::test]
async fn a_name_that_the_server_refuses_harms_no_other_channel() {
    let server = PostgresServer::start();
    server.psql("CREATE DATABASE old ENCODING LATIN1 TEMPLATE template0");
    let pool = pool::<Postgres>(&format!("{}?dbname=old", server.url()));
    let mut listener = pool.listener().listen(["a"]).await.unwrap();
    let channels = listener.channels();
    let (refused, taken) = tokio::join!(channels.listen(["日本"]), channels.listen(["b", "é"]));
    assert_eq!((refused.unwrap_err().sqlstate(), taken.is_ok()), (Some("22P05"), true));
    pool.batch_execute("NOTIFY a; NOTIFY é").await.unwrap();
    assert_eq!([next(&mut listener).await, next(&mut listener).await], ["a=", "é="]);
}

#[tokio::test]
async fn a_refused_position_is_an_error_that_costs_no_notification() {
    let server = PostgresServer::start();
    server.psql(&format!("CREATE ROLE ann LOGIN PASSWORD '{PASSWORD}'"));
    server.psql("REVOKE ALL ON FUNCTION pg_current_wal_insert_lsn FROM PUBLIC");
    let pool = pool::<Postgres>(&server.url().replace("//postgres:", "//ann:"));
    let mut listener = pool.listener().listen(["a"]).await.unwrap();
    assert_eq!(soon(listener.position()).await.unwrap_err().sqlstate(), Some("42501"));
    server.psql("NOTIFY a, 'heard'");
    assert_eq!(next(&mut listener).await, "a=heard");
}

async fn a_full_buffer_says_missed_once<D: Service>() {
    let db = database();
    let pool = pool::<D>(&db.url());
    let mut listener =
        D::listener(&pool).capacity(3).ping_after(HASTY).listen(["a"]).await.unwrap();
    db.psql("SELECT count(pg_notify('a', n::text)) FROM generate_series(1, 5000) n");
    // A ping is sent only when all that has come is in the buffer.
    for _ in 0..2 {
        let now = db.psql("SELECT now()");
        let pings = format!("SELECT count(*) {OTHERS} AND query_start > '{now}'");
        until(async || db.psql(&pings) == "1").await;
    }
    for expected in ["a=1", "a=2", "a=3", "missed"] {
        assert_eq!(next(&mut listener).await, expected);
    }
    db.psql("NOTIFY a, 'later'");
    assert_eq!(next(&mut listener).await, "a=later");
}

async fn cancelled_receives_and_pings_lose_nothing<D: Service>() {
    let db = database();
    let pool = pool::<D>(&db.url());
    let eager = D::listener(&pool).ping_after(Duration::from_micros(1));
    let mut listener = eager.listen(["a"]).await.unwrap();
    let mut received = Vec::new();
    for n in 0..200 {
        sql::run(&pool, format!("NOTIFY a, '{n}'")).await.unwrap();
        received.extend(listener.recv().now_or_never().flatten());
        tokio::time::sleep(Duration::from_millis(n % 3)).await;
    }
    received.extend(soon(listener.take(200 - received.len()).collect::<Vec<_>>()).await);
    assert!(received.into_iter().map(describe).eq((0..200).map(|n| format!("a={n}"))));
}

async fn missed_follows_the_new_subscription_after_a_restart<D: Service>() {
    let mut server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let pool = pool::<D>(&server.url_via(proxy.port()));
    let mut listener = D::listener(&pool).listen(["a", "b"]).await.unwrap();
    // The first try to subscribe again fails at its last step.
    let trap = proxy.trap("LISTEN", Moment::BeforeRequest, Fault::Cut);
    for shutdown in [Shutdown::Fast, Shutdown::Immediate] {
        blocking(|| server.restart(shutdown));
        assert_eq!(next(&mut listener).await, "missed");
        assert!(trap.has_sprung());
        server.psql("NOTIFY a, '1'; NOTIFY b, '2'");
        assert_eq!([next(&mut listener).await, next(&mut listener).await], ["a=1", "b=2"]);
    }
}

async fn a_silent_network_is_noticed<D: Service>() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let limit = Duration::from_secs(3);
    let pool = builder::<D>(&server.url_via(proxy.port())).ping_timeout(limit);
    let pool = pool.connect_timeout(limit).build().unwrap();
    let mut listener = D::listener(&pool).ping_after(HASTY).listen(["a"]).await.unwrap();
    let before = proxy.accepted();
    proxy.go_silent();
    server.psql("NOTIFY a, 'lost'");
    until(async || proxy.accepted() > before).await;
    assert_eq!(listener.recv().now_or_never(), None);
    proxy.come_back();
    assert_eq!(next(&mut listener).await, "missed");
    server.psql("NOTIFY a, 'heard'");
    assert_eq!(next(&mut listener).await, "a=heard");
}

async fn it_follows_a_switchover<D: Service>() {
    let (old, new) = (PostgresServer::start(), PostgresServer::start());
    let proxy = Proxy::start(old.port());
    let pool = pool::<D>(&old.url_via(proxy.port()));
    let mut listener = D::listener(&pool).ping_after(HASTY).listen(["a"]).await.unwrap();
    proxy.set_upstream(new.port());
    old.set("default_transaction_read_only", "on");
    assert_eq!(next(&mut listener).await, "missed");
    new.psql("NOTIFY a, 'heard'");
    assert_eq!(next(&mut listener).await, "a=heard");
}

async fn a_drop_closes_the_socket_of_a_server_that_does_not_answer<D: Service>() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let pool = pool::<D>(&server.url_via(proxy.port()));
    let listener = D::listener(&pool).listen(["a"]).await.unwrap();
    // In Linux's table of sockets, this is the far end and the state "established".
    let open = format!(":{:04X} 01 ", proxy.port());
    let is_open = || std::fs::read_to_string("/proc/net/tcp").unwrap().contains(&open);
    until(async || is_open()).await;
    proxy.go_silent();
    drop(listener);
    until(async || !is_open()).await;
}

async fn it_ends_with_its_pool_and_frees_its_connection<D: Service>() {
    let db = database();
    let sessions =
        async |count| until(async || db.psql(&format!("SELECT count(*) {OTHERS}")) == count).await;
    let (closed, dropped) = (pool::<D>(&db.url()), pool::<D>(&db.url()));
    let listen = async |pool| D::listener(pool).listen(["a"]).await;
    let (first, mut second) = (listen(&closed).await.unwrap(), listen(&closed).await.unwrap());
    let mut third = listen(&dropped).await.unwrap();
    sessions("3").await;
    drop(first);
    sessions("2").await;
    closed.close().await;
    assert_eq!(soon(second.recv()).await, None);
    assert_eq!(listen(&closed).await.unwrap_err().kind(), ErrorKind::Closed);
    drop(dropped);
    assert_eq!(soon(third.next()).await, None);
    sessions("0").await;
}

async fn it_leaves_the_scope_the_transaction_and_the_session_alone<D: Service>() {
    let db = database();
    db.psql(&format!("ALTER DATABASE {} SET idle_session_timeout = '1s'", db.name()));
    let pool = builder::<D>(&db.url()).require_scope(true).require_session(true).build().unwrap();
    let mut outside = D::listener(&pool).listen(["a"]).await.unwrap();
    let session = Session::new().set("app.tenant", "7");
    let work = pool.transaction(|| async {
        let before = sql::integer(&pool, "SELECT txid_current()").await?;
        let listener = D::listener(&pool).listen(["a"]).await?;
        let lock = D::lock(&pool, 1).risk_two_leaders().acquire().await?;
        sql::run(&pool, "NOTIFY a, 'committed'; SELECT pg_sleep(1.2)").await?;
        assert_eq!(sql::integer(&pool, "SELECT txid_current()").await?, before);
        assert_eq!(sql::integer(&pool, "SELECT current_setting('app.tenant')::bigint").await?, 7);
        Ok::<_, Error>((listener, lock))
    });
    let (mut inside, lock) = soon(scope(pool.with_session(session, work))).await.unwrap();
    assert_eq!([next(&mut inside).await, next(&mut outside).await], ["a=committed"; 2]);
    assert!(lock.is_held());
}

async fn it_is_refused_where_it_cannot_work<D: Service>() {
    let server = PostgresServer::start();
    let standby = server.start_standby();
    let down = Proxy::start(server.port());
    down.refuse_new();
    let cases = [
        (builder::<D>(&server.url()).sandboxed(), ErrorKind::Misuse, "sandboxed"),
        (builder(&standby.url()), ErrorKind::Misuse, "standby"),
        (builder(&server.url().replace(PASSWORD, "wrong")), ErrorKind::Rejected, "password"),
        (
            builder(&server.url_via(down.port())).checkout_timeout(HASTY),
            ErrorKind::Unreachable,
            "refused",
        ),
    ];
    for (builder, kind, words) in cases {
        let error = D::listener(&builder.build().unwrap()).listen(["a"]).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
}

async fn a_transaction_pooler_is_refused<D: Service>() {
    let server = PostgresServer::start();
    let bouncer = PgBouncer::start(&server, 2);
    let pool = pool::<D>(&format!("{}?pgbouncer=true", bouncer.url()));
    let listening = D::listener(&pool).listen(["a"]).await.unwrap_err();
    for error in [listening, D::lock(&pool, 1).acquire().await.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Misuse);
        assert!(error.to_string().contains("transaction pooler"), "{error}");
    }
}

on_each!(
    names_are_taken_as_they_are,
    channels_come_and_go_while_it_runs,
    a_full_buffer_says_missed_once,
    cancelled_receives_and_pings_lose_nothing,
    missed_follows_the_new_subscription_after_a_restart,
    a_silent_network_is_noticed,
    it_follows_a_switchover,
    a_drop_closes_the_socket_of_a_server_that_does_not_answer,
    it_ends_with_its_pool_and_frees_its_connection,
    it_leaves_the_scope_the_transaction_and_the_session_alone,
    it_is_refused_where_it_cannot_work,
);
on_each!(a_transaction_pooler_is_refused);

type Vault = Box<dyn Fn() -> Ready<Result<Credentials, BoxError>> + Send + Sync>;

#[tokio::test]
async fn each_reconnect_asks_for_credentials_and_outlasts_a_refusal() {
    rotate_the_password(Postgres::credentials).await;
    rotate_the_password(Diesel::credentials).await;
    rotate_the_password(scopepool::sqlx::Sqlx::credentials).await;
}

async fn rotate_the_password<D: Service>(credentials: fn(D, Vault) -> D) {
    let (events, _capture) = Events::capture();
    let server = PostgresServer::start();
    let secret = Arc::new(Mutex::new(PASSWORD));
    let vault = secret.clone();
    let vault = Box::new(move || ready(Ok(Credentials::password(*vault.lock().unwrap()))));
    let pool = Pool::builder(credentials(D::at(&server.url()), vault)).build().unwrap();
    let mut listener = D::listener(&pool).listen(["a"]).await.unwrap();

    server.psql("ALTER ROLE postgres PASSWORD 'rotated'");
    server.psql(&format!("SELECT pg_terminate_backend(pid) {OTHERS}"));
    until(async || events.text().contains("password authentication failed")).await;
    assert_eq!(next(&mut listener).await, "Rejected");
    *secret.lock().unwrap() = "rotated";
    assert_eq!(next(&mut listener).await, "missed");
    server.psql("NOTIFY a, 'heard'");
    assert_eq!(next(&mut listener).await, "a=heard");
}

#[test]
fn a_listener_lives_on_the_pools_own_thread() {
    let db = database();
    let pool = builder::<Postgres>(&db.url()).own_thread().build().unwrap();
    let first = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let mut listener = first.block_on(pool.listener().listen(["a"])).unwrap();
    drop(first);
    db.psql("NOTIFY a, 'heard'");
    assert_eq!(pool.block_on(next(&mut listener)), "a=heard");
}
