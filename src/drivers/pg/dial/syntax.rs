//! Splits a connection string, in either of libpq's two forms, into parameters.
//!
//! A badly escaped password can end up in any position, so errors quote no input.

use std::iter::Peekable;
use std::str::Chars;

use percent_encoding::percent_decode_str;

pub(super) const ESCAPE_THE_PASSWORD: &str = "the URL seems to have an unescaped character in its \
    password or user name: write `@` as %40, `/` as %2F and `?` as %3F";

pub(super) struct Parameter {
    pub(super) key: String,
    /// Bytes, since a password need not be UTF-8.
    pub(super) value: Vec<u8>,
    /// It comes right after an undelimited password, and so may be the rest of it.
    pub(super) may_be_password: bool,
}

impl Parameter {
    fn new(key: &str, value: impl Into<Vec<u8>>) -> Self {
        Self { key: key.to_owned(), value: value.into(), may_be_password: false }
    }
}

pub(super) fn split(text: &str) -> Result<Vec<Parameter>, String> {
    match as_url(text) {
        None => split_pairs(text),
        Some(("postgres" | "postgresql", rest)) => split_url(rest),
        Some((scheme, _)) if !scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+') => {
            Err("the URL's scheme must be `postgres` or `postgresql`".into())
        }
        Some((scheme, _)) => {
            Err(format!("the URL's scheme is `{scheme}`, but must be `postgres` or `postgresql`"))
        }
    }
}

/// Whether the password may reach past where the URL's credentials seem to end.
pub(super) fn has_late_at_sign(text: &str) -> bool {
    as_url(text).is_some_and(|(_, rest)| {
        let (authority, tail) = split_authority(rest);
        authority.contains(':') && tail.contains('@')
    })
}

fn as_url(text: &str) -> Option<(&str, &str)> {
    text.split_once("://").filter(|(scheme, _)| !scheme.contains('='))
}

fn split_authority(url: &str) -> (&str, &str) {
    url.split_at(url.find(['/', '?']).unwrap_or(url.len()))
}

fn split_url(url: &str) -> Result<Vec<Parameter>, String> {
    let (authority, tail) = split_authority(url);
    let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
    let (credentials, servers) = authority.split_once('@').unwrap_or(("", authority));
    if servers.contains('@') || path.contains('@') {
        return Err(ESCAPE_THE_PASSWORD.into());
    }
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) =
        servers.split(',').map(split_server).collect::<Result<_, _>>()?;
    let dbname = path.strip_prefix('/').unwrap_or(path);

    let mut parameters = vec![
        Parameter::new("user", decode(user, "user name")?),
        Parameter::new("password", decode(password, "password")?),
        Parameter::new("host", decode(&hosts.join(","), "host")?),
        Parameter::new("port", decode(&ports.join(","), "port")?),
        Parameter::new("dbname", decode(dbname, "database name")?),
    ];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').ok_or(
            "a parameter of the URL has no `=`; in a password or other value, write `&` as %26",
        )?;
        let key = decode(key, "parameters")?;
        let value = decode(value, "parameters")?;
        let may_be_password = parameters.last().is_some_and(|last| last.key == "password");
        parameters.push(Parameter {
            may_be_password,
            ..Parameter::new(&String::from_utf8_lossy(&key), value)
        });
    }
    Ok(parameters)
}

fn split_server(server: &str) -> Result<(&str, &str), &'static str> {
    const MALFORMED: &str = "an IPv6 host must be written as `[address]` or `[address]:port`";
    let Some(bracketed) = server.strip_prefix('[') else {
        return match server.split_once(':') {
            Some((_, port)) if port.contains(':') => Err(MALFORMED),
            Some(host_and_port) => Ok(host_and_port),
            None => Ok((server, "")),
        };
    };
    bracketed.split_once("]:").or_else(|| Some((bracketed.strip_suffix(']')?, ""))).ok_or(MALFORMED)
}

fn decode(text: &str, part: &str) -> Result<Vec<u8>, String> {
    let starts_with_hex_byte = |after: &str| {
        let digits = after.as_bytes().get(..2);
        digits.is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
    };
    if !text.split('%').skip(1).all(starts_with_hex_byte) {
        return Err(format!("the URL has an unescaped `%` in its {part}: write it as %25"));
    }
    Ok(percent_decode_str(text).collect())
}

fn split_pairs(text: &str) -> Result<Vec<Parameter>, String> {
    let mut chars = text.chars().peekable();
    let mut parameters = Vec::new();
    let mut may_be_password = false;
    loop {
        skip_spaces(&mut chars);
        if chars.peek().is_none() {
            return Ok(parameters);
        }
        let key: String =
            std::iter::from_fn(|| chars.next_if(|&c| c != '=' && !c.is_whitespace())).collect();
        skip_spaces(&mut chars);
        if chars.next() != Some('=') {
            return Err("expected a `postgres://` URL or `key=value` pairs; \
                put a password or other value that has spaces in single quotes"
                .into());
        }
        skip_spaces(&mut chars);
        let quoted = chars.next_if_eq(&'\'').is_some();
        let value = take_value(&mut chars, quoted)?;
        // `user= password=x` would send the password as the user's name.
        if !quoted && key != "password" && value.starts_with("password=") {
            return Err("the parameter before `password` has no value".into());
        }
        // As in `password='it's=1'`, where the quote closes too early.
        let runs_on = chars.peek().is_some_and(|c| !c.is_whitespace());
        parameters.push(Parameter { may_be_password, ..Parameter::new(&key, value) });
        may_be_password = key == "password" && (!quoted || runs_on);
    }
}

fn skip_spaces(chars: &mut Peekable<Chars<'_>>) {
    while chars.next_if(|c| c.is_whitespace()).is_some() {}
}

fn take_value(chars: &mut Peekable<Chars<'_>>, quoted: bool) -> Result<String, &'static str> {
    let mut value = String::new();
    while let Some(c) = chars.next_if(|c| quoted || !c.is_whitespace()) {
        match c {
            '\'' if quoted => return Ok(value),
            '\\' => value.extend(chars.next()),
            _ => value.push(c),
        }
    }
    if quoted {
        return Err("a quoted value has no closing quote");
    }
    Ok(value)
}
