//! What the database's own code may do to a session, by the names through which a statement reaches it.
//!
//! A function's source says what it does. The catalog says what calls it: another function, a trigger,
//! a view, a policy, a default or a constraint. Names stand for all that have them, in any schema.
//! A function's is kept with a parenthesis behind it, so that it is not taken for a column or a table.

use super::literal;
use crate::drivers::sql::{Traits, stateful_functions, trace_body};
use std::collections::{BTreeSet, HashMap, HashSet};

/// What the server is installed with has a lower one.
pub(crate) const FIRST_USER_OID: u32 = 16384;
const FEW_FUNCTIONS: usize = 200;
/// Stands for every statement. An operator or a cast has no name in the text that uses it.
const ANY_NAME: &str = "";
/// Libraries whose volatile functions neither write nor keep anything in the session.
const RANDOM_LIBRARIES: &str = "'$libdir/pgcrypto', '$libdir/uuid-ossp', 'pgcrypto', 'uuid-ossp'";
/// Where a definition is read from. With its verb, each use of it would count as DDL.
const AFTER_CREATE: usize = "CREATE ".len() + 1;
const FIELD: char = '\u{1}';
const ROW: char = '\u{2}';

/// Asked apart, since a query that the role may not run would fail its transaction.
const MAY_READ: &str = "/* scopepool */ \
    SELECT pg_catalog.bool_and(pg_catalog.has_table_privilege('pg_catalog.pg_' || name, 'SELECT'))::text \
    FROM pg_catalog.unnest('{proc,language,depend,class,rewrite,policy,attrdef,trigger,constraint,inherits,type}'::text[]) name";

/// An IMMUTABLE function with one of these words in it can give another result later.
#[rustfmt::skip]
const VARYING: &[&str] = &[
    "from", "table", "execute", "show", "current_setting", "current_user", "current_role",
    "session_user", "user", "current_schema", "current_schemas", "now", "current_date",
    "current_time", "current_timestamp", "localtime", "localtimestamp", "clock_timestamp",
    "statement_timestamp", "transaction_timestamp", "random", "gen_random_uuid", "nextval",
    "pg_has_role",
];

#[derive(Default)]
pub(crate) struct Catalog {
    /// The generation of the schema that it shows. `None` before the first look.
    pub(crate) generation: Option<super::Generation>,
    /// The role may not read the catalog, or the server has none.
    pub(crate) is_hidden: bool,
    /// It has few functions, and none that a plan could hold the result of. The server can then
    /// show that this is still so in less time than it takes to plan again.
    pub(crate) has_nothing_to_fold: bool,
    names: HashMap<String, Reach>,
    functions: HashSet<String>,
}

/// What a statement with this name in it may do.
#[derive(Clone, Copy, Default, PartialEq)]
struct Reach {
    always: Traits,
    if_writing: Traits,
    /// Only where the statement's own text calls it.
    if_called: Traits,
}

impl Catalog {
    pub(crate) fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    pub(crate) fn has_function(&self, name: &str) -> bool {
        self.functions.contains(name)
    }

    /// What every statement that runs code may do.
    pub(crate) fn of_any(&self, is_writing: bool) -> Traits {
        self.of(ANY_NAME, false, is_writing) - Traits::FOLDS
    }

    pub(crate) fn of(&self, name: &str, is_called: bool, is_writing: bool) -> Traits {
        let only_if = |holds, traits| if holds { traits } else { Traits::empty() };
        let function = is_called.then(|| self.names.get(&called(name))).flatten();
        let traits = |it: &Reach| it.always | it.if_called | only_if(is_writing, it.if_writing);
        self.names.get(name).into_iter().chain(function).map(traits).collect()
    }
}

/// A reading of the catalog, as questions and their answers. It takes two round trips, and more
/// only where some function leaves a trace.
pub(crate) struct Look {
    catalog: Catalog,
    stage: Stage,
    /// For each name, what uses it.
    users: HashMap<String, Vec<(String, Use)>>,
    /// The names whose users the server has been asked for.
    asked: HashSet<String>,
}

enum Stage {
    Rights,
    Sources,
    Users(BTreeSet<String>),
    Done,
}

#[derive(Clone, Copy)]
enum Use {
    /// A view, a policy or a parent table passes reads on as reads, and writes as writes.
    Through,
    /// A trigger, a default, a constraint or a cascade.
    OnWrite,
    /// A function may do anything with it.
    InCode,
}

impl Look {
    pub(crate) fn new(generation: super::Generation) -> Self {
        let catalog = Catalog { generation: Some(generation), ..Catalog::default() };
        Self { catalog, stage: Stage::Rights, users: HashMap::new(), asked: HashSet::new() }
    }

    /// A query that selects one text. `None` once the look is over.
    pub(crate) fn question(&self) -> Option<String> {
        match &self.stage {
            Stage::Rights => Some(MAY_READ.to_owned()),
            Stage::Sources => Some(sources()),
            Stage::Users(names) => Some(users_of(names)),
            Stage::Done => None,
        }
    }

    pub(crate) fn answer(&mut self, text: &str) {
        let rows = text.split(ROW).map(|row| Vec::from_iter(row.split(FIELD)));
        match std::mem::replace(&mut self.stage, Stage::Done) {
            Stage::Rights if text == "true" => return self.stage = Stage::Sources,
            Stage::Rights | Stage::Done => return self.give_up(),
            Stage::Sources => self.read_sources(&Vec::from_iter(rows)),
            Stage::Users(names) => {
                self.asked.extend(names);
                for row in rows {
                    let [used, user, how] = row[..] else { continue };
                    let how = match how {
                        "through" => Use::Through,
                        "write" => Use::OnWrite,
                        _ => Use::InCode,
                    };
                    self.users.entry(used.to_owned()).or_default().push((user.to_owned(), how));
                }
            }
        }
        self.spread();
        let unasked = self.catalog.names.iter().filter(|(name, reach)| {
            !(reach.always | reach.if_writing).is_empty() && !self.asked.contains(*name)
        });
        let unasked = BTreeSet::from_iter(unasked.map(|(name, _)| name.clone()));
        if !unasked.is_empty() {
            self.stage = Stage::Users(unasked);
        }
    }

    pub(crate) fn give_up(&mut self) {
        self.catalog.is_hidden = true;
        self.stage = Stage::Done;
    }

    pub(crate) fn finish(self) -> Catalog {
        self.catalog
    }

    fn read_sources(&mut self, rows: &[Vec<&str>]) {
        let varies = |row: &&Vec<&str>| matches!(row[..], [_, "v" | "s" | "r", ..]);
        let varying =
            HashSet::<String>::from_iter(rows.iter().filter(varies).map(|row| called(row[0])));
        let may_fold = |row: &Vec<&str>| match row[..] {
            [_, "i" | "e", language, _] => !matches!(language, "c" | "internal"),
            [_, kind, ..] => kind == "many",
            _ => false,
        };
        self.catalog.has_nothing_to_fold = !rows.iter().any(may_fold);
        for row in rows {
            let [name, kind, language, source] = row[..] else { continue };
            let (mut words, mut reach) = (HashSet::new(), Reach::default());
            let mut traits = match language {
                "sql" | "plpgsql" => trace_body(source, &mut |word, is_called| {
                    words.extend(is_called.then(|| called(word)));
                    if !words.contains(word) {
                        words.insert(word.to_owned());
                    }
                }),
                _ if kind == "v" => Traits::UNREAD,
                _ => Traits::empty(),
            };
            if !traits.contains(Traits::EVALUATES) {
                traits -= Traits::QUOTES_DDL;
            }
            let can_vary = |word: &String| VARYING.contains(&&**word) || varying.contains(word);
            if kind == "i" && words.iter().any(can_vary) {
                traits |= Traits::FOLDS;
            }
            match (kind, language) {
                ("write", _) => reach.if_writing = traits,
                _ => reach.always = traits,
            }
            if kind == "v" {
                reach.if_called = Traits::WRITES | Traits::STATE;
            }
            let is_function = !matches!(kind, "read" | "write");
            self.catalog.functions.extend(is_function.then(|| name.to_owned()));
            let name = &if is_function { called(name) } else { name.to_owned() };
            self.add(name, reach);
            for word in words {
                self.users.entry(word).or_default().push((name.to_owned(), Use::InCode));
            }
        }
    }

    /// Says whether that has added anything.
    fn add(&mut self, name: &str, more: Reach) -> bool {
        if more == Reach::default() {
            return false;
        }
        let reach = self.catalog.names.entry(name.to_owned()).or_default();
        let before = *reach;
        reach.always |= more.always;
        reach.if_writing |= more.if_writing;
        reach.if_called |= more.if_called;
        *reach != before
    }

    /// Gives each name the traits of all that it uses.
    fn spread(&mut self) {
        let users = std::mem::take(&mut self.users);
        let mut changed = Vec::from_iter(self.catalog.names.keys().cloned());
        while let Some(name) = changed.pop() {
            let Reach { always, if_writing, .. } = self.catalog.names[&name];
            for (user, how) in users.get(&name).into_iter().flatten() {
                let more = match how {
                    Use::Through => Reach { always, if_writing, ..Reach::default() },
                    // A trigger seldom runs its DDL, as for a new partition. That counts as another client's.
                    Use::OnWrite => Reach {
                        if_writing: (always | if_writing) - Traits::DEFINES - Traits::QUOTES_DDL,
                        ..Reach::default()
                    },
                    Use::InCode => Reach { always: always | if_writing, ..Reach::default() },
                };
                if self.add(user, more) {
                    changed.push(user.clone());
                }
            }
        }
        self.users = users;
    }
}

fn called(name: &str) -> String {
    format!("{name}(")
}

fn names_array<'a>(names: impl Iterator<Item = &'a str>) -> String {
    format!("ARRAY[{}]::pg_catalog.name[]", Vec::from_iter(names.map(literal)).join(", "))
}

/// Makes one text of a query's distinct rows, which every client can read in one round trip.
fn as_text(fields: &[&str], query: &str) -> String {
    let clean = |field| format!("pg_catalog.translate({field}::text, E'\\x01\\x02', '  ')");
    let row = Vec::from_iter(fields.iter().map(clean)).join(" || E'\\x01' || ");
    format!(
        "/* scopepool */ SELECT coalesce(pg_catalog.string_agg(DISTINCT ({row}) COLLATE \"C\", E'\\x02'), '') \
         FROM ({query}) found ({})",
        fields.join(", ")
    )
}

/// Every function of the user's, and what else calls one of the server's own that leaves state.
///
/// A function's kind is its volatility, with three more. An extension's IMMUTABLE ones are `e` and its
/// STABLE ones `x`, and both are taken at their word. `r` is volatile only for its random numbers.
fn sources() -> String {
    let own = names_array(stateful_functions());
    let query = format!(
        "WITH own AS (SELECT ':funcid (' || pg_catalog.string_agg(oid::text, '|') || ') ' AS calls \
                      FROM pg_catalog.pg_proc WHERE proname = ANY ({own})) \
         SELECT p.proname, CASE WHEN is_trusted THEN CASE p.provolatile WHEN 'i' THEN 'e' ELSE 'x' END \
             WHEN p.provolatile = 'v' AND p.probin IN ({RANDOM_LIBRARIES}) THEN 'r' ELSE p.provolatile::text END, \
             l.lanname::text, CASE WHEN is_trusted OR l.lanname NOT IN ('sql', 'plpgsql') THEN '' \
                 WHEN p.prosrc = '' THEN coalesce(pg_catalog.substr(pg_catalog.pg_get_functiondef(p.oid), {AFTER_CREATE}), '') ELSE p.prosrc END \
         FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = p.prolang, \
             LATERAL (SELECT p.provolatile <> 'v' AND EXISTS (SELECT FROM pg_catalog.pg_depend d \
                 WHERE d.classid = p.tableoid AND d.objid = p.oid AND d.deptype = 'e')) t (is_trusted) \
             WHERE p.oid >= {FIRST_USER_OID} \
         UNION ALL SELECT '', 'many', 'c', '' FROM pg_catalog.pg_proc WHERE oid >= {FIRST_USER_OID} \
             HAVING pg_catalog.count(*) > {FEW_FUNCTIONS} \
         UNION ALL SELECT c.relname, kind, 'sql', source FROM ( \
             SELECT ev_class, CASE ev_type WHEN '1' THEN 'read' ELSE 'write' END, pg_catalog.substr(pg_catalog.pg_get_ruledef(oid), {AFTER_CREATE}) \
                 FROM pg_catalog.pg_rewrite, own WHERE oid >= {FIRST_USER_OID} AND ev_action::text ~ calls \
             UNION ALL SELECT polrelid, 'read', pg_catalog.concat(pg_catalog.pg_get_expr(polqual, polrelid), ' ', \
                 pg_catalog.pg_get_expr(polwithcheck, polrelid)) \
                 FROM pg_catalog.pg_policy, own WHERE pg_catalog.concat(polqual::text, polwithcheck::text) ~ calls \
             UNION ALL SELECT conrelid, 'write', pg_catalog.pg_get_expr(conbin, conrelid) \
                 FROM pg_catalog.pg_constraint, own WHERE conbin::text ~ calls \
             UNION ALL SELECT adrelid, 'write', pg_catalog.pg_get_expr(adbin, adrelid) \
                 FROM pg_catalog.pg_attrdef, own WHERE adbin::text ~ calls \
         ) s (relation, kind, source) JOIN pg_catalog.pg_class c ON c.oid = relation"
    );
    as_text(&["name", "kind", "language", "source"], &query)
}

/// What uses the functions, relations and domains of these names, without naming them in a body.
fn users_of(names: &BTreeSet<String>) -> String {
    let functions = names_array(names.iter().filter_map(|name| name.strip_suffix('(')));
    let names = names_array(names.iter().map(String::as_str));
    let query = format!(
        "WITH used (class, id, name, is_code) AS ( \
             SELECT tableoid, oid, proname || '(', true FROM pg_catalog.pg_proc WHERE proname = ANY ({functions}) AND oid >= {FIRST_USER_OID} \
             UNION ALL SELECT tableoid, oid, relname::text, false FROM pg_catalog.pg_class WHERE relname = ANY ({names}) AND oid >= {FIRST_USER_OID} \
             UNION ALL SELECT tableoid, oid, typname::text, true FROM pg_catalog.pg_type WHERE typname = ANY ({names}) AND typtype = 'd'), \
         d AS (SELECT name, is_code, classid, objid FROM used \
               JOIN pg_catalog.pg_depend ON refclassid = class AND refobjid = id AND deptype = 'n') \
         SELECT name, coalesce(c.relname::text, '{ANY_NAME}'), how FROM ( \
             SELECT name, ev_class, CASE ev_type WHEN '1' THEN 'through' ELSE 'write' END \
                 FROM d JOIN pg_catalog.pg_rewrite x ON (x.tableoid, x.oid) = (classid, objid) \
             UNION ALL SELECT name, polrelid, 'through' FROM d JOIN pg_catalog.pg_policy x ON (x.tableoid, x.oid) = (classid, objid) \
             UNION ALL SELECT name, tgrelid, 'write' FROM d JOIN pg_catalog.pg_trigger x ON (x.tableoid, x.oid) = (classid, objid) WHERE is_code \
             UNION ALL SELECT name, adrelid, 'write' FROM d JOIN pg_catalog.pg_attrdef x ON (x.tableoid, x.oid) = (classid, objid) WHERE is_code \
             UNION ALL SELECT name, conrelid, 'write' FROM d JOIN pg_catalog.pg_constraint x ON (x.tableoid, x.oid) = (classid, objid) \
                 WHERE is_code AND conrelid <> 0 \
             UNION ALL SELECT name, objid, 'write' FROM d WHERE is_code AND classid = 'pg_catalog.pg_class'::regclass \
             UNION ALL SELECT name, confrelid, 'write' FROM used JOIN pg_catalog.pg_constraint ON conrelid = id \
                 WHERE NOT is_code AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd')) \
             UNION ALL SELECT name, inhparent, 'through' FROM used JOIN pg_catalog.pg_inherits ON inhrelid = id WHERE NOT is_code \
             UNION ALL SELECT name, 0, 'code' FROM d WHERE is_code AND classid IN \
                 ('pg_catalog.pg_operator'::regclass, 'pg_catalog.pg_cast'::regclass) \
         ) u (name, relation, how) LEFT JOIN pg_catalog.pg_class c ON c.oid = relation \
         UNION ALL SELECT name, proname || '(', 'code' FROM d JOIN pg_catalog.pg_proc x ON (x.tableoid, x.oid) = (classid, objid) \
         UNION ALL SELECT name, typname::text, 'code' FROM d JOIN pg_catalog.pg_type x ON (x.tableoid, x.oid) = (classid, objid) WHERE is_code \
         UNION ALL SELECT name, typname::text, 'code' FROM d JOIN pg_catalog.pg_constraint x ON (x.tableoid, x.oid) = (classid, objid) \
             JOIN pg_catalog.pg_type t ON t.oid = contypid"
    );
    as_text(&["used", "used_by", "how"], &query)
}
