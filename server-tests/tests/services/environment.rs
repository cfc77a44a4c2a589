//! `from_env`, in child processes that have only the variables which a test gives them.

use crate::{Service, on_each, sql};
use scopepool::diesel::Diesel;
use scopepool::postgres::Postgres;
use scopepool::sqlx::Sqlx;
use scopepool::{Error, Pool};
use server_tests::postgres::{PostgresServer, Shutdown, Tls};
use server_tests::proxy::Proxy;
use std::any::type_name;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, fmt};
use tempfile::TempDir;

/// Every password here contains it, and no output may.
const SECRET: &str = "s3cr3t";
const PASSWORD: &str = r"s3cr3t:a\b c&d";
const IN_FILE: &str = r"s3cr3t\:a\\b c&d";
const DRIVER: &str = "CHILD_DRIVER";
/// What the child asserts of its session.
const CONDITION: &str = "CHILD_CONDITION";
/// A password file that the child puts in place after its first connect.
const ROTATED: &str = "CHILD_ROTATED";
/// What the child gives to `from_url`, in place of calling `from_env`.
const URL: &str = "CHILD_URL";
const ANN_IN_SHOP: &str = "current_user = 'ann' AND current_database() = 'shop'";

/// The children run this test too, as their `main`.
#[tokio::test]
async fn an_environment_that_names_no_server_is_an_error() {
    match env::var(DRIVER) {
        Ok(name) if name == type_name::<Postgres>() => child::<Postgres>().await,
        Ok(name) if name == type_name::<Diesel>() => child::<Diesel>().await,
        Ok(_) => child::<Sqlx>().await,
        Err(_) => {
            let nothing = Process::default().with("DATABASE_URL", "\n").with("PGHOST", "");
            nothing.is_refused::<Postgres>("DATABASE_URL is not set");
            nothing.is_refused::<Sqlx>("DATABASE_URL is not set");
        }
    }
}

async fn child<D: Service>() {
    tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).init();
    let run = async {
        let driver = env::var(URL).map_or_else(|_| D::from_env(), |url| Ok(D::at(&url)))?;
        let pool = Pool::builder(driver).checkout_timeout(crate::PATIENCE).build()?;
        println!("{:?}", pool.driver());
        if let Ok(rotated) = env::var(ROTATED) {
            println!("at first: {:?}", pool.ready().await);
            fs::rename(rotated, env::var("PGPASSFILE").unwrap()).unwrap();
            return holds(&Pool::builder(pool.driver().clone()).build()?).await;
        }
        holds(&pool).await
    };
    println!("result: {:?}", run.await);
}

async fn holds<D: Service>(pool: &Pool<D>) -> Result<i64, Error> {
    sql::integer(pool, format!("SELECT ({})::int::bigint", env::var(CONDITION).unwrap())).await
}

#[derive(Clone, Default)]
struct Process(Vec<(&'static str, OsString)>);

impl Process {
    /// All that it takes to log in, but for the password.
    fn at(server: &PostgresServer) -> Self {
        let process = Self::default().with("PGHOST", "127.0.0.1").with("PGPORT", server.port());
        process.with("PGUSER", "ann").with("PGDATABASE", "shop")
    }

    fn with(&self, name: &'static str, value: impl fmt::Display) -> Self {
        self.with_os(name, value.to_string())
    }

    fn with_os(&self, name: &'static str, value: impl Into<OsString>) -> Self {
        Self([self.0.clone(), vec![(name, value.into())]].concat())
    }

    #[track_caller]
    fn run<D>(&self, condition: &str, expected: &str) -> String {
        let home = TempDir::new().unwrap();
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", "environment::an_environment_that_names_no_server_is_an_error"])
            .arg("--nocapture")
            .env_clear()
            .envs([(DRIVER, type_name::<D>()), (CONDITION, condition)])
            .env("HOME", home.path())
            .envs(self.0.clone())
            .output()
            .unwrap();
        let output = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.contains(&format!("result: {expected}")), "{:?}\n{output}", self.0);
        assert!(!output.contains(SECRET), "{output}");
        output
    }

    #[track_caller]
    fn connects<D>(&self, condition: &str) -> String {
        self.run::<D>(condition, "Ok(1)")
    }

    #[track_caller]
    fn is_rejected<D>(&self) -> String {
        self.run::<D>("true", "Err(Rejected")
    }

    #[track_caller]
    fn is_refused<D>(&self, words: &str) {
        let output = self.run::<D>("true", "Err(Config");
        assert!(output.contains(words), "{words}: {output}");
    }
}

fn with_ann(server: PostgresServer) -> PostgresServer {
    server.psql(&format!("CREATE ROLE ann LOGIN PASSWORD '{PASSWORD}'"));
    server.psql("CREATE DATABASE shop");
    server.psql("CREATE DATABASE ann");
    server
}

fn write(path: &Path, mode: u32, contents: &str) {
    fs::write(path, contents).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

async fn variables_give_what_the_url_leaves_out<D: Service>() {
    let server = with_ann(PostgresServer::start());
    let port = server.port();
    let all = Process::at(&server).with("PGPASSWORD", PASSWORD);
    all.with("PGAPPNAME", "it's me").with("PGOPTIONS", "-c work_mem=7MB").with("PGCONNECT_TIMEOUT", 60).connects::<D>(&format!(
        "{ANN_IN_SHOP} AND current_setting('application_name') = 'it''s me' AND current_setting('work_mem') = '7MB'"
    ));
    all.with("PGHOST", "")
        .with("PGHOSTADDR", "127.0.0.1")
        .connects::<D>("inet_client_addr() IS NOT NULL");
    all.with_os("PGHOST", server.socket_dir()).connects::<D>("inet_client_addr() IS NULL");
    all.with("DATABASE_URL", "postgres://127.0.0.1/postgres")
        .connects::<D>("current_user = 'ann' AND current_database() = 'postgres'");

    // The URL has the last word, even over variables that would be errors.
    let url =
        format!("postgres://ann:s3cr3t%3Aa%5Cb%20c%26d@127.0.0.1:{port}/shop?sslmode=disable\n");
    let overruled =
        all.with("DATABASE_URL", url).with("PGPASSWORD", "s3cr3t-wrong").with("PGUSER", "bob");
    overruled.with("PGPORT", "none").with("PGSSLMODE", "require").connects::<D>(ANN_IN_SHOP);

    let mut untidy = all.clone();
    untidy.0.iter_mut().for_each(|(_, value)| value.push("\r\n"));
    for name in ["DATABASE_URL", "PGSERVICE", "PGSSLMODE", "PGOPTIONS", "PGPASSFILE", "PGHOSTADDR"]
    {
        untidy = untidy.with(name, "");
    }
    untidy.with("PGGSSENCMODE", "disable").with("PGTZ", "UTC").connects::<D>(ANN_IN_SHOP);
    all.with("PGDATABASE", "").connects::<D>("current_database() = 'ann'");
}

async fn a_variable_that_cannot_be_obeyed_is_named<D: Service>() {
    let server = PostgresServer::start();
    let process = Process::at(&server).with("PGPASSWORD", PASSWORD);
    let cases = [
        ("PGSERVICE", "shop"),
        ("PGREQUIRESSL", "1"),
        ("PGREQUIREAUTH", "scram-sha-256"),
        ("PGGSSENCMODE", "require"),
        ("PGSSLCRL", "revoked.pem"),
        ("PGSSLMODE", "requre"),
        ("PGPORT", "54 32"),
        ("PGPORT", "0"),
        ("PGHOSTADDR", "localhost"),
        ("PGTARGETSESSIONATTRS", "secondary"),
        ("PGCHANNELBINDING", "always"),
        ("PGUSER", "ann password=s3cr3t"),
        ("DATABASE_URL", "mysql://ann:s3cr3t@127.0.0.1"),
        ("DATABASE_URL", "postgres://ann:12/s3cr3t@127.0.0.1"),
    ];
    for (name, value) in cases {
        process.with(name, value).is_refused::<D>(&format!("environment: {name}"));
    }
    for name in ["DATABASE_URL", "PGPASSWORD", "PGHOST"] {
        let process = process.with_os(name, OsStr::from_bytes(b"s3cr3t\xff"));
        process.is_refused::<D>(&format!("{name} is not UTF-8"));
    }
}

async fn the_password_file_is_the_last_resort<D: Service>() {
    let mut server = with_ann(PostgresServer::start());
    let (home, port) = (TempDir::new().unwrap(), server.port());
    let (default, named) = (home.path().join(".pgpass"), home.path().join("named"));
    let lines = format!(
        "# *:*:*:*:s3cr3t-comment\r\n127.0.0.1:s3cr3t-malformed\r\n*:1:*:*:s3cr3t-port\r\n*:*:*:bob:s3cr3t-bob\r\n\
         127.0.0.1:{port}:shop:ann:{IN_FILE}\r\nlocalhost:*:ann:*:{IN_FILE}\r\n*:*:*:*:s3cr3t-last"
    );
    write(&default, 0o600, &lines);
    let process = Process::at(&server).with_os("HOME", home.path());
    process.with("PGPASSWORD", "").connects::<D>(ANN_IN_SHOP);
    process.with("PGHOST", "").with("PGHOSTADDR", "127.0.0.1").connects::<D>(ANN_IN_SHOP);
    process
        .with("DATABASE_URL", format!("postgres://ann@127.0.0.1:{port}/shop"))
        .connects::<D>(ANN_IN_SHOP);
    process
        .with(URL, format!("postgres://ann@127.0.0.1:{port}/shop"))
        .connects::<Sqlx>(ANN_IN_SHOP);
    process.with("PGPASSWORD", "s3cr3t-wrong").is_rejected::<D>();
    process.with("PGDATABASE", "postgres").is_rejected::<D>();

    // A file that is named takes the default's place, whatever becomes of it.
    let with_named = process.with_os("PGPASSFILE", &named);
    assert!(with_named.is_rejected::<D>().contains("named is ignored"));
    write(&named, 0o640, &lines);
    assert!(with_named.is_rejected::<D>().contains("chmod 600"));
    write(&named, 0o400, &lines);
    with_named.connects::<D>(ANN_IN_SHOP);

    server.write("pg_hba.conf", "local all postgres trust\nlocal all ann scram-sha-256\n");
    server.restart(Shutdown::Fast);
    let by_socket = process.with_os("PGHOST", server.socket_dir());
    by_socket.with("PGDATABASE", "").connects::<D>("current_database() = 'ann'");
    by_socket.is_rejected::<D>();
}

async fn tls_is_what_the_variables_ask_for<D: Service>() {
    let server = with_ann(PostgresServer::start_with_tls(Tls::Offered));
    let process = Process::at(&server).with("PGPASSWORD", PASSWORD);
    let encrypted = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    process.with("PGSSLMODE", "disable").connects::<D>(&format!("NOT ({encrypted})"));
    let strict = process.with("PGSSLMODE", "verify-full\n");
    let strict = strict.with("PGSSLROOTCERT", format!("{}\n", server.ca_path().display()));
    strict.with("PGHOST", "localhost").with("PGHOSTADDR", "127.0.0.1").connects::<D>(encrypted);
    // The certificate is not for this name.
    strict.is_rejected::<D>();
}

on_each!(
    variables_give_what_the_url_leaves_out,
    a_variable_that_cannot_be_obeyed_is_named,
    the_password_file_is_the_last_resort,
    tls_is_what_the_variables_ask_for,
);

#[test]
fn each_of_several_hosts_has_its_own_password_read_at_each_login() {
    let server = with_ann(PostgresServer::start());
    let (dir, port, other) = (TempDir::new().unwrap(), server.port(), Proxy::start(server.port()));
    let (file, rotated) = (dir.path().join("file"), dir.path().join("rotated"));
    write(&file, 0o600, "*:*:*:*:s3cr3t-old");
    write(&rotated, 0o600, &format!("*:{}:*:*:s3cr3t-other\n*:{port}:*:*:{IN_FILE}", other.port()));
    let process = Process::at(&server).with("PGHOST", "127.0.0.1,127.0.0.1");
    let process =
        process.with("PGPORT", format!("{},{port}", other.port())).with_os("PGPASSFILE", file);
    let output = process.with_os(ROTATED, rotated).connects::<Postgres>(ANN_IN_SHOP);
    assert!(output.contains("at first: Err(Rejected"), "{output}");
}

#[test]
fn what_only_some_drivers_can_do_is_done_or_refused() {
    let server = with_ann(PostgresServer::start());
    let process = Process::at(&server).with("PGPASSWORD", PASSWORD);
    let styled = process.with("PGTZ", "Asia/Tokyo").with("PGDATESTYLE", "ISO, DMY");
    styled.connects::<Postgres>(
        "current_setting('TimeZone') || current_setting('DateStyle') = 'Asia/TokyoISO, DMY'",
    );
    process.with("PGTARGETSESSIONATTRS", "read-write").connects::<Postgres>(ANN_IN_SHOP);
    process
        .with("DATABASE_URL", "postgres://?ssl=true")
        .with("PGSSLMODE", "disable")
        .is_rejected::<Postgres>();
    process.with("PGSSLCERT", "client.pem").is_refused::<Postgres>("PGSSLCERT: ");
    let pem = "-----BEGIN PRIVATE KEY-----\ns3cr3t\n-----END PRIVATE KEY-----";
    process.with("PGSSLCERT", pem).with("PGSSLKEY", pem).is_refused::<Postgres>("PGSSLKEY");
    process.with("PGTZ", "Asia/Tokyo").is_refused::<Sqlx>("PGTZ");
    for (name, value) in [("PGTARGETSESSIONATTRS", "read-write"), ("PGHOST", "127.0.0.1,127.0.0.1")]
    {
        process.with(name, value).connects::<Sqlx>(ANN_IN_SHOP);
    }
    process
        .with("DATABASE_URL", "postgres://?ssl=false")
        .with("PGSSLMODE", "require")
        .is_rejected::<Sqlx>();
    process.with("PGCHANNELBINDING", "require").is_rejected::<Sqlx>();
}
