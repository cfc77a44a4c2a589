//! Probes for Redis, and for any driver that hands out its connections.

use scopepool::conformance::Probes;
use scopepool::redis::redis::{Cmd, FromRedisValue, RedisError, cmd};
use scopepool::redis::{Redis, RedisConnection};
use scopepool::{BoxError, Conn, Driver};

pub trait Commands: Driver + Clone {
    async fn ask<T: FromRedisValue>(conn: &Conn<Self>, command: &Cmd) -> Result<T, BoxError>;
}

impl Commands for Redis {
    async fn ask<T: FromRedisValue>(conn: &Conn<Self>, command: &Cmd) -> Result<T, BoxError> {
        Ok(command.query_async(&mut conn.clone()).await?)
    }
}

/// A driver with only the three required items, so it does not reset.
#[derive(Clone)]
pub struct Forgetful(pub Redis);

impl Driver for Forgetful {
    type Connection = RedisConnection;
    type Error = RedisError;

    async fn connect(&self) -> Result<RedisConnection, RedisError> {
        self.0.connect().await
    }
}

impl Commands for Forgetful {
    async fn ask<T: FromRedisValue>(conn: &Conn<Self>, command: &Cmd) -> Result<T, BoxError> {
        Ok(conn.run(async |raw| command.query_async(raw).await).await?)
    }
}

pub struct RedisProbes<D>(pub D);

impl<D: Commands> Probes for RedisProbes<D> {
    type Driver = D;

    fn driver(&self) -> D {
        self.0.clone()
    }

    async fn session(&self, conn: &Conn<D>) -> Result<String, BoxError> {
        D::ask(conn, cmd("CLIENT").arg("ID")).await
    }

    async fn leave_state(&self, conn: &Conn<D>) -> Result<(), BoxError> {
        D::ask(conn, cmd("SELECT").arg(7)).await
    }

    async fn has_state(&self, conn: &Conn<D>) -> Result<bool, BoxError> {
        Ok(D::ask::<String>(conn, cmd("CLIENT").arg("INFO")).await?.contains(" db=7 "))
    }

    async fn run_slowly(&self, conn: &Conn<D>) -> Result<(), BoxError> {
        D::ask(conn, cmd("BLPOP").arg("empty").arg(70)).await
    }

    async fn is_running(&self, observer: &Conn<D>, session: &str) -> Result<bool, BoxError> {
        let client: String = D::ask(observer, cmd("CLIENT").arg(&["LIST", "ID", session])).await?;
        Ok(client.contains(" flags=b "))
    }

    async fn kill(&self, observer: &Conn<D>, session: &str) -> Result<bool, BoxError> {
        D::ask(observer, cmd("CLIENT").arg(&["KILL", "ID", session])).await
    }
}
