//! The random workload, in which each caller remembers what it has been promised to see.

use super::cluster::Row;
use super::driver::{Address, Connection, Setting, Statement};
use crate::chance::{self, millis, one_in, pick};
use crate::verdict::trace;
use futures::FutureExt;
use futures::future::BoxFuture;
use scopepool::driver::{Effect, Writes};
use scopepool::{Error, ErrorKind, Pool, Position, Retry};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use tokio::task::JoinHandle;
use tokio::time::timeout;

const DEEPEST: usize = 6;
const ACTIONS_PER_SEED: usize = 150;

type Outcome = Result<(), Error>;

pub struct World {
    pub pool: Pool<Address>,
    pub tasks: Mutex<Vec<JoinHandle<()>>>,
    /// As cookies carry them, each with the rows that it stands for.
    positions: Mutex<Vec<(Position, Vec<Row>)>>,
    /// Counts the actions, and so also numbers the rows and the settings.
    actions: AtomicUsize,
}

impl World {
    pub fn new(pool: Pool<Address>) -> Arc<Self> {
        let (tasks, positions, actions) = Default::default();
        Arc::new(Self { pool, tasks, positions, actions })
    }
}

#[derive(Clone, Default)]
struct Rows(Arc<Mutex<Vec<Row>>>);

impl Rows {
    fn of(rows: Vec<Row>) -> Self {
        Self(Arc::new(Mutex::new(rows)))
    }

    fn get(&self) -> Vec<Row> {
        self.0.lock().unwrap().clone()
    }

    fn add(&self, rows: &[Row]) {
        self.0.lock().unwrap().extend(rows);
    }
}

#[derive(Clone)]
pub struct Caller {
    world: Arc<World>,
    /// What its task has committed, and the part of that which it did outside any scope.
    by_task: Rows,
    outside_scopes: Rows,
    by_scope: Option<Rows>,
    by_position: Vec<Row>,
    /// What the innermost transaction has written.
    uncommitted: Option<Rows>,
    setting: Setting,
    is_read: bool,
    depth: usize,
}

impl Caller {
    pub fn new(world: &Arc<World>) -> Self {
        Self {
            world: world.clone(),
            by_task: Rows::default(),
            outside_scopes: Rows::default(),
            by_scope: None,
            by_position: Vec::new(),
            uncommitted: None,
            setting: Setting::default(),
            is_read: false,
            depth: 0,
        }
    }

    fn pool(&self) -> Pool<Address> {
        self.world.pool.clone()
    }

    fn own_writes(&self) -> Vec<Row> {
        self.by_scope.as_ref().unwrap_or(&self.by_task).get()
    }

    fn statement(&self) -> Statement {
        let is_lone = self.uncommitted.is_none();
        let setting = self.setting.load(Relaxed);
        let mut must_see = self.by_position.clone();
        // A transaction sees what had been written when it began, which is in `by_position`.
        if is_lone {
            must_see.extend(self.own_writes());
        }
        let must_find = (is_lone && setting != 0).then(|| (self.setting.clone(), setting));
        Statement { is_read: self.is_read, must_see, must_find, ..Statement::default() }
    }

    fn note_written(&self, rows: &[Row]) {
        match &self.uncommitted {
            Some(uncommitted) => uncommitted.add(rows),
            None => {
                self.by_task.add(rows);
                self.by_scope.as_ref().unwrap_or(&self.outside_scopes).add(rows);
            }
        }
    }

    async fn send(&self, statement: Statement, effect: Effect, writes: Writes) -> Outcome {
        let mut operation = self.world.pool.operation(effect);
        operation.mark_writes(writes);
        loop {
            let sent = statement.clone();
            match operation.send(move |raw| raw.run(sent).boxed()).await {
                Err(error) if operation.run_again(&error) => {}
                result => break result?,
            }
        }
        self.note_written(statement.inserts.as_slice());
        Ok(())
    }

    fn enter_scope(&mut self) {
        if self.by_scope.is_none() {
            self.by_scope = Some(Rows::of(self.outside_scopes.get()));
            self.setting = Setting::default();
        }
    }
}

pub async fn read(caller: Caller) -> Outcome {
    let caller = Caller { is_read: true, ..caller };
    let writes = pick(&[Writes::No, Writes::Unlikely]);
    caller.pool().on_replica(caller.send(caller.statement(), Effect::Plain, writes)).await
}

pub async fn act_in_turn(caller: Caller) -> Outcome {
    for _ in 0..fastrand::u32(2..5) {
        let outcome = act(caller.clone()).await;
        trace!("{outcome:?}");
        if one_in(4) {
            outcome?;
        }
    }
    Ok(())
}

fn act(mut caller: Caller) -> BoxFuture<'static, Outcome> {
    caller.depth += 1;
    let number = caller.world.actions.fetch_add(1, Relaxed) + 1;
    if caller.depth > DEEPEST || number > ACTIONS_PER_SEED {
        return async { Ok(()) }.boxed();
    }
    let (name, action) = match fastrand::u32(..100) {
        0..22 => ("read", read(caller.clone()).boxed()),
        22..40 => ("write", write(caller.clone(), number).boxed()),
        40..44 => ("raw", raw(caller.clone(), number).boxed()),
        44..47 => ("set", set(caller.clone(), number).boxed()),
        47..53 => ("on_replica", on_replica(caller.clone()).boxed()),
        53..63 => ("scope", in_scope(caller.clone()).boxed()),
        63..73 => ("transaction", transaction(caller.clone()).boxed()),
        73..77 => ("join", join(caller.clone()).boxed()),
        77..81 => ("spawn", spawn(caller.clone()).boxed()),
        81..84 => ("time out", time_out(caller.clone()).boxed()),
        84..87 => ("give a position", give_position(caller.clone()).boxed()),
        87..91 => ("take a position", take_position(caller.clone()).boxed()),
        91..93 => ("release", release(caller.clone()).boxed()),
        _ => ("sleep", chance::wait(millis(&[5, 60, 250])).map(Ok).boxed()),
    };
    trace!("{:indent$}{name} {number}", "", indent = caller.depth * 2);
    action
}

/// Its text may not show that it writes.
async fn write(caller: Caller, row: Row) -> Outcome {
    let statement = Statement { inserts: Some(row), ..caller.statement() };
    let writes = pick(&[Writes::Yes, Writes::Perhaps, Writes::Unlikely]);
    caller.send(statement, Effect::Plain, writes).await
}

async fn raw(caller: Caller, row: Row) -> Outcome {
    let statement = Statement { inserts: one_in(2).then_some(row), ..caller.statement() };
    let sent = statement.clone();
    if one_in(2) {
        caller.pool().run(async move |raw: &mut Connection| raw.run(sent).await).await?;
    } else {
        let conn = caller.pool().conn().await?;
        let result = conn.lock().await?.run(sent).await;
        result.map_err(|error| Error::new(ErrorKind::Statement, error.to_string()))?;
    }
    caller.note_written(statement.inserts.as_slice());
    Ok(())
}

async fn set(caller: Caller, setting: usize) -> Outcome {
    if caller.by_scope.is_none() || caller.uncommitted.is_some() {
        return Ok(());
    }
    let statement = Statement { sets: Some(setting), ..caller.statement() };
    caller.send(statement, Effect::Session, Writes::No).await?;
    caller.setting.store(setting, Relaxed);
    Ok(())
}

async fn release(caller: Caller) -> Outcome {
    // Even one that fails may have given one server's connection back.
    caller.setting.store(0, Relaxed);
    caller.pool().release().map(drop)
}

async fn on_replica(caller: Caller) -> Outcome {
    caller.pool().on_replica(act_in_turn(Caller { is_read: true, ..caller })).await
}

pub async fn in_scope(mut caller: Caller) -> Outcome {
    if caller.uncommitted.is_some() {
        return act_in_turn(caller).await;
    }
    caller.enter_scope();
    match fastrand::u32(..4) {
        0 => scopepool::elastic(act_in_turn(caller)).await,
        1 => {
            caller.setting = Setting::default();
            scopepool::isolated(act_in_turn(caller)).await
        }
        _ => scopepool::scope(act_in_turn(caller)).await,
    }
}

async fn transaction(caller: Caller) -> Outcome {
    let pool = caller.pool();
    let inside = Caller { by_position: caller.statement().must_see, ..caller.clone() };
    let body = || {
        let rows = Rows::default();
        let attempt = Caller { uncommitted: Some(rows.clone()), ..inside.clone() };
        act_in_turn(attempt).map(|outcome| outcome.map(|()| rows))
    };
    let mut builder = pool.transaction_with().retry(Retry::attempts(4));
    if caller.is_read && !one_in(4) {
        builder = builder.read_only();
    }
    caller.note_written(&builder.run(body).await?.get());
    Ok(())
}

async fn join(caller: Caller) -> Outcome {
    let (first, second) = tokio::join!(act_in_turn(caller.clone()), act_in_turn(caller));
    first.or(second)
}

async fn time_out(caller: Caller) -> Outcome {
    timeout(millis(&[1, 5, 30]), act(caller)).await.unwrap_or(Ok(()))
}

/// The task must see all that its spawner has committed.
async fn spawn(caller: Caller) -> Outcome {
    let inherited = [caller.by_task.get(), caller.own_writes()].concat();
    let child = Caller {
        by_task: Rows::of(inherited.clone()),
        outside_scopes: Rows::of(inherited),
        depth: caller.depth,
        ..Caller::new(&caller.world)
    };
    let task = scopepool::spawn(act_in_turn(child).map(drop));
    caller.world.tasks.lock().unwrap().push(task);
    Ok(())
}

async fn give_position(caller: Caller) -> Outcome {
    let rows = caller.own_writes();
    if let Some(position) = caller.pool().position().await? {
        caller.world.positions.lock().unwrap().push((position, rows));
    }
    Ok(())
}

async fn take_position(mut caller: Caller) -> Outcome {
    let given = fastrand::choice(caller.world.positions.lock().unwrap().iter()).cloned();
    let Some((position, rows)) = given else { return Ok(()) };
    caller.by_position.extend(rows);
    caller.pool().with_position(position, read(caller)).await
}
