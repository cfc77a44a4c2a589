//! Resetting a session in SQL, since opening it anew would end the open transaction.

use rusqlite::Connection;

/// The pragmas that change what a statement does. A new connection has them off.
const FLAGS: [&str; 6] = [
    "query_only",
    "case_sensitive_like",
    "defer_foreign_keys",
    "ignore_check_constraints",
    "recursive_triggers",
    "reverse_unordered_selects",
];
const DROP_TEMPORARY: &str = "SELECT format('DROP %s IF EXISTS temp.\"%w\"', type, name) FROM temp.sqlite_schema \
                              WHERE name NOT LIKE 'sqlite\\_%' ESCAPE '\\'";

pub(super) fn reset(raw: &Connection) -> rusqlite::Result<()> {
    FLAGS.iter().try_for_each(|flag| raw.pragma_update(None, flag, false))?;
    let mut list = raw.prepare(DROP_TEMPORARY)?;
    let drops: Vec<String> = list.query_map((), |row| row.get(0))?.collect::<Result<_, _>>()?;
    drops.iter().try_for_each(|sql| raw.execute_batch(sql))
}
