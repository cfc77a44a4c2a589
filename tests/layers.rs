//! The source's layers: imports run one way, and replicas stay in their own part.

use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up.
const LAYERS: [&str; 9] =
    ["base", "rt", "contract", "server", "scope", "route", "exec", "api", "transaction"];
/// They may use only the public API, and each other.
const OUTER: [&str; 4] = ["drivers", "integrations", "conformance", "testing"];
const MOST_FILES_WITH_REPLICAS: usize = 20;

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Each Rust file's path below `src/`, and its text.
fn files(folder: &Path) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(source().join(folder)).unwrap() {
        let path = folder.join(entry.unwrap().file_name());
        match source().join(&path).is_dir() {
            true => found.extend(files(&path)),
            false => found.push((path.clone(), fs::read_to_string(source().join(path)).unwrap())),
        }
    }
    found.retain(|(path, _)| path.extension().is_some_and(|it| it == "rs"));
    found
}

fn first_word(text: &str) -> &str {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// What a file's code names directly below the crate's root. In braces, every name counts.
fn imports(path: &Path, text: &str) -> Vec<String> {
    let code = text.lines().map(|line| line.split("//").next().unwrap()).collect::<String>();
    let depth = path.components().count() - usize::from(path.ends_with("mod.rs"));
    let mut names = Vec::new();
    for root in ["crate::".to_owned(), "super::".repeat(depth)] {
        for rest in code.split(&root).skip(1) {
            match rest.strip_prefix('{') {
                Some(list) => {
                    names.extend(list.split(';').next().unwrap().split(',').map(str::trim))
                }
                None => names.push(rest),
            }
        }
    }
    names.into_iter().map(first_word).filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

#[test]
fn a_layer_imports_only_those_below_it() {
    for (height, layer) in LAYERS.iter().enumerate() {
        for (path, text) in files(Path::new(layer)) {
            for name in imports(&path, &text) {
                assert!(LAYERS[..=height].contains(&&*name), "{path:?} imports crate::{name}");
            }
        }
    }
}

#[test]
fn drivers_and_integrations_import_no_layer() {
    for (path, text) in OUTER.iter().flat_map(|folder| files(Path::new(folder))) {
        // `scope` is also a public function.
        let is_layer = |name: &String| LAYERS.contains(&&**name) && name != "scope";
        assert_eq!(imports(&path, &text).into_iter().find(is_layer), None, "{path:?}");
        assert!(!text.contains("crate::scope::"), "{path:?}");
    }
}

#[test]
fn every_file_has_its_place() {
    for (path, _) in files(Path::new("")) {
        let has_place = LAYERS.iter().chain(&OUTER).any(|folder| path.starts_with(folder));
        assert!(has_place || path == Path::new("lib.rs"), "{path:?}");
    }
}

#[test]
fn few_files_of_the_core_name_replicas_and_none_of_a_server_or_a_scope() {
    let mut core = files(Path::new(""));
    core.retain(|(path, text)| {
        !OUTER.iter().any(|it| path.starts_with(it)) && text.to_lowercase().contains("replica")
    });
    let paths = Vec::from_iter(core.into_iter().map(|(path, _)| path));
    assert!(paths.len() <= MOST_FILES_WITH_REPLICAS, "{paths:#?}");
    assert!(
        !paths.iter().any(|it| it.starts_with("server") || it.starts_with("scope")),
        "{paths:#?}"
    );
}
