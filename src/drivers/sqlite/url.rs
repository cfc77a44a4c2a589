//! Reading a connection string. One that is misread would create a file under the wrong name.

use crate::drivers::password;
use percent_encoding::percent_decode_str;
use std::path::Path;

/// Longest first.
const PREFIXES: &[&str] = &["jdbc:sqlite:", "sqlite3://", "sqlite://", "sqlite3:", "sqlite:"];

/// Returns what to give to `Sqlite::file`. An error quotes nothing, in case it is another database's URL.
pub(super) fn parse(url: &str) -> Result<String, String> {
    let name = read(url)?;
    match holds_password(&name) && !Path::new(&name).is_file() {
        true => Err(password::misplaced("its path") + ". This SQLite has no passwords or keys"),
        false => Ok(name),
    }
}

/// Other builds of SQLite take a password or a key as a parameter.
pub(super) fn holds_password(name: &str) -> bool {
    let name = name.strip_prefix("file:").unwrap_or(name);
    let mut keys = name.split(['?', '&']).skip(1).filter_map(|pair| pair.split('=').next());
    password::is_in_name(name.trim_start_matches("//"))
        || keys.any(|key| key.ends_with("key") || key.ends_with("pass"))
}

fn read(url: &str) -> Result<String, &'static str> {
    let url = url.trim();
    let literal =
        url.strip_prefix("sqlite://").or_else(|| url.strip_prefix("sqlite:")).unwrap_or(url);
    if Path::new(literal).is_file() {
        return Ok(literal.to_owned());
    }
    let unprefixed = PREFIXES.iter().find_map(|prefix| {
        url.split_at_checked(prefix.len()).filter(|(start, _)| start.eq_ignore_ascii_case(prefix))
    });
    let path = unprefixed.map_or(url, |(_, path)| path);
    if path.starts_with("file:") {
        return Ok(path.to_owned());
    }
    if path.trim_start_matches('/').eq_ignore_ascii_case(":memory:") {
        return Ok(":memory:".to_owned());
    }
    // One letter before a colon is a Windows drive.
    let first_part = path.split(['/', '\\']).next().unwrap_or_default();
    let has_scheme = first_part.find(':').is_some_and(|colon| colon != 1);
    if path.contains("://") || has_scheme {
        Err(
            "its scheme is not sqlite, or `:memory:` is misspelt. Begin a file's name with ./ if it has a colon",
        )
    } else if path.contains('?') {
        Err("it has parameters. Set pragmas in on_connect, or write it as a file: URI")
    } else if first_part.contains('=') || path.starts_with(['"', '\'']) {
        Err(
            "it is not a URL or a path. Leave out quotes and `key=value`, or begin a file's name with ./",
        )
    } else if path.is_empty() {
        Err("it names no file")
    } else if unprefixed.is_some() {
        let decoded = percent_decode_str(path).decode_utf8();
        decoded.map(Into::into).map_err(|_| "its path is not UTF-8")
    } else {
        Ok(path.to_owned())
    }
}
