//! The password file, whose lines are `host:port:database:user:password`.
//!
//! No line is ever logged, since even a malformed one may hold a password.

use std::path::PathBuf;
use std::{env, fs, io};

#[derive(Clone)]
pub(crate) struct Passfile {
    path: PathBuf,
    /// `PGPASSFILE` names it, so its absence is worth a warning.
    is_named: bool,
}

/// The login that a password is wanted for.
pub(crate) struct Wanted {
    /// A name, an address, or the directory of a socket.
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) dbname: Option<String>,
    pub(crate) user: String,
}

impl Passfile {
    pub(crate) fn from_env() -> Result<Option<Self>, String> {
        if let Some(path) = super::variable("PGPASSFILE")? {
            return Ok(Some(Self { path: path.into(), is_named: true }));
        }
        let (directory, name) = match cfg!(windows) {
            true => (env::var_os("APPDATA").map(PathBuf::from), "postgresql/pgpass.conf"),
            false => (env::home_dir(), ".pgpass"),
        };
        // An empty home would mean the working directory.
        let directory = directory.filter(|directory| directory.is_absolute());
        Ok(directory.map(|directory| Self { path: directory.join(name), is_named: false }))
    }

    /// Reads the file, so it blocks.
    pub(crate) fn password(&self, wanted: &Wanted) -> io::Result<Option<Vec<u8>>> {
        match self.read() {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !self.is_named => Ok(None),
            contents => Ok(find(&contents?, wanted)),
        }
    }

    /// As in libpq, a file that cannot be used is no error, since the server may ask for no password.
    pub(crate) fn warn(&self, cause: &io::Error) {
        let path = self.path.display();
        tracing::warn!(target: "scopepool", "the password file {path} is ignored: {cause}");
    }

    fn read(&self) -> io::Result<Vec<u8>> {
        // Before it is opened, which for a pipe would wait for a writer.
        let metadata = fs::metadata(&self.path)?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a plain file"));
        }
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::mode(&metadata) & 0o077 != 0 {
            return Err(io::Error::other("its group or others have access. Run `chmod 600` on it"));
        }
        fs::read(&self.path)
    }
}

/// The first line that matches decides, even if its password is empty.
fn find(contents: &[u8], wanted: &Wanted) -> Option<Vec<u8>> {
    let Wanted { host, port, dbname, user } = wanted;
    let (port, dbname) = (port.to_string(), dbname.as_ref().unwrap_or(user));
    let alias = if host.starts_with('/') { "localhost" } else { host };
    let password = |mut line: &[u8]| {
        while let [rest @ .., b'\r'] = line {
            line = rest;
        }
        for names in [&[host, alias][..], &[&port], &[dbname], &[user]] {
            let is_wildcard = line.starts_with(b"*:");
            let (text, rest) = field(line);
            line = rest.filter(|_| is_wildcard || names.iter().any(|it| it.as_bytes() == text))?;
        }
        Some(field(line).0)
    };
    let lines = contents.split(|&byte| byte == b'\n');
    lines.filter(|line| !line.starts_with(b"#")).find_map(password).filter(|it| !it.is_empty())
}

/// A field without its escapes, and what follows its colon if it has one.
fn field(mut line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let mut text = Vec::new();
    loop {
        match line {
            [] => return (text, None),
            [b':', rest @ ..] => return (text, Some(rest)),
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                text.push(*byte);
                line = rest;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_that_matches_gives_the_password() {
        let cases = [
            ("db", "db:1:ann:ann:a\n*:*:*:*:b", Some("a")),
            ("db", "db:2:*:*:a\ndb:*:shop:*:b\ndb:*:*:bob:c\nd*:*:*:*:d\n*:*:*:*:e", Some("e")),
            ("db", "#db:*:*:*:a\n\nbroken\ndb:1:ann:ann\r\ndb:*:*:*:b\r\n", Some("b")),
            ("#db", "#db:*:*:*:a", None),
            ("db", r"db:*:*:*:a\:b\\c :d", Some(r"a:b\c ")),
            ("db", r"db:*:*:*:a\", Some(r"a\")),
            ("db", r"\*:*:*:*:a", None),
            ("db", "db:*:*:*:\n*:*:*:*:b", None),
            ("db", "localhost:*:*:*:a", None),
            ("::1", r"\:\:1:*:*:*:a", Some("a")),
            ("/run/pg", "localhost:1:*:*:a", Some("a")),
            ("/run/pg", "/run/other:*:*:*:a\n/run/pg:*:*:*:b", Some("b")),
        ];
        for (host, contents, expected) in cases {
            let wanted = Wanted { host: host.into(), port: 1, dbname: None, user: "ann".into() };
            let found = find(contents.as_bytes(), &wanted);
            assert_eq!(found.as_deref(), expected.map(str::as_bytes), "{contents}");
        }
    }
}
