//! The settings that sqlx asks for at its login, and counts on.

use super::endpoint::Parameters;
use crate::drivers::pg::error::PostgresError;
use crate::drivers::pg::io::Io;
use tokio_postgres::{Client, SimpleQueryMessage};

const DIGITS: &str = "extra_float_digits";
/// sqlx's default. PgBouncer refuses a login that has it, so it is set afterwards.
const USUAL_DIGITS: &str = "2";

/// Those that go into the StartupMessage.
pub(super) fn for_login(asked: &Parameters) -> Vec<u8> {
    let is_needed = |(name, value): &(&String, &String)| match name.as_str() {
        "DateStyle" | "TimeZone" => true,
        DIGITS => *value != USUAL_DIGITS,
        _ => false,
    };
    let needed = asked.iter().filter(is_needed);
    needed.flat_map(|(name, value)| format!("{name}\0{value}\0").into_bytes()).collect()
}

/// Gives sqlx's default to a session that would round floats, and has each reset give it again.
/// Since PostgreSQL 12, every positive value means the same.
pub(super) async fn keep_float_digits(
    asked: &Parameters,
    host: &Client,
    io: &mut Io,
) -> Result<(), PostgresError> {
    if asked.get(DIGITS).is_none_or(|value| value != USUAL_DIGITS) || io.is_behind_pooler() {
        return Ok(());
    }
    let answer = match io.aborting_if_dropped(host.simple_query(&format!("SHOW {DIGITS}"))).await {
        // A server that only speaks the protocol may lack it.
        Err(error) if error.as_db_error().is_some() => return Ok(()),
        answer => answer?,
    };
    let rounds = answer.iter().any(|message| {
        let SimpleQueryMessage::Row(row) = message else { return false };
        matches!(row.try_get(0), Ok(Some(digits)) if digits.starts_with(['0', '-']))
    });
    if rounds {
        let sql = format!("SET {DIGITS} = {USUAL_DIGITS}");
        io.aborting_if_dropped(host.batch_execute(&sql)).await?;
        io.reset.push(sql);
    }
    Ok(())
}
