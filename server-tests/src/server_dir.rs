//! A server's temporary directory, and the account that owns it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::statvfs::statvfs;
use nix::unistd::{Uid, User};
use tempfile::TempDir;

use crate::program;

/// A private directory, removed on drop. Declare it after the process that uses it.
pub struct ServerDir {
    dir: TempDir,
    /// Set when the tests run as root, which PostgreSQL and PgBouncer refuse to be.
    account: Option<User>,
}

impl ServerDir {
    pub fn new(server: &str) -> Self {
        let dir = tempfile::Builder::new()
            .prefix(&format!("scopepool-{server}-"))
            .tempdir_in(parent())
            .expect("the directory for temporary files is writable");
        let account = Uid::effective().is_root().then(unprivileged_account);
        let this = Self { dir, account };
        this.make_private(this.path(), 0o700);
        this
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    /// Writes a file that only the server's account can read.
    pub fn write(&self, name: &str, contents: &str) -> PathBuf {
        let path = self.join(name);
        fs::write(&path, contents).expect("the server's directory is writable");
        self.make_private(&path, 0o600);
        path
    }

    /// A [`program::command`] that runs in this directory, as its owner.
    #[track_caller]
    pub fn command(&self, program: &str, package: &str) -> Command {
        let mut command = program::command(program, package);
        command.current_dir(self.path());
        if let Some(account) = &self.account {
            command.uid(account.uid.as_raw()).gid(account.gid.as_raw());
        }
        command
    }

    /// What the server has logged, over all its runs.
    pub fn log(&self) -> String {
        let log = fs::read(self.log_path()).expect("the server has a log");
        String::from_utf8_lossy(&log).into_owned()
    }

    pub(crate) fn log_path(&self) -> PathBuf {
        self.join("log")
    }

    fn make_private(&self, path: &Path, mode: u32) {
        fs::set_permissions(path, Permissions::from_mode(mode)).expect("the file is ours");
        if let Some(User { uid, gid, .. }) = &self.account {
            chown(path, Some(uid.as_raw()), Some(gid.as_raw())).expect("root can give files away");
        }
    }
}

/// Memory if there is room, since removing a server's thousand files from a disk can take seconds.
///
/// Not `TMPDIR`: that may be closed to the account, or too long for a socket's path.
fn parent() -> &'static str {
    const ROOM: u128 = 4 << 30;
    let has_room = statvfs("/dev/shm")
        .is_ok_and(|it| u128::from(it.blocks_available()) * u128::from(it.fragment_size()) >= ROOM);
    if has_room { "/dev/shm" } else { "/tmp" }
}

fn unprivileged_account() -> User {
    ["postgres", "nobody"]
        .into_iter()
        .find_map(|name| User::from_name(name).ok().flatten())
        .expect("running as root needs an account named `postgres` or `nobody`")
}
