//! The other side of the comparison: a fresh connection that caches nothing.

use crate::client::{Answer, Failure, Request, show};
use crate::program::{Route, Settings};
use scopepool::postgres::tokio_postgres::{self, Client, NoTls, SimpleQueryMessage};

pub struct Bare(Client);

/// Each name of a session, with its declared value and the one before.
pub type Replaced = Vec<(&'static str, &'static str, String)>;

impl Bare {
    pub async fn connect(url: &str) -> Self {
        let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
        tokio::spawn(connection);
        Self(client)
    }

    pub async fn send(&self, request: Request<'_>, with_types: bool) -> Answer {
        self.0.clear_type_cache();
        let rows = match request.route {
            Route::Query | Route::QueryUnderRun => {
                self.0.query(request.sql, &request.parameters()).await
            }
            Route::Batch | Route::BatchUnderRun => {
                self.0.batch_execute(request.sql).await.map(|()| Vec::new())
            }
        };
        let failure = |error: tokio_postgres::Error| {
            let error = error.as_db_error().expect("only the server fails a bare statement");
            Failure::Server { sqlstate: error.code().code().into(), words: error.to_string() }
        };
        Ok(rows.map_err(failure)?.iter().map(|row| show(row, with_types)).collect())
    }

    /// Runs SQL that cannot fail, and returns the first column of its rows.
    pub async fn run(&self, sql: &str) -> Vec<String> {
        let messages = self.0.simple_query(sql).await.unwrap_or_else(|it| panic!("{sql}: {it:?}"));
        let first_column = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or("NULL").to_owned()),
            _ => None,
        };
        messages.into_iter().filter_map(first_column).collect()
    }

    /// Does by hand what a declared session does.
    pub async fn declare(&self, settings: &Settings, in_transaction: bool) -> Replaced {
        let mut replaced = Replaced::new();
        for &(name, value) in settings {
            replaced.push((name, value, self.get(name).await));
            self.set(name, value, in_transaction).await;
        }
        replaced
    }

    pub async fn put_back(&self, replaced: Replaced, in_transaction: bool) {
        for (name, declared, before) in replaced {
            // What a statement has set meanwhile would outlast a local value.
            let is_local = in_transaction && self.get(name).await == declared;
            self.set(name, &before, is_local).await;
        }
    }

    /// Unlike a query, `SHOW` takes no snapshot.
    async fn get(&self, name: &str) -> String {
        self.run(&format!("SHOW {name}")).await.remove(0)
    }

    async fn set(&self, name: &str, value: &str, is_local: bool) {
        let extent = if is_local { "LOCAL" } else { "SESSION" };
        self.run(&format!("SET {extent} {name} = '{value}'")).await;
    }
}
