//! Resetting a session in SQL, since the server's own reset would end the open transaction.

use super::connection::MySqlConnection;
use super::error::MySqlError;
use super::session::{SetUp, column, quote};
use super::variables::Variables;
use crate::Session;
use crate::driver::Effect;
use crate::drivers::sql::{Dialect, inspect};
use mysql_async::Row;
use mysql_async::prelude::Queryable;

const MARIADB_USER_VARIABLES: &str =
    "SELECT variable_name FROM information_schema.user_variables LIMIT 99999999";
const MYSQL_USER_VARIABLES: &str = "SELECT variable_name FROM performance_schema.user_variables_by_thread \
                                    WHERE thread_id = PS_CURRENT_THREAD_ID() LIMIT 99999999";

impl MySqlConnection {
    /// Temporary tables stay, since the server does not list them.
    pub(super) async fn reset_in_transaction(&mut self, set_up: &SetUp) -> Result<(), MySqlError> {
        self.is_sandbox = true;
        self.apply_session(&Session::new(), Effect::Plain).await?;
        self.exchange(async |raw| raw.query_drop("DO LAST_INSERT_ID(0)").await).await?;
        if !std::mem::take(&mut self.may_have_state) {
            // The pool's rehearsal must show whether the set-up commits.
            return self.exchange(async |raw| set_up.run(raw).await).await;
        }
        let list =
            if self.baseline.is_mariadb { MARIADB_USER_VARIABLES } else { MYSQL_USER_VARIABLES };
        let put_back = self.baseline.statements();
        let cannot_commit = |sql: &String| {
            let reading = inspect(sql, Dialect::MySql);
            reading.effect != Effect::TransactionControl && !reading.is_opaque
        };
        let init_connect = self.baseline.init_connect.clone().filter(cannot_commit);
        self.name_changes += 1;
        self.exchange(async |raw| {
            Variables::read(raw).await?.go_back_to_global(raw).await?;
            let names = raw.query::<Row, _>(list).await?;
            let names = names.iter().filter_map(|row| column::<String>(row, 0));
            let unset: String = names.map(|name| format!(", @{} = NULL", quote(&name))).collect();
            raw.query_drop(format!("SET timestamp = DEFAULT{unset}; DO RELEASE_ALL_LOCKS()"))
                .await?;
            if let Some(sql) = init_connect {
                match raw.query_drop(sql).await.map_err(MySqlError::from) {
                    // Its temporary table is still there.
                    Err(error) if error.is_refusal() => raw.ping().await?,
                    result => result?,
                }
            }
            if !put_back.is_empty() {
                raw.query_drop(put_back).await?;
            }
            Ok::<_, MySqlError>(set_up.run(raw).await?)
        })
        .await
    }
}
