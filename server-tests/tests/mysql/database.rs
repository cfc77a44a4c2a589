//! A database for one test, on a server that the tests which overlap it share.

use server_tests::mysql::{MySqlServer, PASSWORD, USER};
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// Weak, because a static is never dropped and the server would outlive the tests.
static SERVER: Mutex<Weak<MySqlServer>> = Mutex::new(Weak::new());

pub struct Database {
    pub server: Arc<MySqlServer>,
    /// Also free for the test's users, roles and locks.
    pub name: String,
}

impl Database {
    /// It has one empty table, `items`.
    pub fn new() -> Self {
        let mut shared = SERVER.lock().unwrap_or_else(PoisonError::into_inner);
        let server = shared.upgrade().unwrap_or_else(|| Arc::new(MySqlServer::start()));
        *shared = Arc::downgrade(&server);
        drop(shared);
        let name = format!("test_{:x}", fastrand::u64(..));
        server.sql(&format!(
            "CREATE DATABASE {name}; \
             CREATE TABLE {name}.items (id INT PRIMARY KEY AUTO_INCREMENT, n INT NOT NULL DEFAULT 0)"
        ));
        Self { server, name }
    }

    pub fn url(&self) -> String {
        self.url_via(self.server.port())
    }

    pub fn url_via(&self, port: u16) -> String {
        format!("mysql://{USER}:{PASSWORD}@127.0.0.1:{port}/{}", self.name)
    }

    /// Makes a user who may use this database and nothing else, and returns its URL.
    pub fn add_user(&self, password: &str) -> String {
        let (name, port) = (&self.name, self.server.port());
        self.server.sql(&format!(
            "CREATE USER {name}@'127.0.0.1' IDENTIFIED BY '{password}'; \
             GRANT ALL ON {name}.* TO {name}@'127.0.0.1'"
        ));
        format!("mysql://{name}:{password}@127.0.0.1:{port}/{name}")
    }
}
