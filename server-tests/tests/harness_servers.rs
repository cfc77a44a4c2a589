//! Each server that the harness starts answers, and goes away with its value.

use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};

use server_tests::mysql::MySqlServer;
use server_tests::pgbouncer::PgBouncer;
use server_tests::port::loopback;
use server_tests::postgres::{self, PASSWORD, PostgresServer, Shutdown, Tls, psql, try_psql};
use server_tests::program;
use server_tests::redis::RedisServer;
use server_tests::wait::eventually;

#[test]
fn postgres_checks_passwords_and_keeps_its_data_over_restarts() {
    let mut server = PostgresServer::start();
    let url = server.url();
    let refusal = try_psql(&url.replace(PASSWORD, "wrong"), "select 1").unwrap_err();
    assert!(refusal.contains("authentication failed"), "{refusal}");

    server.psql("create table t as select 7 as n");
    server.stop(Shutdown::Immediate);
    assert!(try_psql(&url, "select 1").is_err());
    server.start_again();
    assert!(server.log().contains("automatic recovery"));
    server.restart(Shutdown::Fast);
    assert!(server.log().contains("fast shutdown"));
    assert_eq!(psql(&url, "select n from t"), "7");
}

#[test]
fn servers_from_one_template_are_unrelated() {
    let servers = [(); 2].map(|()| PostgresServer::start());
    servers[0].psql("create table t ()");
    assert_eq!(servers[1].psql("select to_regclass('t') is null"), "t");
    let identifier = "select system_identifier from pg_control_system()";
    assert_ne!(servers[0].psql(identifier), servers[1].psql(identifier));
}

#[test]
fn a_promoted_standby_has_every_commit() {
    let mut primary = PostgresServer::start();
    let standby = primary.start_standby();
    primary.psql("create table t as select 1 as n");
    assert_eq!(standby.psql("select n, pg_is_in_recovery() from t"), "1|t");
    primary.stop(Shutdown::Immediate);
    standby.promote();
    psql(&standby.url(), "insert into t values (2)");
    assert_eq!(standby.psql("select sum(n) from t"), "3");
}

#[test]
fn the_tls_certificate_is_for_localhost_only() {
    let server = PostgresServer::start_with_tls(Tls::Required);
    let (url, authority) = (server.url(), server.ca_path());
    let by_address = format!("{url}?sslmode=verify-full&sslrootcert={}", authority.display());
    let by_name = by_address.replace("127.0.0.1", "localhost");
    let encrypted = "select ssl from pg_stat_ssl where pid = pg_backend_pid()";
    assert_eq!(psql(&by_name, encrypted), "t");
    let mismatch = try_psql(&by_address, encrypted).unwrap_err();
    assert!(mismatch.contains("does not match host name"), "{mismatch}");
    let refusal = try_psql(&format!("{url}?sslmode=disable"), encrypted).unwrap_err();
    assert!(refusal.contains("no pg_hba.conf entry"), "{refusal}");
}

#[test]
fn a_fresh_database_is_empty_and_goes_with_its_value() {
    let (first, second) = (postgres::database(), postgres::database());
    assert_eq!(first.psql("select current_database()"), first.name());
    first.psql("create table t ()");
    assert_eq!(second.psql("select to_regclass('t') is null"), "t");
    let url = first.url();
    drop(first);
    assert!(eventually(|| try_psql(&url, "select 1").is_err()));
}

#[test]
fn a_panic_stops_the_server_and_removes_its_files() {
    let server = PostgresServer::start();
    let (address, dir) = (loopback(server.port()), server.socket_dir().to_owned());
    let test = AssertUnwindSafe(move || server.psql("not sql"));
    assert!(catch_unwind(test).is_err());
    assert!(TcpStream::connect(address).is_err());
    assert!(!dir.exists());
}

#[test]
#[should_panic(expected = "install `its-package`")]
fn a_missing_program_names_its_package() {
    program::command("scopepool-no-such-server", "its-package");
}

#[test]
fn pgbouncer_lends_one_backend_to_successive_clients() {
    let server = PostgresServer::start();
    let bouncer = PgBouncer::start(&server, 1);
    let backend = || psql(&bouncer.url(), "select pg_backend_pid()");
    assert_eq!(backend(), backend());
    let console = format!("{}?dbname=pgbouncer", bouncer.url());
    assert!(psql(&console, "show config").contains("pool_mode|transaction"));
}

#[test]
fn redis_answers_under_each_kind_of_login() {
    for (server, user, is_open) in [
        (RedisServer::start(), "default", true),
        (RedisServer::start_with_password("pw"), "default", false),
        (RedisServer::start_with_user("app", "pw"), "app", false),
    ] {
        assert_eq!(server.cli(&["acl", "whoami"]), user);
        let mut anonymous = program::command("redis-cli", "redis-server");
        anonymous.args(["-e", "-p", &server.port().to_string(), "ping"]);
        assert_eq!(program::try_run(&mut anonymous).is_ok(), is_open);
    }
}

#[test]
fn mariadb_keeps_its_data_over_a_restart() {
    let mut server = MySqlServer::start();
    server.sql("create table t (n int); insert into t values (7)");
    server.restart();
    assert!(server.log().contains("Shutdown complete"));
    assert_eq!(server.sql("select n from t"), "7");
}
