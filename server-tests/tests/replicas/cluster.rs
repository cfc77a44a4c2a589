//! A primary and two standbys, with a login that has no special rights.

use crate::client::Client;
use crate::{PATIENCE, until};
use scopepool::{Builder, Pool, ReplicaState};
use server_tests::postgres::PostgresServer;
use server_tests::wait::eventually;

pub const PORT: &str = "SELECT inet_server_port()::bigint AS it";
pub const ROWS: &str = "SELECT count(*) AS it FROM notes";
pub const INSERT: &str = "INSERT INTO notes DEFAULT VALUES";

pub struct Cluster {
    pub primary: PostgresServer,
    pub standbys: [PostgresServer; 2],
}

pub fn url(port: u16) -> String {
    format!("postgres://app@127.0.0.1:{port}/postgres?sslmode=disable")
}

pub fn port(server: &PostgresServer) -> i64 {
    server.port().into()
}

/// Patient, because a server can take long on a busy machine.
pub fn builder<D: Client>(url: &str) -> Builder<D> {
    Pool::builder(D::at(url)).max_size(4).checkout_timeout(PATIENCE).ping_timeout(PATIENCE)
}

impl Cluster {
    pub fn start() -> Self {
        let primary = PostgresServer::start();
        primary.psql(
            "CREATE ROLE app LOGIN; GRANT ALL ON SCHEMA public TO app; SET ROLE app;
             CREATE TABLE notes (id bigserial PRIMARY KEY);
             CREATE FUNCTION add_note() RETURNS bigint LANGUAGE sql
                 AS 'INSERT INTO notes DEFAULT VALUES RETURNING id';
             CREATE FUNCTION count_notes() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM notes';
             CREATE PROCEDURE note() LANGUAGE sql AS 'INSERT INTO notes DEFAULT VALUES'",
        );
        // In a debug build, a password would take longer to check than most of these tests to run.
        let access =
            "local all all trust\nlocal replication all trust\nhost all app 127.0.0.1/32 trust";
        primary
            .write("pg_hba.conf", &format!("{access}\nhost all all 127.0.0.1/32 scram-sha-256\n"));
        primary.psql("SELECT pg_reload_conf()");
        let standbys = [(); 2].map(|()| primary.start_replica());
        Self { primary, standbys }
    }

    pub fn builder<D: Client>(&self) -> Builder<D> {
        let add =
            |builder: Builder<D>, it: &PostgresServer| builder.replica(D::at(&url(it.port())));
        self.standbys.iter().fold(builder(&url(self.primary.port())), add)
    }

    pub async fn pool<D: Client>(&self) -> Pool<D> {
        serving(self.builder()).await
    }

    pub fn pause_replay(&self, standby: usize) {
        let standby = &self.standbys[standby];
        standby.psql("SELECT pg_wal_replay_pause()");
        assert!(eventually(|| standby.psql("SELECT pg_get_wal_replay_pause_state()") == "paused"));
    }

    pub fn resume_replay(&self, standby: usize) {
        self.standbys[standby].psql("SELECT pg_wal_replay_resume()");
    }

    pub fn is_standby(&self, port: i64) -> bool {
        self.standbys.iter().any(|standby| i64::from(standby.port()) == port)
    }
}

pub async fn serving<D: Client>(builder: Builder<D>) -> Pool<D> {
    let pool = builder.build().unwrap();
    pool.ready().await.unwrap();
    until(async || states(&pool).iter().all(|state| *state == ReplicaState::Serving)).await;
    pool
}

pub fn states<D: Client>(pool: &Pool<D>) -> Vec<ReplicaState> {
    pool.replica_status().iter().map(|status| status.replica.unwrap()).collect()
}

pub async fn read<D: Client>(pool: &Pool<D>, sql: &str) -> i64 {
    pool.on_replica(D::it(pool, sql)).await.unwrap()
}
