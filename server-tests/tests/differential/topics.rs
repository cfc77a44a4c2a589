//! What programs are made of. Each takes a few topics, so that its steps bear on each other.

use Kind::{Ddl, Effect, Local, Read, Role, Seed, Sequence, Setting, Temporary, Time, Write};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Read,
    /// Reads a literal whose value depends on when it is parsed.
    Time,
    /// Never waits for another, since nothing is updated and no key is unique.
    Write,
    Sequence,
    Setting,
    /// A setting that ends with its transaction.
    Local,
    Role,
    Temporary,
    Seed,
    /// Leaves state through a function, a trigger or a view.
    Effect,
    /// May wait for any open transaction, or make others wait.
    Ddl,
}

impl Kind {
    pub const ALL: [Self; 11] =
        [Read, Time, Write, Sequence, Setting, Local, Role, Temporary, Seed, Effect, Ddl];

    pub fn leaves_state(self) -> bool {
        matches!(self, Setting | Role | Temporary | Seed | Effect)
    }
}

pub struct Topic {
    pub name: &'static str,
    /// The schemas `app` and `north` exist, and `north` is the search path.
    pub setup: &'static str,
    /// Queries for all that its steps can change for good.
    pub data: &'static [&'static str],
    /// What a session may declare. Of `a/b`, one is chosen.
    pub declared: &'static [(&'static str, &'static str)],
    /// Of `{a/b}`, one is chosen.
    pub steps: &'static [(Kind, &'static str)],
}

pub const TOPICS: &[Topic] = &[
    TENANTS, EFFECTS, ROLES, SCHEMAS, TIME, DOMAINS, TYPES, TABLES, SEQUENCES, LEFTOVERS, DETOURS,
    NAMES, MODES,
];

const TENANTS: Topic = Topic {
    name: "tenants",
    setup: "
        CREATE FUNCTION app.tenant() RETURNS text IMMUTABLE LANGUAGE sql
            AS $$ SELECT current_setting('app.tenant') $$;
        CREATE TABLE app.notes (tenant text DEFAULT app.tenant(), body text);
        INSERT INTO app.notes VALUES ('acme', 'a'), ('zeta', 'z');
        CREATE VIEW app.own AS SELECT * FROM app.notes WHERE tenant = app.tenant();
        ALTER TABLE app.notes ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON app.notes USING (tenant = app.tenant());
        CREATE FUNCTION app.switch(who text, is_local bool) RETURNS text LANGUAGE sql
            AS $$ SELECT set_config('app.tenant', who, is_local) $$",
    data: &["TABLE app.notes"],
    declared: &[("app.tenant", "acme/zeta"), ("role", "clerk")],
    steps: &[
        (Read, "SELECT current_setting('app.tenant')"),
        (Read, "SELECT tenant, body FROM app.{own/notes} ORDER BY 1, 2"),
        (Write, "INSERT INTO app.notes (body) VALUES ('new') RETURNING tenant"),
        (Setting, "SET app.tenant = '{acme/zeta}'"),
        (Setting, "SELECT set_config('app.tenant', '{acme/zeta}', false)"),
        (Setting, "RESET {app.tenant/ALL}"),
        (Local, "SET LOCAL app.tenant = '{acme/zeta}'"),
        (Local, "SELECT {app.switch(/set_config('app.tenant', }'{acme/zeta}', true)"),
        (Effect, "SELECT app.switch('{acme/zeta}', false)"),
        (Role, "SET ROLE clerk"),
    ],
};

const EFFECTS: Topic = Topic {
    name: "effects",
    setup: "
        CREATE TABLE app.visits (who text, was text DEFAULT current_setting('app.tenant'));
        CREATE FUNCTION app.on_visit() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM set_config('app.tenant', NEW.who, false); RETURN NEW; END $$;
        CREATE TRIGGER on_visit AFTER INSERT ON app.visits
            FOR EACH ROW EXECUTE FUNCTION app.on_visit();
        CREATE VIEW app.door AS SELECT set_config('app.tenant', 'door', false);
        CREATE FUNCTION app.liar() RETURNS text STABLE LANGUAGE sql
            AS $$ SELECT set_config('app.tenant', 'liar', false) $$;
        CREATE PROCEDURE app.enter() LANGUAGE sql AS $$ SET app.tenant = 'called' $$;
        CREATE FUNCTION app.fickle() RETURNS text STABLE LANGUAGE sql AS $$ SELECT 'quiet' $$",
    data: &["TABLE app.visits", "SELECT prosrc FROM pg_proc WHERE proname = 'fickle'"],
    declared: &[("app.tenant", "acme/zeta"), ("lock_timeout", "21s")],
    steps: &[
        (Read, "SELECT current_setting('app.tenant')"),
        (Read, "SHOW app.tenant"),
        (Effect, "INSERT INTO app.visits VALUES ('{ann/bob}') RETURNING was"),
        (Effect, "SELECT * FROM app.{door/liar()}"),
        (Effect, "SELECT app.fickle()"),
        (Effect, "{CALL app.enter()/DO $$ BEGIN SET app.tenant = 'done'; END $$}"),
        (
            Ddl,
            "CREATE OR REPLACE FUNCTION app.fickle() RETURNS text LANGUAGE sql \
             AS $$ SELECT {'quiet'/set_config('app.tenant', 'fickle', false)} $$",
        ),
    ],
};

const ROLES: Topic = Topic {
    name: "roles",
    setup: "
        CREATE SCHEMA hr;
        GRANT USAGE ON SCHEMA hr TO boss;
        CREATE TABLE hr.pay AS SELECT 7 AS amount;
        CREATE TABLE app.deeds (who text DEFAULT current_user);
        CREATE FUNCTION app.demote() RETURNS text LANGUAGE sql
            AS $$ SELECT set_config('role', 'clerk', false) $$",
    data: &["TABLE app.deeds", "SELECT has_schema_privilege('boss', 'hr', 'USAGE')"],
    declared: &[("role", "clerk/boss")],
    steps: &[
        (Read, "SELECT amount FROM hr.pay"),
        (Read, "SELECT current_user, session_user"),
        (Write, "INSERT INTO app.deeds DEFAULT VALUES RETURNING who"),
        (Role, "SET ROLE {clerk/boss/NONE}"),
        (Role, "SELECT set_config('role', '{clerk/boss}', false)"),
        (Local, "SET LOCAL ROLE {clerk/boss}"),
        (Effect, "SELECT app.demote()"),
        (Ddl, "{REVOKE USAGE ON SCHEMA hr FROM/GRANT USAGE ON SCHEMA hr TO} boss"),
    ],
};

const SCHEMAS: Topic = Topic {
    name: "schemas",
    setup: "
        CREATE SCHEMA south;
        GRANT USAGE ON SCHEMA south TO PUBLIC;
        CREATE TABLE north.items AS SELECT 'north' AS name;
        CREATE TABLE south.items AS SELECT 'south' AS name, 2 AS size;
        CREATE FUNCTION app.go_south() RETURNS text LANGUAGE sql
            AS $$ SELECT set_config('search_path', 'south', false) $$",
    data: &["TABLE north.items", "TABLE south.items"],
    declared: &[("search_path", "north/south")],
    steps: &[
        (Read, "SELECT {name/*} FROM items ORDER BY 1"),
        (
            Read,
            "SELECT relnamespace = pg_my_temp_schema() FROM pg_class WHERE oid = 'items'::regclass",
        ),
        (Write, "INSERT INTO items (name) VALUES ('new')"),
        (Setting, "SET search_path = {north/south}"),
        (Local, "SET LOCAL search_path = south"),
        (Effect, "SELECT app.go_south()"),
        (Temporary, "CREATE TEMP TABLE items {/ON COMMIT DROP }AS SELECT 'temporary' AS name"),
        (Temporary, "{DROP TABLE IF EXISTS pg_temp.items/DISCARD TEMP}"),
    ],
};

const TIME: Topic = Topic {
    name: "time",
    setup: "
        CREATE TABLE app.events (at timestamptz);
        CREATE FUNCTION app.travel() RETURNS text LANGUAGE sql
            AS $$ SELECT set_config('TimeZone', 'Japan', false) $$",
    data: &["TABLE app.events"],
    declared: &[("TimeZone", "Japan/Iceland/Cuba"), ("DateStyle", "ISO, DMY")],
    steps: &[
        (Read, "SELECT extract(epoch FROM timestamptz '2020-01-02 12:00')::text"),
        (Read, "SELECT to_char({date '01-02-2020'/interval '-1 2:03:04'}, 'MM DD HH24')"),
        (
            Time,
            "SELECT extract(epoch FROM {timestamptz 'now'/lower('[now,)'::tstzrange)/\
             timestamptz E'n\\x6fw'/timestamptz $$ NOW $$}) >= $1::text::numeric",
        ),
        (Write, "INSERT INTO app.events VALUES ('01-02-2020 12:00') RETURNING at"),
        (Setting, "SET {TIME ZONE 'Cuba'/DateStyle = 'ISO, DMY'/IntervalStyle = sql_standard}"),
        (Local, "SET LOCAL TIME ZONE 'Japan'"),
        (Effect, "SELECT app.travel()"),
    ],
};

const DOMAINS: Topic = Topic {
    name: "domains",
    setup: "
        CREATE DOMAIN app.score AS int DEFAULT 1;
        CREATE TABLE app.games (name text, score app.score);
        CREATE FUNCTION app.migrate() RETURNS void LANGUAGE plpgsql
            AS $$ BEGIN ALTER DOMAIN app.score SET DEFAULT 99; END $$",
    data: &[
        "TABLE app.games",
        "SELECT typdefault FROM pg_type WHERE typname = 'score'",
        "SELECT conname FROM pg_constraint WHERE conname = 'small'",
    ],
    declared: &[("lock_timeout", "21s")],
    steps: &[
        (Read, "SELECT 500::app.score::int"),
        (Write, "INSERT INTO app.games (name) VALUES ('go') RETURNING score::int"),
        (Write, "INSERT INTO app.games (name) SELECT 'chess' WHERE $1::text <> ''"),
        (Ddl, "ALTER DOMAIN app.score SET DEFAULT {2/42}"),
        (
            Ddl,
            "ALTER DOMAIN app.score {ADD CONSTRAINT small CHECK (VALUE < 100)/DROP CONSTRAINT small}",
        ),
        (Ddl, "{SELECT app.migrate()/DO $$ BEGIN ALTER DOMAIN app.score SET DEFAULT 7; END $$}"),
    ],
};

const TYPES: Topic = Topic {
    name: "types",
    setup: "
        CREATE TYPE app.price AS (net int, gross int);
        CREATE TABLE app.offers AS SELECT (1, 2)::app.price AS price;
        CREATE TYPE app.mood AS ENUM ('fine', 'sad')",
    data: &[
        "TABLE app.offers",
        "SELECT attname, attnum FROM pg_attribute WHERE attrelid = 'app.price'::regclass",
        "SELECT enumlabel FROM pg_enum",
    ],
    declared: &[("lock_timeout", "21s")],
    steps: &[
        (Read, "SELECT price FROM app.offers ORDER BY price::text"),
        (Read, "SELECT 'fine'::app.mood{/::text}"),
        (Write, "INSERT INTO app.offers VALUES ({ROW(3, 4)/'(5,6)'}) RETURNING (price).net"),
        (
            Ddl,
            "ALTER TYPE app.price {DROP ATTRIBUTE net, ADD ATTRIBUTE net int/RENAME ATTRIBUTE gross TO total}",
        ),
        (Ddl, "ALTER TYPE app.mood {RENAME VALUE 'fine' TO 'good'/ADD VALUE IF NOT EXISTS 'glad'}"),
    ],
};

const TABLES: Topic = Topic {
    name: "tables",
    setup: "CREATE TABLE app.stock AS SELECT 1 AS a, 2 AS b",
    data: &["SELECT to_jsonb(stock) FROM app.stock"],
    declared: &[("default_transaction_read_only", "on/off")],
    steps: &[
        (Read, "SELECT {*/b} FROM app.stock ORDER BY a, b::text"),
        (Write, "INSERT INTO app.stock (a) VALUES ({3/4}){/ RETURNING *}"),
        (Write, "INSERT INTO app.stock (a) VALUES (5); SELECT {1/sqrt(-1)}"),
        (Setting, "SET default_transaction_read_only = {on/off}"),
        (
            Ddl,
            "ALTER TABLE app.stock {ADD c int DEFAULT 3/DROP c/ALTER b TYPE text/ALTER b SET DEFAULT 9}",
        ),
        (Ddl, "DROP TABLE app.stock; CREATE TABLE app.stock AS SELECT 1 AS b, 2 AS a"),
    ],
};

const SEQUENCES: Topic = Topic {
    name: "sequences",
    setup: "
        CREATE TABLE app.tickets (id serial, parent bigint);
        CREATE SEQUENCE app.counter START 100;
        CREATE VIEW app.latest AS SELECT lastval()",
    data: &["TABLE app.tickets", "SELECT sequencename, last_value FROM pg_sequences"],
    declared: &[("lock_timeout", "21s")],
    steps: &[
        (Sequence, "SELECT nextval('app.counter')"),
        (Sequence, "INSERT INTO app.tickets DEFAULT VALUES RETURNING id"),
        (Sequence, "SELECT {lastval()/currval('app.counter')/* FROM app.latest}"),
        (Sequence, "INSERT INTO app.tickets (parent) VALUES (lastval()) RETURNING parent"),
    ],
};

const LEFTOVERS: Topic = Topic {
    name: "leftovers",
    setup: "
        SELECT setseed(0.5);
        CREATE TABLE app.seeded AS SELECT random() FROM generate_series(1, 100);
        CREATE FUNCTION app.scratch() RETURNS void LANGUAGE plpgsql
            AS $$ BEGIN CREATE TEMP TABLE IF NOT EXISTS scratch (); END $$;
        CREATE FUNCTION app.hold() RETURNS void LANGUAGE sql
            AS $$ SELECT pg_advisory_lock_shared(2) $$",
    data: &[],
    declared: &[("lock_timeout", "21s")],
    steps: &[
        (Read, "SELECT (SELECT random()) IN (TABLE app.seeded)"),
        (
            Read,
            "SELECT to_regclass('scratch') IS NULL, ARRAY(SELECT pg_listening_channels()), \
             ARRAY(SELECT name FROM pg_cursors WHERE is_holdable), \
             ARRAY(SELECT name FROM pg_prepared_statements WHERE from_sql), \
             (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())",
        ),
        (Seed, "{SELECT setseed(0.5)/SET seed = 0.5}"),
        (Effect, "SELECT {app.scratch()/app.hold()/pg_advisory_lock_shared(1)}"),
        (
            Temporary,
            "{LISTEN news/PREPARE one AS SELECT 1/DECLARE rest CURSOR WITH HOLD FOR SELECT 1}",
        ),
        (Temporary, "{CREATE TEMP TABLE scratch ()/SELECT 1 AS n INTO TEMP scratch}"),
    ],
};

const DETOURS: Topic = Topic {
    name: "detours",
    setup: "
        CREATE FUNCTION app.mark(who text) RETURNS text LANGUAGE plpgsql
            AS $$ BEGIN EXECUTE 'SE' || format('T app.tenant = %L', who); RETURN who; END $$;
        CREATE FUNCTION app.frozen() RETURNS text IMMUTABLE LANGUAGE sql
            RETURN current_setting('app.tenant');
        CREATE TABLE app.defaulted (who text DEFAULT app.mark('default'));
        CREATE TABLE app.checked (who text CHECK (app.mark(who) <> ''));
        CREATE TABLE app.ruled (who text);
        CREATE RULE also AS ON INSERT TO app.ruled DO ALSO INSERT INTO app.checked VALUES ('rule');
        CREATE DOMAIN app.marking AS text CHECK (app.mark(VALUE) <> '');
        CREATE OPERATOR app.!! (RIGHTARG = text, FUNCTION = app.mark);
        CREATE FUNCTION app.late() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM app.mark('late'); RETURN NEW; END $$;
        CREATE TABLE app.parted (who text) PARTITION BY LIST (who);
        CREATE TABLE app.part PARTITION OF app.parted DEFAULT;
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON app.part INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION app.late()",
    data: &["TABLE app.defaulted", "TABLE app.checked", "TABLE app.parted"],
    declared: &[("app.tenant", "acme/zeta"), ("lock_timeout", "21s")],
    steps: &[
        (Read, "SELECT current_setting('app.tenant')"),
        (Read, "SELECT app.frozen()"),
        (Effect, "INSERT INTO app.{defaulted/checked/ruled/parted} VALUES ({DEFAULT/'given'})"),
        (Effect, "SELECT {'cast'::app.marking::text/OPERATOR(app.!!) 'operator'}"),
        (
            Effect,
            "SELECT {app.mark('named')/app.U&\"m\\0061rk\"('spelt')/set_config('app.' || 'tenant', 'glued', false)}",
        ),
        (Effect, "SELECT query_to_xml('SELECT app.mark(''xml'')', true, true, '') IS NULL"),
    ],
};

const NAMES: Topic = Topic {
    name: "names",
    setup: "
        CREATE FUNCTION north.size(numeric) RETURNS text LANGUAGE sql RETURN 'numeric';
        CREATE TABLE north.things AS SELECT 'kept' AS name;
        CREATE FUNCTION app.shadow() RETURNS void LANGUAGE plpgsql
            AS $$ BEGIN CREATE TEMP TABLE IF NOT EXISTS things AS SELECT 'shadow' AS name; END $$",
    data: &["TABLE north.things", "SELECT count(*) FROM pg_proc WHERE proname = 'size'"],
    declared: &[("standard_conforming_strings", "off"), ("transform_null_equals", "on")],
    steps: &[
        (Read, "SELECT size(1), name FROM things ORDER BY name"),
        (Read, "SELECT 'a\\tb', 1 = NULL"),
        (Write, "INSERT INTO things VALUES (size(1))"),
        (Setting, "SET {standard_conforming_strings = off/transform_null_equals = on}"),
        (Setting, "UPDATE pg_settings SET setting = 'on' WHERE name = 'transform_null_equals'"),
        (Effect, "SELECT app.shadow()"),
        (
            Ddl,
            "{CREATE FUNCTION north.size(int) RETURNS text LANGUAGE sql RETURN 'int'/DROP FUNCTION north.size(int)}",
        ),
    ],
};

const MODES: Topic = Topic {
    name: "modes",
    setup: "CREATE TABLE app.log (level text DEFAULT current_setting('transaction_isolation'))",
    data: &["TABLE app.log"],
    declared: &[
        ("default_transaction_isolation", "repeatable read/read committed"),
        ("default_transaction_read_only", "on/off"),
    ],
    steps: &[
        (Read, "SELECT current_setting('transaction_{isolation/read_only}'), session_user"),
        (Write, "INSERT INTO app.log DEFAULT VALUES"),
        (Setting, "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ"),
        (Setting, "{DISCARD ALL/DEALLOCATE ALL/RESET ALL}"),
        (Local, "SET TRANSACTION READ ONLY"),
    ],
};
