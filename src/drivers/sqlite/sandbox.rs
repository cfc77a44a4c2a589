//! Resetting a session in SQL, since opening it anew would end the open transaction.

use rusqlite::Connection;

/// The pragmas that change what a statement does, and that a transaction can read and change.
const FLAGS: [&str; 5] = [
    "query_only",
    "defer_foreign_keys",
    "ignore_check_constraints",
    "recursive_triggers",
    "reverse_unordered_selects",
];
const DROP_TEMPORARY: &str = "SELECT format('DROP %s IF EXISTS temp.\"%w\"', type, name) FROM temp.sqlite_schema \
                              WHERE name NOT LIKE 'sqlite\\_%' ESCAPE '\\'";

/// A session as its sandbox first found it. The pool resets it once before anything runs in it.
pub(super) struct Original {
    flags: Vec<bool>,
    temporary: Vec<String>,
}

impl Original {
    pub(super) fn read(raw: &Connection) -> rusqlite::Result<Self> {
        let flags = FLAGS.iter().map(|flag| raw.pragma_query_value(None, flag, |row| row.get(0)));
        Ok(Self { flags: flags.collect::<Result<_, _>>()?, temporary: drops(raw)? })
    }

    pub(super) fn restore(&self, raw: &Connection) -> rusqlite::Result<()> {
        FLAGS
            .iter()
            .zip(&self.flags)
            .try_for_each(|(flag, is_on)| raw.pragma_update(None, flag, is_on))?;
        let drops = drops(raw)?;
        drops
            .iter()
            .filter(|sql| !self.temporary.contains(sql))
            .try_for_each(|sql| raw.execute_batch(sql))
    }
}

fn drops(raw: &Connection) -> rusqlite::Result<Vec<String>> {
    raw.prepare(DROP_TEMPORARY)?.query_map((), |row| row.get(0))?.collect()
}
