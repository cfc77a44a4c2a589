//! Finding a password that a typing mistake has put into another part of a connection string.
//!
//! Such a part would show in `Debug`, in errors and in spans, so the string is refused.

const KEYS: &[&str] = &["password", "passwd", "pass", "pwd"];

/// Whether a text has a URL with a login in it, or a password behind its key.
pub(super) fn is_in_text(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let has_key = |key: &&str| {
        text.match_indices(key).any(|(at, _)| {
            let (before, after) = (&text[..at], &text[at + key.len()..]);
            let is_word = !before.ends_with(|c: char| c.is_alphanumeric() || "._".contains(c));
            is_word && after.trim_start().starts_with(['=', ':'])
        })
    };
    KEYS.iter().any(has_key) || text.split_once("://").is_some_and(|(_, rest)| rest.contains('@'))
}

/// The same for the name of a user, a database or a file, which has no login of any form in it.
pub(super) fn is_in_name(name: &str) -> bool {
    // One letter before a colon and a slash is a Windows drive.
    let is_drive = matches!(name.as_bytes(), [_, b':', b'/' | b'\\', ..]);
    let name = if is_drive { &name[2..] } else { name };
    let has_login = name.split_once(':').is_some_and(|(_, rest)| rest.contains('@'));
    has_login || is_in_text(name) || name.to_ascii_lowercase().contains("password=")
}

/// The same for a host, which is a socket's path, an address or a name.
#[cfg(any(feature = "mysql", feature = "postgres", feature = "redis"))]
pub(super) fn is_in_host(host: &str) -> bool {
    if host.contains(['/', '\\']) && !host.contains('@') {
        return is_in_name(host) || host.contains("://");
    }
    let bare = host.trim_matches(['[', ']']);
    let address = bare.split_once('%').map_or(bare, |(address, _zone)| address);
    let is_name = host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c));
    let is_path = host.starts_with(['/', '@']) && !is_in_name(host);
    !(is_name || is_path || address.parse::<std::net::Ipv6Addr>().is_ok())
}

/// The same for a user. With no password beside it, what follows a colon is likely to be one.
#[cfg(any(feature = "mysql", feature = "postgres"))]
pub(super) fn is_in_user(user: &str, has_password: bool) -> bool {
    is_in_name(user) || (user.contains(':') && !has_password)
}

/// Whether an error may repeat the key of an unknown parameter.
#[cfg(any(feature = "mysql", feature = "postgres"))]
pub(super) fn may_quote(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    let runs_on = ["password", "pwd"].iter().any(|it| key.contains(it) && !key.ends_with(it));
    !runs_on && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

/// The words of the refusal.
pub(super) fn misplaced(part: &str) -> String {
    format!(
        "{part} is not valid, and is not shown since it may hold a password. Check the separators \
         and the escapes around it"
    )
}
