//! The shape of the manual. The doctests compile its examples.

use std::fs;
use std::path::Path;

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

fn pages() -> Vec<String> {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap();
    let names = folder.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    names.filter(|name| name.ends_with(".md")).chain(["README.md".to_owned()]).collect()
}

#[test]
fn each_page_starts_with_a_whole_example_that_is_compiled() {
    let doctests = read("src/lib.rs") + &read("server-tests/src/lib.rs");
    for page in pages() {
        let text = read(&page);
        let opening = text.split("\n## ").next().unwrap();
        let example = opening.split("\n```").find(|it| it.starts_with("rust")).unwrap_or_default();
        let is_compiled = example.starts_with("rust\n") || example.starts_with("rust,no_run\n");
        let is_whole = example.contains("fn main") || example.contains("#[scopepool::test");
        assert!(is_compiled && is_whole, "{page} starts with no whole example");
        assert!(doctests.contains(&format!("../{page}\")")), "{page} is not among the doctests");
    }
}

#[test]
fn each_link_leads_to_a_page_and_a_heading() {
    let anchor = |heading: &str| -> String {
        let kept = heading.trim_start_matches('#').trim().chars();
        let kept = kept.filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        kept.collect::<String>().replace(' ', "-").to_lowercase()
    };
    for page in pages()
        .into_iter()
        .chain(["CONTRIBUTING.md", "DESIGN.md", "loom-tests/README.md"].map(str::to_owned))
    {
        let text = read(&page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| link.starts_with('#') || link.contains(".md")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => text.clone(),
                file => read(Path::new(&page).with_file_name(file)),
            };
            let mut headings = target.lines().filter(|line| line.starts_with('#')).map(anchor);
            assert!(wanted.is_empty() || headings.any(|it| it == wanted), "{page}: {link}");
        }
    }
}
