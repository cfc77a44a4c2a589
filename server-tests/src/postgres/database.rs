//! A fresh database, for the many tests that do nothing to the server itself.

use std::process::Stdio;
use std::{env, thread};

use super::{PostgresServer, psql, psql_command};

/// Holds a superuser's URL, ending in a database name, of a server that all tests may share.
pub const SHARED_SERVER_VARIABLE: &str = "SCOPEPOOL_TEST_POSTGRES";

/// An empty database that lasts as long as this value.
pub struct Database {
    name: String,
    url: String,
    home: Home,
}

enum Home {
    Shared { admin_url: String },
    Private { _server: PostgresServer },
}

/// Creates a database on the shared server, or on one of its own if none is set.
pub fn database() -> Database {
    let (admin_url, home) = match env::var(SHARED_SERVER_VARIABLE) {
        Ok(admin_url) => (admin_url.clone(), Home::Shared { admin_url }),
        Err(_) => {
            let _server = PostgresServer::start();
            (_server.url(), Home::Private { _server })
        }
    };
    let name = format!("test_{:016x}", fastrand::u64(..));
    let url = with_database(&admin_url, &name).unwrap_or_else(|| {
        panic!("{SHARED_SERVER_VARIABLE} must look like postgres://user:password@host/database")
    });
    psql(&admin_url, &format!("create database {name}"));
    Database { name, url, home }
}

fn with_database(url: &str, name: &str) -> Option<String> {
    let (address, query) = url.split_at(url.find('?').unwrap_or(url.len()));
    let (scheme, address) = address.split_once("://")?;
    let (server, _database) = address.split_once('/')?;
    Some(format!("{scheme}://{server}/{name}{query}"))
}

impl Database {
    pub fn url(&self) -> String {
        self.url.clone()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs [`psql`] in this database.
    #[track_caller]
    pub fn psql(&self, sql: &str) -> String {
        psql(&self.url, sql)
    }
}

impl Drop for Database {
    /// Does not wait. `DROP DATABASE` waits for every login that is under way, and one of those may
    /// need this very thread: all tests would then stand still until it timed out.
    fn drop(&mut self) {
        let Home::Shared { admin_url } = &self.home else { return };
        let sql = format!("drop database {} with (force)", self.name);
        match psql_command(admin_url, &sql).stderr(Stdio::null()).spawn() {
            Ok(mut child) => drop(thread::spawn(move || child.wait())),
            Err(error) => eprintln!("cannot {sql}: {error}"),
        }
    }
}
