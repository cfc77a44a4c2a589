//! A listener or an advisory lock runs no query of Diesel's, so it has the `postgres` driver's connection.

use super::error::from_postgres;
use super::{Diesel, DieselError};
use crate::drivers::dedicated::{Dedicates, dedicated_methods};
use crate::listen::Notification;
use crate::postgres::Postgres;

impl Dedicates for Diesel {
    type Raw = <Postgres as Dedicates>::Raw;

    fn is_behind_pooler(&self) -> bool {
        self.postgres.is_behind_pooler()
    }

    fn is_behind_proxy(raw: &Self::Raw) -> bool {
        Postgres::is_behind_proxy(raw)
    }

    async fn open(&self) -> Result<Self::Raw, DieselError> {
        self.postgres.open().await.map_err(from_postgres)
    }

    async fn ask(raw: &mut Self::Raw, sql: &str) -> Result<Option<i64>, DieselError> {
        Postgres::ask(raw, sql).await.map_err(from_postgres)
    }

    async fn receive(raw: &mut Self::Raw) -> Result<Notification, DieselError> {
        Postgres::receive(raw).await.map_err(from_postgres)
    }
}

dedicated_methods!(Diesel);
