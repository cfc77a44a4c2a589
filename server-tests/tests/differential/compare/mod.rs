//! Runs a program on both sides in step: first through the pool, then as a plain pool would.

mod flight;

use crate::bare::Bare;
use crate::client::{Answer, Client, Failure, Request};
use crate::program::{Block, End, Holder, Mode, Program, Route, Settings, Statement, Step};
use crate::stage::{Path, Stage};
use crate::tally::Tally;
use futures::future::{LocalBoxFuture, try_join_all};
use scopepool::{Conn, Error, ErrorKind, Isolation, Pool, Session, elastic, isolated, lend, scope};
use std::cell::{Cell, RefCell};
use std::time::{Duration, UNIX_EPOCH};

const PATIENCE: Duration = Duration::from_secs(60);
/// A call beside a guard waits this long if its scope has state there.
const LOCK_TIMEOUT: Duration = Duration::from_millis(200);
const NOT_YET_DEFINED: &str = "55000";

#[derive(Default)]
pub struct Outcome {
    pub tally: Tally,
    pub trace: Vec<String>,
    pub difference: Option<String>,
}

pub async fn run<D: Client>(stage: &Stage, program: &Program) -> Outcome {
    let (url, _pooler) = stage.set_up(&program.topics).await;
    let builder = Pool::builder(D::at(&url)).max_size(program.max_size).checkout_timeout(PATIENCE);
    // A statement outside any session is compared too, since it shows what a session has left.
    let builder = builder.require_session(false).lock_timeout(LOCK_TIMEOUT);
    let pool = builder.ping_timeout(PATIENCE).cleanup_timeout(PATIENCE).build().unwrap();
    let outcome = RefCell::<Outcome>::default();
    let difference = run_owners(stage, program, &pool, &outcome).await;
    pool.close().await;
    let mut outcome = Outcome { difference, ..outcome.into_inner() };
    outcome.tally.planned = program.owners.iter().map(Step::statements).sum();
    outcome
}

async fn run_owners<D: Client>(
    stage: &Stage,
    program: &Program,
    pool: &Pool<D>,
    outcome: &RefCell<Outcome>,
) -> Option<String> {
    for steps in &program.owners {
        let began = format!("{:.6}", UNIX_EPOCH.elapsed().unwrap().as_secs_f64());
        let [has_asked_twice, was_cut] = &<[Cell<bool>; 2]>::default();
        let owner = Owner { stage, pool, outcome, began, has_asked_twice, was_cut, conn: None };
        let ended = owner.step(steps, &Place::default()).await;
        if let Err(Stop::Differs(difference)) = ended {
            return Some(difference);
        }
        let (pooled, bare) = stage.data(&program.topics).await;
        if pooled != bare {
            // A refusal may come after the statement has run. Then nothing more can be compared.
            let difference = format!("The data\n  pool: {pooled:?}\n  bare: {bare:?}");
            return (!matches!(ended, Err(Stop::Refused))).then_some(difference);
        }
    }
    None
}

/// Why the rest of a block is left out.
enum Stop {
    /// The innermost transaction is to be rolled back.
    RollBack,
    /// The pool's own failure to begin or commit, which is yet to be judged.
    Transaction(Error),
    Refused,
    Differs(String),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Transaction(error)
    }
}

/// What surrounds a step on the bare side.
#[derive(Clone, Default)]
struct Place<'a> {
    /// Without one, each statement gets its own.
    connection: Option<&'a Bare>,
    levels: usize,
    declared: Settings,
    /// The blocks around it, for the tally.
    labels: Vec<&'static str>,
}

struct Owner<'a, D: Client> {
    stage: &'a Stage,
    pool: &'a Pool<D>,
    outcome: &'a RefCell<Outcome>,
    began: String,
    has_asked_twice: &'a Cell<bool>,
    was_cut: &'a Cell<bool>,
    /// What a sibling sends through.
    conn: Option<Conn<D>>,
}

type Ended = Result<(), Stop>;

impl<D: Client> Owner<'_, D> {
    fn step<'a>(&'a self, step: &'a Step, place: &'a Place<'a>) -> LocalBoxFuture<'a, Ended> {
        match step {
            Step::Statement(statement) => Box::pin(self.statement(statement, place)),
            Step::Block(block, body) => Box::pin(self.block(block, body, place)),
        }
    }

    async fn steps(&self, body: &[Step], place: &Place<'_>) -> Ended {
        for step in body {
            self.step(step, place).await?;
        }
        Ok(())
    }

    async fn block(&self, block: &Block, body: &[Step], outer: &Place<'_>) -> Ended {
        let needs_own = match block {
            Block::Sequence | Block::Session(_) | Block::Raw(_) | Block::Lent | Block::Siblings => {
                false
            }
            Block::Scope | Block::Elastic | Block::Ambient(..) => outer.connection.is_none(),
            Block::Beside(_) | Block::Flight(_) => false,
            Block::Isolated => true,
        };
        let own = if needs_own { Some(self.connect(outer).await) } else { None };
        let mut place = outer.clone();
        if let Some(own) = &own {
            (place.connection, place.levels) = (Some(own), 0);
        }
        if matches!(block, Block::Flight(_)) && !self.keeps_order(outer) {
            return self.steps(body, &place).await;
        }
        place.labels.push(label(block, outer));
        match block {
            Block::Flight(mishap) => Box::pin(self.flight(*mishap, body, &place)).await,
            Block::Sequence => self.steps(body, &place).await,
            Block::Scope => scope(self.steps(body, &place)).await,
            Block::Elastic => elastic(self.steps(body, &place)).await,
            Block::Isolated => isolated(self.steps(body, &place)).await,
            Block::Session(settings) => self.session(settings, body, place).await,
            Block::Ambient(mode, end) => Box::pin(self.ambient(*mode, *end, body, place)).await,
            Block::Raw(end) => Box::pin(self.raw(*end, body, place)).await,
            Block::Lent => lend().run(self.steps(body, &place)).await,
            Block::Beside(holder) => Box::pin(self.beside(*holder, body, &place)).await,
            Block::Siblings => {
                try_join_all(body.iter().map(|it| self.sibling(it, &place))).await.map(drop)
            }
        }
    }

    async fn beside(&self, holder: Holder, body: &[Step], place: &Place<'_>) -> Ended {
        self.has_asked_twice.set(true);
        let judge = |error| self.judge("A holder", &error);
        let _held = match holder {
            Holder::Guard => {
                Ok(self.pool.conn().await.map_err(judge)?.lock_owned().await.map_err(judge)?)
            }
            Holder::Transaction => {
                Err(self.pool.transaction_with().begin().await.map_err(judge)?)
            }
        };
        self.steps(body, place).await
    }

    async fn sibling(&self, step: &Step, place: &Place<'_>) -> Ended {
        let conn = self.pool.conn().await.map_err(|error| self.judge("A checkout", &error))?;
        let sibling = Owner { conn: Some(conn), began: self.began.clone(), ..*self };
        let own = self.connect(place).await;
        sibling.step(step, &Place { connection: Some(&own), ..place.clone() }).await
    }

    async fn connect(&self, place: &Place<'_>) -> Bare {
        let connection = self.stage.connect_bare().await;
        connection.declare(&place.declared, false).await;
        connection
    }

    async fn session(&self, settings: &Settings, body: &[Step], mut place: Place<'_>) -> Ended {
        let session = settings.iter().fold(Session::new(), |it, &(name, value)| match name {
            "role" => it.role(value),
            _ => it.set(name, value),
        });
        place.declared.extend(settings);
        let Some(connection) = place.connection else {
            return self.pool.with_session(session, self.steps(body, &place)).await;
        };
        let replaced = connection.declare(settings, place.levels > 0).await;
        // Any stop is followed by a rollback or by the connection's end, which puts them back too.
        self.pool.with_session(session, self.steps(body, &place)).await?;
        connection.put_back(replaced, place.levels > 0).await;
        Ok(())
    }

    async fn ambient(&self, mode: Mode, end: End, body: &[Step], mut place: Place<'_>) -> Ended {
        let connection = place.connection.expect("a transaction has a connection");
        let [begin, commit, roll_back] = transaction_sql(place.levels);
        let options = self.pool.transaction_with();
        let (options, choice) = match mode {
            Mode::Default => (options, ""),
            Mode::ReadOnly => (options.read_only(), "SET TRANSACTION READ ONLY"),
            Mode::RepeatableRead => (
                options.isolation(Isolation::RepeatableRead),
                "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
            ),
        };
        connection.run(&format!("{begin}; {choice}")).await;
        place.levels += 1;
        // Once, since a second attempt would repeat the bare side's statements too.
        let ended = options.run_once(async {
            self.steps(body, &place).await?;
            if end == End::Commit { Ok(()) } else { Err(Stop::RollBack) }
        });
        match ended.await {
            Ok(()) => connection.run(&commit).await,
            Err(Stop::RollBack) => connection.run(&roll_back).await,
            Err(Stop::Transaction(error)) => return Err(self.judge("A transaction", &error)),
            Err(stop) => return Err(stop),
        };
        Ok(())
    }

    async fn raw(&self, end: End, body: &[Step], mut place: Place<'_>) -> Ended {
        let [begin, commit, roll_back] = transaction_sql(place.levels);
        let batch = |sql| Request { route: Route::Batch, sql, parameter: None };
        self.compare(batch(&begin), &place).await?;
        place.levels += usize::from(place.connection.is_some());
        let last = match (self.steps(body, &place).await, end) {
            (Ok(()), End::Commit) => &commit,
            (Ok(()) | Err(Stop::RollBack), End::LeftOpen) => return Err(Stop::RollBack),
            (Ok(()) | Err(Stop::RollBack), _) => &roll_back,
            (stop, _) => return stop,
        };
        self.compare(batch(last), &place).await.map(drop)
    }

    async fn statement(&self, statement: &Statement, place: &Place<'_>) -> Ended {
        let has_worked = self.compare(self.request(statement), place).await?;
        self.count(statement, has_worked, place)
    }

    fn request<'a>(&'a self, Statement { route, sql, .. }: &'a Statement) -> Request<'a> {
        Request { route: *route, sql, parameter: sql.contains("$1").then_some(&self.began) }
    }

    fn count(&self, statement: &Statement, has_worked: bool, place: &Place<'_>) -> Ended {
        let tally = &mut self.outcome.borrow_mut().tally;
        tally.compared += 1;
        if has_worked {
            tally.note(statement.kind, statement.route, &place.labels);
        }
        if has_worked || place.levels == 0 { Ok(()) } else { Err(Stop::RollBack) }
    }

    /// Says whether it worked on both sides, or else failed alike on both.
    async fn compare(&self, request: Request<'_>, place: &Place<'_>) -> Result<bool, Stop> {
        let pooled = match &self.conn {
            Some(conn) => Box::pin(D::send_on(conn, request)).await,
            None => Box::pin(D::send(self.pool, request)).await,
        };
        self.check(request, pooled, place).await
    }

    /// Sends to the bare side what the pool has answered.
    async fn check(
        &self,
        request: Request<'_>,
        pooled: Answer,
        place: &Place<'_>,
    ) -> Result<bool, Stop> {
        self.outcome.borrow_mut().trace.push(format!("{}\n  {pooled:?}", request.sql));
        if let Err(Failure::Pool(error)) = &pooled {
            return Err(self.judge(request.sql, error));
        }
        let bare = match place.connection {
            Some(connection) => connection.send(request, D::READS_TYPES).await,
            None => self.connect(place).await.send(request, D::READS_TYPES).await,
        };
        if gist(&pooled) == gist(&bare) {
            return Ok(bare.is_ok());
        }
        // Between transactions these may change backends, and the new one says so of `lastval()`.
        let may_move = self.stage.path == Path::Pooler
            || place.labels.contains(&"elastic scope")
            || self.has_asked_twice.get()
            || self.was_cut.get();
        if may_move && gist(&pooled) == Err(Some(NOT_YET_DEFINED)) {
            return Err(self.refused());
        }
        let (pooled, bare) = (show(&pooled), show(&bare));
        Err(Stop::Differs(format!("{}\n  pool: {pooled}\n  bare: {bare}", request.sql)))
    }

    /// The server is sound and the pool has room, so only some of the pool's errors are refusals.
    fn judge(&self, what: &str, error: &Error) -> Stop {
        use ErrorKind::{Conflict, Misuse, OutcomeUnknown, RolledBack, SessionLost};
        let is_refusal = match error.kind() {
            Misuse | SessionLost | RolledBack | OutcomeUnknown | Conflict => true,
            // Only a holder by hand can be in the way.
            ErrorKind::LockTimeout => true,
            ErrorKind::Disconnected if self.was_cut.get() => true,
            _ => error.to_string().contains("could not be applied, so nothing was run"),
        };
        if !is_refusal {
            return Stop::Differs(format!("{what}\n  pool: {error:?}"));
        }
        self.refused()
    }

    fn refused(&self) -> Stop {
        self.outcome.borrow_mut().tally.refused += 1;
        Stop::Refused
    }
}

fn gist(answer: &Answer) -> Result<&[String], Option<&str>> {
    answer.as_deref().map_err(|failure| match failure {
        Failure::Server { sqlstate, .. } => Some(sqlstate.as_str()),
        Failure::Pool(_) => None,
    })
}

fn show(answer: &Answer) -> String {
    match answer {
        Ok(rows) => format!("[{}]", rows.join("; ")),
        Err(Failure::Server { sqlstate, words }) => format!("{sqlstate} {words}"),
        Err(Failure::Pool(error)) => format!("{error:?}"),
    }
}

/// How to begin, commit and roll back inside so many levels.
fn transaction_sql(levels: usize) -> [String; 3] {
    if levels == 0 {
        return ["BEGIN", "COMMIT", "ROLLBACK"].map(String::from);
    }
    ["SAVEPOINT", "RELEASE", "ROLLBACK TO"].map(|verb| format!("{verb} level_{levels}"))
}

fn label(block: &Block, outer: &Place<'_>) -> &'static str {
    match block {
        Block::Sequence => "no scope",
        Block::Scope | Block::Elastic if outer.connection.is_some() => "nested scope",
        Block::Scope => "scope",
        Block::Elastic => "elastic scope",
        Block::Isolated => "isolated scope",
        Block::Session(_) if outer.declared.is_empty() => "session",
        Block::Session(_) => "nested session",
        Block::Ambient(..) if outer.levels == 0 => "transaction",
        Block::Ambient(..) => "savepoint",
        Block::Raw(_) if outer.levels == 0 => "raw transaction",
        Block::Raw(_) => "raw savepoint",
        Block::Lent => "loan",
        Block::Beside(Holder::Guard) => "beside a guard",
        Block::Beside(Holder::Transaction) => "beside a transaction",
        Block::Siblings => "siblings",
        Block::Flight(None) => "flight",
        Block::Flight(Some(_)) => "flight with a mishap",
    }
}
