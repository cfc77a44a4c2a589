//! The proof that a database was made for a test. Nothing is dropped for its name alone.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;
use uuid::Uuid;

/// How each database's name begins.
pub(crate) const PREFIX: &str = "scopepool_test_";
/// PostgreSQL's names have at most 63 bytes.
const LONGEST_HINT: usize = 31;
const OPENING: &str = "Made by #[scopepool::test], which may drop it:";

/// What a database is marked with. Each part has only letters, digits and underscores.
#[derive(Clone, Debug, PartialEq)]
pub struct Label {
    /// The database's name. One that has been renamed or copied no longer fits its label, and is left alone.
    pub(crate) name: String,
    /// Stands for the test, or for the folder of a template's migrations.
    pub(crate) purpose: String,
    /// The process that made it, or the day for which a template serves.
    pub(crate) owner: String,
}

impl Label {
    /// For a new database, whose name shows a part of the test's.
    pub(crate) fn new(test: &str, purpose: String) -> Self {
        let hint = test.chars().filter(|c| is_plain(*c)).take(LONGEST_HINT).collect::<String>();
        let name = format!("{PREFIX}{}_{}", hint.to_ascii_lowercase(), digest(Uuid::new_v4()));
        Self { name, purpose, owner: this_process().to_owned() }
    }

    /// Reads the mark of the database `name`, if that is a label and its own.
    pub(crate) fn read(name: &str, mark: &str) -> Option<Self> {
        let parts = Vec::from_iter(mark.strip_prefix(OPENING)?.split_whitespace());
        let [named, purpose, owner] = <[&str; 3]>::try_from(parts).ok()?.map(str::to_owned);
        let are_plain = [&named, &purpose, &owner].iter().all(|it| it.chars().all(is_plain));
        (are_plain && named == name).then_some(Self { name: named, purpose, owner })
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{OPENING} {} {} {}", self.name, self.purpose, self.owner)
    }
}

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// The name by which this process shows a server that it is alive.
pub(crate) fn this_process() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| format!("{PREFIX}{}", digest(Uuid::new_v4())));
    &NAME
}

/// The same in every process of one build. Another compiler may give another, which costs one more template.
pub(crate) fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_counts_only_on_the_database_that_it_names() {
        let label = Label::new(&"r#Ünusually_long".repeat(9), digest("test"));
        assert_eq!(label.name.len(), 63);
        assert_eq!(Label::read(&label.name, &label.to_string()), Some(label.clone()));
        assert_eq!(Label::read("copy", &label.to_string()), None);
        assert_eq!(Label::read("a;b", &format!("{OPENING} a;b c d")), None);
    }
}
