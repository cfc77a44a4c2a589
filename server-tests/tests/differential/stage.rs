//! A server with two databases that are alike: one for the pool, and one for bare connections.

use crate::bare::Bare;
use crate::topics::Topic;
use futures::future::{join, join_all};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::PostgresServer;

const BACKENDS: usize = 3;

/// How the pool reaches the server.
#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    Direct,
    /// Through PgBouncer in transaction mode.
    Pooler,
}

pub struct Stage {
    /// A connection to each database, for setting up and for looking at the data.
    keepers: [Bare; 2],
    pub path: Path,
    server: PostgresServer,
}

impl Stage {
    pub async fn new(path: Path) -> Self {
        let server = PostgresServer::start();
        server.psql(
            "CREATE ROLE clerk; CREATE ROLE boss;
             ALTER ROLE postgres SET search_path = north;
             ALTER ROLE postgres SET app.tenant = nobody;
             ALTER ROLE postgres SET lock_timeout = '20s'",
        );
        server.psql("CREATE DATABASE bare");
        let keepers = [Bare::connect(&server.url()).await, Bare::connect(&bare_url(&server)).await];
        let stage = Self { keepers, path, server };
        stage
            .on_both(
                "SET client_min_messages = warning;
                 ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC;
                 ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO PUBLIC",
            )
            .await;
        stage
    }

    /// Makes the topics' objects anew. Returns the pool's URL, and what must live while it is used.
    pub async fn set_up(&self, topics: &[&Topic]) -> (String, Option<PgBouncer>) {
        let mut setup = Vec::from_iter(topics.iter().map(|topic| topic.setup)).join(";");
        if self.path == Path::Pooler {
            // A SET that no reading can find reaches a pooler's other clients through any pool.
            setup = setup.replace("'SE' || format('T ", "format('SET ");
        }
        self.on_both(&format!(
            "DROP SCHEMA IF EXISTS app, north, south, hr CASCADE;
             CREATE SCHEMA app; CREATE SCHEMA north; GRANT USAGE ON SCHEMA app, north TO PUBLIC;
             {setup}"
        ))
        .await;
        if self.path == Path::Direct {
            return (self.server.url(), None);
        }
        // A new one, so that no program meets what another has left on a backend.
        let pooler = PgBouncer::start(&self.server, BACKENDS);
        open_every_backend(&pooler.url()).await;
        (pooler.url(), Some(pooler))
    }

    pub async fn connect_bare(&self) -> Bare {
        Bare::connect(&bare_url(&self.server)).await
    }

    /// What the pool's database holds, and what the other does.
    pub async fn data(&self, topics: &[&Topic]) -> (Vec<String>, Vec<String>) {
        let queries = topics.iter().flat_map(|topic| topic.data);
        let as_text = queries.map(|query| format!("SELECT it::text FROM ({query}) it ORDER BY 1;"));
        self.on_both(&as_text.collect::<String>()).await
    }

    async fn on_both(&self, sql: &str) -> (Vec<String>, Vec<String>) {
        join(self.keepers[0].run(sql), self.keepers[1].run(sql)).await
    }
}

fn bare_url(server: &PostgresServer) -> String {
    format!("{}/bare", server.url().strip_suffix("/postgres").unwrap())
}

/// PgBouncer opens a backend only when all the others are busy.
async fn open_every_backend(url: &str) {
    let clients = join_all((0..BACKENDS).map(|_| Bare::connect(url))).await;
    for sql in ["BEGIN", "COMMIT"] {
        for client in &clients {
            client.run(sql).await;
        }
    }
}
