//! `#[scopepool::test]`, seen from outside the process that runs it.

mod subjects;

use server_tests::mysql::MySqlServer;
use server_tests::port::Port;
use server_tests::postgres::{PASSWORD, PostgresServer, psql};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::{env, fs};
use tempfile::TempDir;

enum Server {
    Postgres(PostgresServer),
    MySql(MySqlServer),
    Sqlite,
}

/// A server, and a folder in which the children run and keep their temporary files.
struct Stage {
    server: Server,
    url: String,
    folder: TempDir,
}

impl Stage {
    fn new(driver: &str) -> Self {
        let server = match driver {
            "mysql" => Server::MySql(MySqlServer::start()),
            "sqlite" => Server::Sqlite,
            _ => Server::Postgres(PostgresServer::start()),
        };
        let url = match &server {
            Server::Postgres(server) => server.url(),
            Server::MySql(server) => server.url(),
            Server::Sqlite => String::new(),
        };
        Self { server, url, folder: tempfile::tempdir().unwrap() }
    }

    fn command(&self, subjects: &str) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([&format!("subjects::{subjects}"), "--ignored", "--nocapture"]);
        command.env_clear().env("DATABASE_URL", &self.url).env("TMPDIR", self.folder.path());
        command.current_dir(self.folder.path()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn databases(&self) -> Vec<String> {
        let names = match &self.server {
            Server::Postgres(server) => server.psql("SELECT datname FROM pg_database"),
            Server::MySql(server) => server.sql("SHOW DATABASES"),
            Server::Sqlite => {
                let entries = fs::read_dir(self.folder.path()).unwrap();
                entries.map(|it| format!("{}\n", it.unwrap().file_name().display())).collect()
            }
        };
        let ours =
            names.lines().filter(|it| it.starts_with("scopepool_") && !it.contains("template"));
        ours.map(str::to_owned).collect()
    }

    /// Puts a database of the user's own in the place of one that was kept.
    fn replace(&self, name: &str) {
        let (drop, create) = (format!("DROP DATABASE {name}"), format!("CREATE DATABASE {name}"));
        match &self.server {
            Server::Postgres(server) => _ = (server.psql(&drop), server.psql(&create)),
            Server::MySql(server) => _ = server.sql(&format!("{drop}; {create}")),
            Server::Sqlite => fs::remove_file(self.folder.path().join(name).join("label")).unwrap(),
        }
    }

    fn stamp_in(&self, name: &str) -> String {
        match &self.server {
            Server::Postgres(server) => {
                psql(&format!("{}?dbname={name}", server.url()), "SELECT * FROM stamps")
            }
            Server::MySql(server) => server.sql(&format!("SELECT * FROM {name}.stamps")),
            Server::Sqlite => {
                let path = self.folder.path().join(name).join("test.db");
                let raw = scopepool::sqlite::rusqlite::Connection::open(path).unwrap();
                raw.query_row("SELECT * FROM stamps", (), |row| row.get(0)).unwrap()
            }
        }
    }

    /// Waits until the server has seen the children's sessions end.
    fn settle(&self) {
        let others = || {
            match &self.server {
            Server::Postgres(server) => server.psql("SELECT count(client_addr) FROM pg_stat_activity"),
            Server::MySql(server) => server.sql(
                "SELECT count(*) FROM information_schema.processlist WHERE id <> connection_id() AND host LIKE '%:%'",
            ),
            Server::Sqlite => "0".to_owned(),
        }
        };
        assert!(server_tests::wait::eventually(|| others() == "0"));
    }
}

#[track_caller]
fn finish(child: Child, must_pass: bool) -> String {
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() == must_pass && !text.contains("running 0 tests"), "{text}");
    text
}

#[track_caller]
fn passes(command: &mut Command) -> String {
    finish(command.spawn().unwrap(), true)
}

#[track_caller]
fn fails(command: &mut Command, words: &str) -> String {
    let text = finish(command.spawn().unwrap(), false);
    assert!(text.contains(words), "{words:?} is not in {text}");
    text
}

fn follow_the_databases_of(driver: &str) {
    let stage = Stage::new(driver);
    let side_by_side =
        [(); 3].map(|()| stage.command(&format!("{driver}::passes")).spawn().unwrap());
    for child in side_by_side {
        finish(child, true);
    }
    assert_eq!(stage.databases(), [""; 0]);

    let ending = |how| {
        stage.settle();
        let mut command = stage.command(&format!("{driver}::fails_on_request"));
        command.env("ENDING", how);
        command
    };
    let mut kept = String::new();
    for how in ["panic", "error"] {
        let text = fails(&mut ending(how), "as asked");
        [kept] = stage.databases().try_into().unwrap();
        assert!(text.contains(&kept) && kept.contains("fails_on_request"), "{text}");
        assert_eq!(stage.stamp_in(&kept), "evidence");
    }
    stage.replace(&kept);

    // It is under way and has no connection to its database, while the same test starts and ends elsewhere.
    let (mut first, mut second) = (ending("wait"), ending("pass"));
    let mut waiting = first.stdin(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(waiting.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("waiting")));
    passes(&mut second);
    assert_eq!(stage.databases().len(), 2);
    waiting.kill().unwrap();
    waiting.wait().unwrap();
    passes(&mut ending("pass"));
    assert_eq!(stage.databases(), [kept]);

    fails(&mut stage.command(&format!("{driver}::has_an_open_fixture")), "lack its COMMIT");
}

macro_rules! on_each_driver {
    ($($driver:ident),*) => {
        mod a_database_is_dropped_after_a_pass_and_kept_after_a_failure {$(
            #[test]
            fn $driver() {
                super::follow_the_databases_of(stringify!($driver));
            }
        )*}
    };
}
on_each_driver!(postgres, sqlx, diesel, mysql, sqlite);

#[test]
fn libraries_find_their_migrations_and_transactions_are_real() {
    let stage = Stage::new("postgres");
    let mut command = stage.command("more_");
    assert!(passes(command.current_dir(env!("CARGO_MANIFEST_DIR"))).contains("6 passed"));
    assert_eq!(stage.databases(), [""; 0]);
}

#[test]
fn a_template_serves_until_its_migrations_change_and_only_if_a_copy_is_whole() {
    let stage = Stage::new("postgres");
    let folder = stage.folder.path().join("changing");
    fs::create_dir(&folder).unwrap();
    let command = || {
        let mut command = stage.command("shows_its_stamp");
        command.env_remove("DATABASE_URL").env("OTHER_URL", &stage.url);
        command
    };
    let stamp =
        |text: String| text.split("stamp: ").nth(1).unwrap().lines().next().unwrap().to_owned();
    let stamps = |sql: &str| {
        let whole = format!("CREATE TABLE stamps AS SELECT random()::text AS stamp; {sql}");
        fs::write(folder.join("1_stamp.sql"), whole).unwrap();
        [(); 2].map(|()| command().spawn().unwrap()).map(|child| stamp(finish(child, true)))
    };
    let stale = "scopepool_test_template_old";
    psql(&stage.url, &format!("CREATE DATABASE {stale}"));
    let label = format!("Made by #[scopepool::test], which may drop it: {stale} elsewhere 20000");
    psql(&stage.url, &format!("COMMENT ON DATABASE {stale} IS '{label}'"));
    let mut seen = Vec::new();
    for change in 0..4 {
        let [one, other] = stamps(&format!("-- {change}"));
        assert!(one == other && !seen.contains(&one), "{one} {other} {seen:?}");
        seen.push(one);
    }
    let templates =
        "SELECT count(*) FROM pg_database WHERE datname LIKE 'scopepool_test_template%'";
    assert_eq!(psql(&stage.url, templates), "3");

    let setting = "DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET work_mem = 7168', current_database()); END $$";
    assert!(stamps(setting).iter().all(|stamp| stamp.ends_with(" 7MB")));

    fs::write(folder.join("2_broken.sql"), "SELECT nonsense").unwrap();
    let text = fails(&mut command(), "the migration 2_broken.sql failed");
    assert!(text.contains("\"nonsense\" does not exist"), "{text}");
    assert_eq!(stage.databases(), [""; 0]);
}

#[test]
fn bad_input_is_named_and_leaves_nothing() {
    let stage = Stage::new("postgres");
    fails(&mut stage.command("names_a_missing_folder"), "absent: No such file");
    let with_url = |url: &str, words| {
        let text = fails(stage.command("postgres::passes").env("DATABASE_URL", url), words);
        assert!(!text.contains("hunter2"), "{text}");
    };
    psql(&stage.url, "CREATE ROLE ann LOGIN PASSWORD 'hunter2'");
    with_url(&stage.url.replace(&format!("postgres:{PASSWORD}@"), "ann:hunter2@"), "CREATEDB");
    with_url(&stage.url.replace(PASSWORD, "hunter2"), "password authentication failed");
    with_url("mysql://ann:hunter2@127.0.0.1/shop", "scheme");
    with_url("", "DATABASE_URL is not set");
    fails(stage.command("postgres::passes").env("PGREQUIRESSL", "1"), "PGREQUIRESSL");
    let closed = Port::reserve();
    with_url(&format!("postgres://ann:hunter2@127.0.0.1:{}/shop", closed.number()), "refused");
    assert_eq!(stage.databases(), [""; 0]);

    fs::write(
        stage.folder.path().join(".env"),
        format!(
            "\u{feff}PGPASSWORD={PASSWORD}\nDATABASE_URL={}\n",
            stage.url.replace(PASSWORD, "")
        ),
    )
    .unwrap();
    passes(stage.command("postgres::passes").env_remove("DATABASE_URL"));
    fails(&mut stage.command("lacks_the_usual_folder"), "migrations is missing");
}

#[test]
fn a_mysql_user_without_the_right_is_told_what_to_grant() {
    let stage = Stage::new("mysql");
    let Server::MySql(server) = &stage.server else { unreachable!() };
    server.sql("CREATE USER ann@'127.0.0.1' IDENTIFIED BY 'hunter2'");
    let mut command = stage.command("mysql::passes");
    command.env("DATABASE_URL", format!("mysql://ann:hunter2@127.0.0.1:{}/absent", server.port()));
    fails(&mut command, "needs all rights on `scopepool_test_%`.*");
    server.sql("GRANT ALL ON `scopepool_test_%`.* TO ann@'127.0.0.1'");
    passes(&mut command);
    assert_eq!(stage.databases(), [""; 0]);
}
