//! Data directories that are installed once, and then copied for each server.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use nix::unistd::Uid;

use crate::program::{command, run};
use crate::server_dir::ServerDir;

const HOME: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/server-templates");

/// A data directory as its installer left it.
pub(crate) struct Template(PathBuf);

impl Template {
    /// Calls `install`, which must fill `data`, unless some process has done so already for this
    /// build of `server` and this `recipe`.
    pub(crate) fn of(
        (server, package): (&str, &str),
        recipe: impl Hash,
        install: impl FnOnce(&ServerDir),
    ) -> Self {
        let program = PathBuf::from(command(server, package).get_program());
        let built = fs::metadata(&program).and_then(|file| file.modified());
        let mut key = DefaultHasher::new();
        (program, built.expect("the program exists"), Uid::effective(), recipe).hash(&mut key);
        let path = Path::new(HOME).join(format!("{server}-{:016x}", key.finish()));

        fs::create_dir_all(HOME).expect("the target directory is writable");
        let lock = File::create(path.with_extension("lock")).expect("the directory is writable");
        lock.lock().expect("files can be locked");
        if !path.exists() {
            let dir = ServerDir::new("template");
            install(&dir);
            // Renamed when whole, so that a process which is killed leaves no half of one.
            let partial = path.with_extension("partial");
            run(command("rm", "coreutils").arg("-rf").arg(&partial));
            copy(&dir.join("data"), &partial);
            fs::rename(partial, &path).expect("the directory is writable");
        }
        Self(path)
    }

    /// Fills `data` in `dir`.
    pub(crate) fn copy_into(&self, dir: &ServerDir) {
        copy(&self.0, &dir.join("data"));
    }
}

fn copy(from: &Path, to: &Path) {
    run(command("cp", "coreutils").arg("-a").arg(from.join(".")).arg(to));
}
