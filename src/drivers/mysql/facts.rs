//! Asking the server about effects that neither a statement's text nor its answer shows.

use super::error::MySqlError;
use super::session::{column, select, show};
use super::variables::text_literal;
use crate::drivers::sql::{Program, names};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};
use std::collections::HashSet;

pub(super) const NOT_THE_SERVERS: &str =
    "NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')";
const BLIND: &str = "a trigger may have set something in it: without the TRIGGER privilege, the account cannot see them";

/// What one database's tables and stored programs can do.
#[derive(Default)]
pub(super) struct Facts {
    /// It has no table whose writes outlive a rollback, as those of MyISAM's do.
    pub(super) all_roll_back: bool,
    /// Why a write may leave state in the session that later statements depend on.
    pub(super) state_from_writes: Option<String>,
    /// Its functions and views, in lower case. Any of them may use any other.
    pub(super) callable: HashSet<String>,
    function_sets: bool,
    function_writes: bool,
    /// The names in its programs that could be those of other databases.
    pub(super) qualifiers: HashSet<String>,
}

impl Facts {
    /// For a server that will not say.
    pub(super) fn worst() -> Self {
        let why = "the server does not say what its triggers and functions do";
        Self { state_from_writes: Some(why.to_owned()), ..Self::default() }
    }

    /// With no `database`, they are those of all that the account can see.
    pub(super) async fn read(raw: &mut Conn, database: Option<&str>) -> Result<Self, MySqlError> {
        let name = database.map_or("NULL".to_owned(), text_literal);
        let schema = database.map_or(NOT_THE_SERVERS.to_owned(), |_| format!("= {name}"));
        let sql = format!(
            "SELECT (SELECT count(*) FROM information_schema.tables WHERE table_schema {schema} AND engine NOT IN \
                 (SELECT engine FROM information_schema.engines WHERE transactions = 'YES')), \
             (SELECT count(*) FROM (SELECT grantee, privilege_type FROM information_schema.user_privileges \
                 UNION ALL SELECT grantee, privilege_type FROM information_schema.schema_privileges WHERE {name} LIKE table_schema) AS granted \
                 WHERE privilege_type = 'TRIGGER' AND CAST(REPLACE(grantee, LEFT(grantee, 1), '') AS BINARY) = CAST(CURRENT_USER() AS BINARY))"
        );
        let counts = select(raw, &sql).await?;
        let is_blind = column::<u64>(&counts, 1).is_none_or(|grants| grants == 0);
        let mut facts = Self {
            all_roll_back: column(&counts, 0) == Some(0),
            state_from_writes: is_blind.then(|| BLIND.to_owned()),
            ..Self::default()
        };
        let mut programs = Vec::new();
        for query in [
            "routine_type, routine_name, routine_definition FROM information_schema.routines WHERE routine_schema",
            "'TRIGGER', trigger_name, action_statement FROM information_schema.triggers WHERE event_object_schema",
            "'VIEW', table_name, view_definition FROM information_schema.views WHERE table_schema",
        ] {
            let sql = format!("SELECT {query} {schema} LIMIT 99999999");
            programs.extend(raw.query::<Row, _>(sql).await?);
        }
        if !programs.is_empty() {
            let settings = show(raw, "SHOW SESSION VARIABLES").await?;
            facts.add_programs(&programs, |name| settings.contains_key(name));
        }
        Ok(facts)
    }

    /// Whether a query that names a function or a view of one of these databases may leave state.
    pub(super) fn has_state_from_calls<'a>(
        mut all: impl Iterator<Item = &'a Self> + Clone,
    ) -> bool {
        let writes_set = all.clone().any(|it| it.state_from_writes.is_some());
        all.any(|it| it.function_sets || (it.function_writes && writes_set))
    }

    fn add_programs(&mut self, rows: &[Row], is_setting: impl Fn(&str) -> bool) {
        for row in rows {
            let [kind, name, body] =
                [0, 1, 2].map(|index| column::<String>(row, index).unwrap_or_default());
            let program =
                if body.is_empty() { Program::UNREAD } else { Program::read(&body, &is_setting) };
            self.qualifiers.extend(names(&body).filter(|it| it.1).map(|it| it.0.into_owned()));
            // CALL counts as setting state in any case, and a view can set none by itself.
            if program.sets_state && matches!(&*kind, "FUNCTION" | "TRIGGER") {
                let why = format!("the function or trigger {name:?} may have set something in it");
                self.state_from_writes = Some(why);
                self.function_sets |= kind == "FUNCTION";
            } else if program.reads_callers_id {
                let why = || format!("the stored program {name:?} may read its last insert id");
                self.state_from_writes.get_or_insert_with(why);
            }
            self.function_writes |= program.may_write && kind == "FUNCTION";
            if matches!(&*kind, "FUNCTION" | "VIEW") {
                self.callable.insert(name.to_lowercase());
            }
        }
    }
}
