//! Databases for tests on SQLite, each in a folder of its own among the temporary files.
//!
//! A label is a file beside the database, which its process keeps locked.

use super::Sqlite;
use crate::testing::{self, Label, Migrations, PREFIX, Server, Testable};
use crate::{Error, ErrorKind};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

const LABEL: &str = "label";

/// The folder in which those folders are.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    locks: Mutex<HashMap<String, File>>,
}

impl Testable for Sqlite {
    type Server = Folder;

    /// `DATABASE_URL` would name the application's own file.
    fn usual_url() -> Result<String, Error> {
        Ok(std::env::temp_dir().display().to_string())
    }

    fn at(path: &str) -> Result<Self, Error> {
        Ok(Self::file(path))
    }
}

impl Server<Sqlite> for Folder {
    async fn open(path: &str) -> Result<Self, Error> {
        Ok(Self { path: path.into(), locks: Mutex::default() })
    }

    async fn abandoned(&self) -> Result<Vec<Label>, Error> {
        let read = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok().filter(|it| it.starts_with(PREFIX))?;
            let file = File::open(entry.path().join(LABEL)).ok()?;
            file.try_lock_shared().ok()?;
            Label::read(&name, &io::read_to_string(file).ok()?)
        };
        let entries = fs::read_dir(&self.path).map_err(|error| self.failed("read", &error))?;
        Ok(entries.flatten().filter_map(read).collect())
    }

    fn url_of(&self, name: &str) -> String {
        self.path.join(name).join("test.db").display().to_string()
    }

    fn place_of(&self, name: &str) -> String {
        self.url_of(name)
    }

    async fn create(&self, label: &Label, migrations: &Migrations) -> Result<(), Error> {
        let folder = self.path.join(&label.name);
        let make = || {
            fs::create_dir(&folder)?;
            let mut file = File::create_new(folder.join(LABEL))?;
            file.lock()?;
            write!(file, "{label}").map(|()| file)
        };
        let lock = make().map_err(|error| self.failed("write to", &error))?;
        self.locks.lock().insert(label.name.clone(), lock);
        let migrated = testing::migrate::<Sqlite>(&self.url_of(&label.name), migrations).await;
        if migrated.is_err() {
            drop(self.remove(label).await);
        }
        migrated
    }

    async fn remove(&self, label: &Label) -> Result<(), Error> {
        self.locks.lock().remove(&label.name);
        // A connection that is still being opened could put its files back into a folder that is being emptied.
        let gone = self.path.join(format!("{}_gone", label.name));
        let removed =
            fs::rename(self.path.join(&label.name), &gone).and_then(|()| fs::remove_dir_all(gone));
        removed.map_err(|error| self.failed("write to", &error))
    }
}

impl Folder {
    fn failed(&self, verb: &str, error: &io::Error) -> Error {
        Error::new(
            ErrorKind::Config,
            format!("cannot {verb} the folder {}: {error}", self.path.display()),
        )
    }
}
