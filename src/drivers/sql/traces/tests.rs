//! What is read in sample texts.

use super::*;

fn read(sql: &str) -> Traces {
    trace(sql, &mut |_, _| {})
}

#[test]
fn a_setting_is_named_in_any_spelling() {
    for (sql, name, is_local) in [
        ("SET app.tenant = 'a'", "app.tenant", false),
        ("select 1; set LOCAL \"App\".Tenant to a", "app.tenant", true),
        ("SET SESSION \"app.tenant\" = 1", "app.tenant", false),
        ("SET local.x = 1", "local.x", false),
        ("SET LOCAL TIME ZONE 'UTC'", "timezone", true),
        ("SET SESSION AUTHORIZATION ann", "role", false),
        ("RESET ROLE", "role", false),
        ("SELECT set_config('App.X'::text, f(1, 2), true)", "app.x", true),
        ("SELECT pg_catalog.set_config('a.b', $1, $2)", "a.b", false),
        ("DO $$ BEGIN IF true THEN SET LOCAL a.b = 1; END IF; END $$", "a.b", true),
        ("DO 'BEGIN EXECUTE ''SET a.b = 1''; END'", "a.b", false),
    ] {
        let found = Vec::from_iter(read(sql).settings.into_iter().map(|it| (it.name, it.is_local)));
        assert_eq!(found, [(name.to_owned(), is_local)], "{sql}");
    }
}

#[test]
fn only_what_outlasts_the_text_and_its_transaction_is_kept() {
    for (sql, keeps) in [
        ("SELECT set_config($1, $2, false)", true),
        ("CREATE TEMP TABLE t (a int)", true),
        ("SELECT 1 INTO TEMP t", true),
        ("DECLARE c CURSOR WITH HOLD FOR SELECT 1", true),
        ("SELECT pg_try_advisory_lock(1)", true),
        ("LISTEN a", true),
        ("SELECT set_config($1, $2, true)", false),
        ("SET TRANSACTION READ ONLY; RESET ALL", false),
        ("CREATE TEMP TABLE t (a int) ON COMMIT DROP", false),
        ("SELECT pg_advisory_lock(1); SELECT pg_advisory_unlock(1)", false),
        (
            "CREATE TEMP TABLE IF NOT EXISTS t (); LISTEN a; DROP TABLE u, pg_temp.T; UNLISTEN *",
            false,
        ),
        ("WITH a AS (SELECT 1) INSERT INTO temp TABLE a", false),
        ("UPDATE t SET a = 'SET b = 1'", false),
        ("ALTER ROLE ann SET a.b = 1", false),
        ("CREATE FUNCTION f() RETURNS text RETURN set_config('a.b', '', false)", false),
        ("DO $$ BEGIN EXECUTE 'UPDATE ' || t || ' SET a = 1'; END $$", false),
    ] {
        assert_eq!(read(sql).traits.contains(Traits::KEEPS), keeps, "{sql}");
    }
}

#[test]
fn names_are_visited_as_the_catalog_has_them() {
    let mut names = Vec::new();
    let sql = r#"DROP TABLE gone; SELECT F(1), "G""h" FROM Notes"#;
    trace(sql, &mut |name, is_called| names.push((name.to_owned(), is_called)));
    for (name, is_called) in [("f", true), ("G\"h", false), ("notes", false)] {
        assert!(names.contains(&(name.to_owned(), is_called)), "{name}: {names:?}");
    }
    assert!(names.iter().all(|(name, _)| name != "gone"));
}
