use super::{Dialect, Reading, inspect};
use crate::driver::Effect::{self, Local, Plain, Session, TransactionControl};

const DIALECTS: &[Dialect] = &[
    #[cfg(feature = "postgres")]
    Dialect::Postgres,
    #[cfg(feature = "sqlite")]
    Dialect::Sqlite,
    #[cfg(feature = "mysql")]
    Dialect::MySql,
];

#[track_caller]
fn assert_effects(dialect: Dialect, cases: &[(Effect, &str)]) {
    for &(effect, sql) in cases {
        assert_eq!(inspect(sql, dialect).effect, effect, "{dialect:?}: {sql}");
    }
}

#[track_caller]
fn assert_flags(dialect: Dialect, flag: fn(Reading) -> bool, cases: &[(bool, &str)]) {
    for &(expected, sql) in cases {
        assert_eq!(flag(inspect(sql, dialect)), expected, "{dialect:?}: {sql}");
    }
}

#[test]
fn effects_that_all_dialects_share() {
    let cases = [
        (Plain, ""),
        (Plain, " ; -- commit\n /* ; begin */ ;"),
        (Plain, "SeLeCt 'it''s; commit', \"a\"\"; commit\""),
        (Plain, "select case when a then 1 end; delete from t"),
        (Plain, "update t set autocommit = 1, é = 2"),
        (Plain, "with a as (select 1) insert into temp select * from a"),
        (Plain, "((select 1)) union (select 2)"),
        (Plain, "explain select 1"),
        (Plain, "select '; commit"),
        (Local, "savepoint a; release savepoint a"),
        (Local, "rollback to a"),
        (Session, "create temporary table t (a int); select 1"),
        (Session, "frobnicate"),
        (Session, "\"commit\""),
        (TransactionControl, "begin"),
        (TransactionControl, "\u{feff}ROLLBACK;"),
        (TransactionControl, "select (1);/**/commit-- done"),
    ];
    for &dialect in DIALECTS {
        assert_effects(dialect, &cases);
    }
}

#[test]
fn ddl_changes_names_in_all_dialects() {
    let cases = [
        (true, "create table t (a int)"),
        (true, "select 1; alter table t add b int; select 2"),
        (true, "drop view v"),
        (false, "insert into t select 'drop table t'"),
    ];
    for &dialect in DIALECTS {
        assert_flags(dialect, |reading| reading.changes_names, &cases);
    }
}

#[cfg(feature = "postgres")]
#[test]
fn postgres_effects() {
    let cases = [
        (Plain, "/* /* */ ; commit */ select 1"),
        (Plain, r"select E'\'; commit'"),
        (Plain, "select e'a'\n'\\'; commit'"),
        (Plain, "select $$; commit$$, $a$ $$; end $a$, $1"),
        (Plain, "select pg_advisory_xact_lock(1), 'pg_advisory_lock(1)'"),
        (Plain, "select 1 as into, t.into from t"),
        (Plain, "explain (analyze, format json) update t set a = 1"),
        (Plain, "explain analyze verbose select 1"),
        (Plain, "truncate t; notify c; copy t to stdout; table t; show all"),
        (Local, "set local role a; set constraints all deferred; lock t"),
        (Local, "set transaction isolation level serializable"),
        (Local, "select set_config('a.b', f($1, false), TRUE)"),
        (Local, "select * into u from t"),
        (Local, "create table temp (a int)"),
        (Local, "rollback work to savepoint a"),
        (Local, "create rule r as on insert to t do (notify a; notify b)"),
        (Local, "create function f() set search_path = pg_temp as $$ begin end $$"),
        (Local, "create function f() begin atomic select case when a then 1 end; end"),
        (Session, "set role a"),
        (Session, "set local.tenant = 1"),
        (Session, "select set_config('a.b', 'c', false)"),
        (Session, "select set_config('a.b', 'c', not true)"),
        (Session, "select set_config('a.b', set_config('c.d', '', true), false)"),
        (Session, "select pg_catalog.\"pg_try_advisory_lock\" (1)"),
        (Session, "update pg_settings set setting = 1"),
        (Session, "select * into temp u from t"),
        (Session, "create or replace temp view v as select 1"),
        (Session, "create table PG_TEMP.t (a int)"),
        (Session, "explain analyze create local temp table t as select 1"),
        (Session, "prepare transaction as select 1"),
        (Session, "do $$ begin commit; end $$"),
        (Session, "listen c"),
        (TransactionControl, "start transaction"),
        (TransactionControl, "abort"),
        (TransactionControl, "prepare transaction 'a'"),
        (TransactionControl, r"select '\'; end"),
        (TransactionControl, "select a$b$, $1, x[1] # 2; -- c\rcommit"),
        (TransactionControl, "select begin atomic from t; end"),
        (TransactionControl, "create procedure p() begin atomic end; end"),
        (TransactionControl, "create procedure p() begin atomic select 1; end; end"),
    ];
    assert_effects(Dialect::Postgres, &cases);
}

#[cfg(feature = "postgres")]
#[test]
fn postgres_flags() {
    let changes_names = [
        (true, "set search_path to a"),
        (true, "set local \"search_path\" = a"),
        (true, "set schema 'a'"),
        (true, "reset all"),
        (true, "discard plans"),
        (true, "deallocate all"),
        (true, "with a as (select 1) select * into b from a"),
        (true, "select set_config('search_path', $1, true)"),
        (true, "select set_config($1, $2, true)"),
        (false, "select set_config('app.user', $1, true)"),
        (false, "set constraints all deferred"),
        (false, "show search_path"),
    ];
    assert_flags(Dialect::Postgres, |reading| reading.changes_names, &changes_names);
    let asks_read_only = [
        (true, "begin isolation level repeatable read, read only"),
        (true, "set session characteristics as transaction read only"),
        (true, "set default_transaction_read_only = on"),
        (true, "select set_config('transaction_read_only', 'on', true)"),
        (false, "select set_config('transaction_read_only', 'off', true)"),
        (false, "set session transaction_read_only to off"),
        (false, "show transaction_read_only"),
        (false, "begin read write"),
    ];
    assert_flags(Dialect::Postgres, |reading| reading.asks_read_only, &asks_read_only);
}

#[cfg(feature = "sqlite")]
#[test]
fn sqlite_effects() {
    let cases = [
        (Plain, "select [; commit], `; commit`"),
        (Plain, "replace into t values (1)"),
        (Plain, "explain query plan select 1"),
        (Local, "explain commit"),
        (Local, "rollback transaction to savepoint a"),
        (Local, "create trigger g insert on t begin select case 1 when 1 then 2 end; end;"),
        (Local, "explain create trigger g insert on t begin select 1; end"),
        (Session, "create temp trigger g insert on t begin select 1; select 2; end"),
        (Session, "create table [temp].t (a)"),
        (Session, "pragma foreign_keys = on"),
        (Session, "attach 'a' as b"),
        (TransactionControl, "begin immediate"),
        (TransactionControl, "/* /* */ end"),
        (TransactionControl, r"select e'\', $a$; commit"),
        (TransactionControl, "create table t (trigger int); commit"),
        (TransactionControl, "create trigger g insert on t begin select 1; end; end"),
    ];
    assert_effects(Dialect::Sqlite, &cases);
    let asks_read_only = [
        (true, "pragma query_only = 1"),
        (false, "pragma query_only(off)"),
        (false, "pragma query_only"),
    ];
    assert_flags(Dialect::Sqlite, |reading| reading.asks_read_only, &asks_read_only);
}

#[cfg(feature = "mysql")]
#[test]
fn mysql_effects() {
    let cases = [
        (Plain, r#"select '\'; commit', "\"; commit", `; commit` # ; commit"#),
        (Plain, "select /*+ hint */ @a = 1, @@autocommit"),
        (Plain, "describe t"),
        (Session, "select @a := 1"),
        (Session, "select 1 into @a"),
        (Session, "select get_lock('a', 1)"),
        (Session, "set local sql_mode = ''"),
        (Session, "set transaction read only"),
        (Session, "set @autocommit = 1, @a = @@autocommit = 1"),
        (Session, "set global autocommit = 1"),
        (Session, "/*!40101 set names utf8 */"),
        (Session, "drop temporary table t; drop prepare p"),
        (Session, "create or replace temporary table t (a int)"),
        (Session, "begin not atomic select 1; begin select 2; end; end"),
        (Session, "analyze select 1"),
        (Session, "use d"),
        (TransactionControl, "create table t (a int)"),
        (TransactionControl, "truncate t"),
        (TransactionControl, "lock tables t write"),
        (TransactionControl, "analyze table t"),
        (TransactionControl, "set autocommit = 0"),
        (TransactionControl, "set @a = f(1, 2), @@session.autocommit := 1"),
        (TransactionControl, "xa start 'a'"),
        (TransactionControl, "/*M!100100 begin */"),
        (TransactionControl, "select 1--1; commit"),
    ];
    assert_effects(Dialect::MySql, &cases);
    let asks_read_only = [
        (true, "start transaction read only"),
        (true, "set @@tx_read_only := 1"),
        (false, "set session transaction_read_only = off"),
        (false, "select @@transaction_read_only"),
    ];
    assert_flags(Dialect::MySql, |reading| reading.asks_read_only, &asks_read_only);
    assert!(inspect("use d", Dialect::MySql).changes_names);
}

#[test]
fn any_text_gets_a_reading() {
    let pieces: Vec<_> = "' \" ` [ ] $ $$ $a$ \\ e' /* */ /*! /*M! -- # ; ( ) , . @ : = 1 é \0 \n \
        set begin atomic end create function trigger explain into set_config( select rollback"
        .split(' ')
        .collect();
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..20_000 {
        let mut sql = String::new();
        for _ in 0..random.usize(..16) {
            sql.push_str(pieces[random.usize(..pieces.len())]);
            sql.extend(random.bool().then_some(' '));
        }
        for &dialect in DIALECTS {
            assert_ne!(inspect(&sql, dialect).effect, Effect::Unknown, "{sql:?}");
        }
    }
}

#[cfg(feature = "postgres")]
#[test]
fn postgres_state_that_is_read_or_only_set() {
    let reads = [
        (true, "select pg_catalog.LASTVAL()"),
        (true, "insert into t values (currval('s')); select 1"),
        (false, "insert into t values (nextval('s'), currval('s'))"),
        (false, "insert into t default values; select lastval()"),
        (false, "create table t (a int default currval('s'))"),
        (false, "select 'lastval()', lastval"),
    ];
    assert_flags(Dialect::Postgres, |reading| reading.reads_id, &reads);
    let sets = [
        (true, "set a.b = 1; set role r;"),
        (
            true,
            "select pg_catalog.set_config($1, lower($2), false) as it, set_config('a', 'b', true)",
        ),
        (false, "select set_config('a', 'b', false), current_setting('a')"),
        (true, "select set_config('a', 'b', false) from t"),
        (true, "select 1; set a.b = 1"),
        (false, "commit prepared 'a'"),
        (false, ""),
    ];
    assert_flags(Dialect::Postgres, |reading| reading.only_sets, &sets);
}

#[cfg(feature = "postgres")]
#[test]
fn postgres_calls_are_found_by_name() {
    let sql = r#"insert into t (a) select F(1), s."G""h" (2), f(count(*)), s.max(1), 'i(' where a in (1)"#;
    assert_eq!(super::called_functions(sql), ["G\"h", "f", "max"]);
    let calls = [(true, sql), (false, "select count(*) from t"), (false, "create table t (a int)")];
    assert_flags(Dialect::Postgres, |reading| reading.calls != 0, &calls);
}

#[cfg(feature = "mysql")]
#[test]
fn mysql_state_that_is_read_or_only_set() {
    let reads = [
        (true, "select last_insert_id( )"),
        (true, "show warnings"),
        (false, "update t set n = last_insert_id(n + 1)"),
        (false, "select identity, @identity from t"),
    ];
    assert_flags(Dialect::MySql, |it| it.reads_id || it.reads_counts, &reads);
    let sets = [(true, "set @a = 1"), (true, "use shop"), (false, "set @@global.a = 1")];
    assert_flags(Dialect::MySql, |reading| reading.only_sets, &sets);
}

#[cfg(all(feature = "postgres", feature = "mysql", feature = "sqlite"))]
#[test]
fn masking_leaves_no_value() {
    use super::Dialect::{MySql, Postgres, Sqlite};
    let cases = [
        (Postgres, "ALTER ROLE \"a b\"\n  PASSWORD 's''1' -- s", "ALTER ROLE \"a b\" PASSWORD ?"),
        (
            Postgres,
            "select E's\\n', $t$ s $t$, $12, -1.5e3, t1.c2",
            "select ?, ?, $12, -?.?, t1.c2",
        ),
        (Postgres, "select 'left open", "select ?"),
        (Postgres, "select 'a\\' s ', 1", "select ? ..."),
        (MySql, "select 'a\\', 's', 0x73", "select ? ..."),
        (MySql, "select /*! \"s\", */ `é`, 0x73 # s", "select ?, `é`, ?"),
        (Sqlite, "select ?2, :name, x'73', [a b]", "select ?2, :name, x?, [a b]"),
    ];
    for (dialect, sql, expected) in cases {
        assert_eq!(super::masked(sql, dialect), expected);
    }
    let long = super::masked(&"é, ".repeat(100_000), Postgres);
    assert!(long.len() < 2100 && long.ends_with(" ..."));
}
