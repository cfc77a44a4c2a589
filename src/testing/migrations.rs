//! Reading a folder of migrations, in the layouts of the usual tools.

use crate::driver::SqlDriver;
use crate::{Error, ErrorKind, Pool, scope};
use std::path::{Path, PathBuf};
use std::{fs, io};

/// In the files of dbmate and goose, what follows such a line undoes the rest.
const DOWN_LINES: [&str; 2] = ["-- migrate:down", "-- +goose down"];
/// Diesel's and Prisma's, in a folder for each migration.
const INNER_FILES: [&str; 2] = ["up.sql", "migration.sql"];

/// What a test's attribute says of its migrations.
#[derive(Debug)]
pub enum Source {
    /// The folder `migrations`, if there is one.
    Usual,
    /// A folder that must be there.
    Folder(&'static str),
    /// There are none.
    None,
    /// Those of `sqlx::migrate!`.
    #[cfg(feature = "sqlx")]
    Migrator(&'static sqlx_core::migrate::Migrator),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub(crate) enum Layout {
    #[default]
    Files,
    Folders,
}

#[derive(Debug, Hash)]
pub(crate) struct Script {
    /// Of its file or folder.
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) sql: String,
}

#[derive(Debug, Default)]
pub struct Migrations {
    /// Where they are from, or would have been.
    pub(crate) origin: PathBuf,
    pub(crate) layout: Layout,
    /// In their order.
    pub(crate) scripts: Vec<Script>,
    #[cfg(feature = "sqlx")]
    pub(crate) migrator: Option<&'static sqlx_core::migrate::Migrator>,
}

impl Migrations {
    /// They are read as the test runs, so a new file needs no new build.
    pub(super) fn read(source: &Source, package: &Path) -> Result<Self, Error> {
        let usual = package.join("migrations");
        match source {
            Source::Usual if usual.exists() => Self::in_folder(usual),
            Source::Usual | Source::None => Ok(Self { origin: usual, ..Self::default() }),
            Source::Folder(folder) => Self::in_folder(package.join(folder)),
            #[cfg(feature = "sqlx")]
            Source::Migrator(migrator) => {
                let ups = migrator.iter().filter(|it| it.migration_type.is_up_migration());
                let scripts = Vec::from_iter(ups.map(|it| Script {
                    name: format!("{} {}", it.version, it.description),
                    version: it.version.to_string(),
                    sql: it.sql.as_str().to_owned(),
                }));
                let origin = package.join(&*migrator.table_name);
                Ok(Self { origin, layout: Layout::Files, scripts, migrator: Some(migrator) })
            }
        }
    }

    fn in_folder(folder: PathBuf) -> Result<Self, Error> {
        let refuse = |cause: String| {
            let words = format!("cannot read the migrations in {}: {cause}", folder.display());
            Error::new(ErrorKind::Config, words)
        };
        let (mut files, mut folders) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(&folder).map_err(|error| refuse(error.to_string()))? {
            let path = entry.map_err(|error| refuse(error.to_string()))?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let inner = INNER_FILES.iter().map(|it| path.join(it)).find(|it| it.is_file());
            let (list, file) = match inner {
                _ if name.starts_with('.') || name.ends_with(".down.sql") => continue,
                Some(file) => (&mut folders, file),
                None if name.ends_with(".sql") => (&mut files, path.clone()),
                None => continue,
            };
            list.push(
                Script::read(&name, &file).map_err(|error| refuse(format!("{name}: {error}")))?,
            );
        }
        let (layout, mut scripts) = match (files.first(), folders.first()) {
            (Some(Script { name: file, .. }), Some(Script { name: folder, .. })) => {
                return Err(refuse(format!(
                    "{file} is a file and {folder} a folder. Keep to one kind"
                )));
            }
            (_, None) => (Layout::Files, files),
            (None, _) => (Layout::Folders, folders),
        };
        scripts.sort_by_cached_key(|script| script.rank(layout));
        if let Some([one, other]) =
            scripts.array_windows().find(|[a, b]| a.rank(layout) == b.rank(layout))
        {
            return Err(refuse(format!("{} and {} have the same version", one.name, other.name)));
        }
        let mut migrations = Self { origin: folder, ..Self::default() };
        migrations.layout = layout;
        migrations.scripts = scripts;
        Ok(migrations)
    }

    pub(crate) async fn run<D: SqlDriver>(&self, db: &Pool<D>) -> Result<(), Error> {
        run_scripts(db, "migration", self.scripts.iter().map(|it| (&*it.name, &*it.sql))).await
    }
}

impl Script {
    fn read(name: &str, file: &Path) -> io::Result<Self> {
        let stem = name.trim_end_matches(".sql").trim_end_matches(".up");
        let version = match stem.strip_prefix('V').and_then(|rest| rest.split_once("__")) {
            // Flyway's and refinery's, whose parts either mark may separate.
            Some((version, _)) => version.replace('_', "."),
            None => stem.split('_').next().unwrap_or_default().replace('-', ""),
        };
        if version.split('.').any(|part| part.parse::<u128>().is_err()) {
            return Err(io::Error::other("its name must begin with a version, as in 1_users.sql"));
        }
        let text = fs::read_to_string(file)?;
        let is_up =
            |line: &&str| !DOWN_LINES.iter().any(|it| line.to_ascii_lowercase().starts_with(it));
        let sql = text.split_inclusive('\n').take_while(is_up).collect();
        Ok(Self { name: name.to_owned(), version, sql })
    }

    /// The tools that keep files sort by number, and those that keep folders sort as text.
    fn rank(&self, layout: Layout) -> (Vec<u128>, String) {
        match layout {
            Layout::Files => {
                (self.version.split('.').flat_map(str::parse).collect(), String::new())
            }
            Layout::Folders => (Vec::new(), self.version.clone()),
        }
    }
}

/// Runs each script as one batch, all on one connection. `kind` and the names are for errors.
pub(crate) async fn run_scripts<D: SqlDriver>(
    db: &Pool<D>,
    kind: &str,
    scripts: impl Iterator<Item = (&str, &str)>,
) -> Result<(), Error> {
    // MySQL takes an empty batch for a mistake.
    let mut scripts = scripts.filter(|(_, sql)| !sql.trim().is_empty()).peekable();
    if scripts.peek().is_none() {
        return Ok(());
    }
    let run = async |sql: &str| db.run(async |raw| D::run_sql(raw, sql).await).await;
    scope(async {
        for (name, sql) in scripts {
            let sql = sql.trim_start_matches('\u{feff}');
            run(sql).await.map_err(|error| {
                error.leads_to(error.kind(), format!("the {kind} {name} failed"))
            })?;
        }
        // The reset would roll such work back without a word.
        let begun = db.transaction_with().run_once(run("SELECT 1")).await;
        begun.map_err(|error| {
            error.leads_to(error.kind(), format!("a {kind} seems to lack its COMMIT"))
        })
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[&str]) -> Result<Vec<String>, String> {
        let folder = tempfile::tempdir().unwrap();
        for file in files.iter().map(|file| folder.path().join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "up\r\n-- +goose Down\r\ndown").unwrap();
        }
        let found = Migrations::in_folder(folder.path().into()).map_err(|it| it.to_string())?;
        assert!(found.scripts.iter().all(|script| script.sql == "up\r\n"));
        Ok(found.scripts.into_iter().map(|script| script.version).collect())
    }

    #[test]
    fn each_tools_layout_is_read_in_that_tools_order() {
        let sqlx = [
            "10_c.sql",
            "2_b.up.sql",
            "2_b.down.sql",
            "01_a.sql",
            "README.md",
            ".1_x.sql",
            "old/3_d.sql",
        ];
        assert_eq!(read(&sqlx).unwrap(), ["01", "2", "10"]);
        assert_eq!(
            read(&["V1_10__c.sql", "V1.2__b.sql", "V1__a.sql"]).unwrap(),
            ["1", "1.2", "1.10"]
        );
        let diesel = [
            "2025-01-01-000000-0000_b/up.sql",
            "2025-02-01-000000_c/up.sql",
            "00000000000000_a/up.sql",
        ];
        assert_eq!(
            read(&diesel).unwrap(),
            ["00000000000000", "202501010000000000", "20250201000000"]
        );
        assert_eq!(read(&["0_init/migration.sql", "migration_lock.toml"]).unwrap(), ["0"]);
    }

    #[test]
    fn a_folder_whose_order_is_in_doubt_is_refused() {
        for (files, words) in [
            (&["1_a.sql", "schema.sql"], "schema.sql: its name must begin with a version"),
            (&["1_a.sql", "01_b.sql"], "have the same version"),
            (&["1_a.sql", "2_b/up.sql"], "Keep to one kind"),
        ] {
            assert!(read(files).unwrap_err().contains(words), "{files:?}");
        }
    }
}
