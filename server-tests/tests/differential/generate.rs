//! From a seed to a program that cannot wait for itself.

use crate::program::{Block, End, Holder, Mishap, Mode, Program, Route, Settings, Statement, Step};
use crate::stage::Path;
use crate::topics::{Kind, TOPICS, Topic};
use fastrand::Rng;

const OWNERS: usize = 10;
const DEEPEST: usize = 4;

pub fn program(seed: u64, path: Path) -> Program {
    let mut random = Rng::with_seed(seed);
    // In rotation, so that a short run has them all.
    let mut topics = vec![&TOPICS[seed as usize % TOPICS.len()]];
    let other = &TOPICS[random.usize(..TOPICS.len())];
    if random.bool() && other.name != topics[0].name {
        topics.push(other);
    }
    let (max_size, has_sessions) = (random.usize(1..=2), random.bool());
    let mut generator = Generator { random, topics, has_sessions, path };
    let start = Place { spare_connections: max_size, may_lock: true, ..Place::default() };
    let owners = (0..OWNERS).map(|_| generator.owner(start)).collect();
    Program { max_size, topics: generator.topics, owners }
}

struct Generator {
    random: Rng,
    topics: Vec<&'static Topic>,
    has_sessions: bool,
    path: Path,
}

/// What surrounds a step.
#[derive(Clone, Copy, Default)]
struct Place {
    depth: usize,
    has_connection: bool,
    spare_connections: usize,
    in_ambient: bool,
    in_raw: bool,
    /// An open transaction either takes locks or has isolated scopes inside it.
    may_lock: bool,
}

impl Place {
    fn in_transaction(self) -> bool {
        self.in_ambient || self.in_raw
    }

    fn connected(self) -> Self {
        let spare_connections = self.spare_connections - usize::from(!self.has_connection);
        Self { has_connection: true, spare_connections, ..self }
    }

    fn may_isolate(self) -> bool {
        self.spare_connections > 0 && !(self.in_transaction() && self.may_lock)
    }
}

impl Generator {
    fn owner(&mut self, place: Place) -> Step {
        let block = self.pick(&[Block::Sequence, Block::Scope, Block::Scope, Block::Elastic]);
        let is_scope = !matches!(block, Block::Sequence);
        let place = if is_scope { place.connected() } else { place };
        let mut body = self.body(place, 5);
        // Nothing follows siblings, since their caller may see what either has left.
        let has_siblings = is_scope && self.one_in(10);
        if has_siblings {
            body = vec![Step::Block(Block::Siblings, vec![self.branch(), self.branch()])];
        } else if is_scope && place.spare_connections > 0 && self.random.bool() {
            // First, since it would be waited for once the scope has state.
            body.insert(0, self.beside(place));
        }
        if is_scope && self.one_in(8) && !has_siblings {
            let open = self.body(Place { in_raw: true, ..place }, 2);
            body.push(Step::Block(Block::Raw(End::LeftOpen), open));
        }
        let owner = Step::Block(block, body);
        // A pool that has had a tenant refuses those who declare nothing, so few are left bare.
        if !self.has_sessions || self.one_in(20) {
            return owner;
        }
        let settings = if self.one_in(3) { Settings::new() } else { self.settings() };
        Step::Block(Block::Session(settings), vec![owner])
    }

    fn beside(&mut self, place: Place) -> Step {
        let holder = self.pick(&[Holder::Guard, Holder::Transaction]);
        let inside = Place { spare_connections: place.spare_connections - 1, ..place };
        Step::Block(Block::Beside(holder), self.body(inside, 4))
    }

    /// Statements whose results do not depend on their order among another connection's.
    fn branch(&mut self) -> Step {
        let place = Place { has_connection: true, ..Place::default() };
        let statements = Vec::from_iter((0..6).map(|_| self.statement(place)));
        let is_own = |it: &Statement| match it.kind {
            Kind::Read | Kind::Setting | Kind::Role => true,
            // The lock itself shows only to one who reads `pg_locks`.
            Kind::Effect => {
                it.sql.starts_with("SELECT")
                    && !["advisory", "app.hold"].iter().any(|lock| it.sql.contains(lock))
            }
            _ => false,
        };
        Step::Block(
            Block::Sequence,
            statements.into_iter().filter(is_own).map(Step::Statement).collect(),
        )
    }

    fn body(&mut self, place: Place, most: usize) -> Vec<Step> {
        let place = Place { depth: place.depth + 1, ..place };
        (0..self.random.usize(1..=most)).map(|_| self.step(place)).collect()
    }

    /// Its statements are sent singly first, since only prepared ones are pipelined.
    fn flight(&mut self, place: Place) -> Step {
        let statements = Vec::from_iter((0..4).map(|_| self.statement(place)));
        // Raw code is a holder, beside which a call may take another connection.
        let is_direct = |it: &Statement| matches!(it.route, Route::Query | Route::Batch);
        let mut steps =
            Vec::from_iter(statements.into_iter().filter(is_direct).map(Step::Statement));
        let mishap = self.pick(&[Mishap::Drop, Mishap::Timeout, Mishap::Cut]);
        // A cancel fails a raw transaction on the server, which the bare side would have to be told.
        let mishap = (self.one_in(4) && !place.in_raw).then_some(mishap);
        steps.push(Step::Block(Block::Flight(mishap), steps.clone()));
        Step::Block(Block::Sequence, steps)
    }

    fn step(&mut self, place: Place) -> Step {
        if place.has_connection && self.one_in(12) {
            return self.flight(place);
        }
        match self.block(place) {
            Some((block, inside)) => Step::Block(block, self.body(inside, 3)),
            None => Step::Statement(self.statement(place)),
        }
    }

    fn block(&mut self, place: Place) -> Option<(Block, Place)> {
        let end = self.pick(&[End::Commit, End::Commit, End::RollBack]);
        let may_lock = place.may_lock && (place.in_transaction() || self.random.bool());
        let transaction = Place { may_lock, ..place.connected() };
        Some(match self.random.usize(..20) {
            _ if place.depth >= DEEPEST => return None,
            0 => (self.pick(&[Block::Scope, Block::Elastic]), place.connected()),
            1 | 2 if place.may_isolate() => {
                let outside =
                    Place { has_connection: false, in_ambient: false, in_raw: false, ..place };
                (Block::Isolated, outside.connected())
            }
            3 | 4 if self.has_sessions => (Block::Session(self.settings()), place),
            5 | 6 if !place.in_raw => {
                let modes = [Mode::Default, Mode::Default, Mode::ReadOnly, Mode::RepeatableRead];
                let mode = self.pick(&modes[..if place.in_ambient { 3 } else { 4 }]);
                (Block::Ambient(mode, end), Place { in_ambient: true, ..transaction })
            }
            7 if place.has_connection => (Block::Raw(end), Place { in_raw: true, ..transaction }),
            8 => (Block::Lent, place),
            _ if place.has_connection
                && place.may_isolate()
                && !place.in_transaction()
                && self.one_in(40) =>
            {
                let inside = Place { spare_connections: place.spare_connections - 1, ..place };
                (Block::Beside(Holder::Guard), inside)
            }
            _ => return None,
        })
    }

    fn statement(&mut self, place: Place) -> Statement {
        let is_state_refused = !place.has_connection || self.path == Path::Pooler;
        let weight = |kind| match kind {
            Kind::Ddl if !place.may_lock => 0,
            Kind::Local if !place.in_transaction() => 1,
            kind if kind.leaves_state() && is_state_refused => 1,
            Kind::Read | Kind::Time | Kind::Write => 16,
            _ => 8,
        };
        let steps = self.topics.iter().flat_map(|topic| topic.steps);
        let weighed: Vec<_> = steps.flat_map(|&step| vec![step; weight(step.0)]).collect();
        let (kind, pattern) = self.pick(&weighed);
        let sql = self.expand(pattern);
        let has_rows = matches!(kind, Kind::Read | Kind::Time | Kind::Write | Kind::Sequence);
        let is_batch = sql.contains(';') || (!has_rows && self.random.bool());
        let route = match (is_batch, self.one_in(10)) {
            (false, false) => Route::Query,
            (true, false) => Route::Batch,
            (false, true) => Route::QueryUnderRun,
            (true, true) => Route::BatchUnderRun,
        };
        Statement { kind, route, sql }
    }

    fn settings(&mut self) -> Settings {
        let offered: Vec<_> = self.topics.iter().flat_map(|topic| topic.declared).collect();
        let mut chosen = vec![self.pick(&offered), self.pick(&offered)];
        chosen.dedup_by_key(|(name, _)| name);
        chosen.into_iter().map(|&(name, values)| (name, self.alternative(values))).collect()
    }

    fn expand(&mut self, pattern: &'static str) -> String {
        let parts = pattern.split(['{', '}']).enumerate();
        parts.map(|(at, part)| if at % 2 == 1 { self.alternative(part) } else { part }).collect()
    }

    fn alternative(&mut self, choices: &'static str) -> &'static str {
        self.pick(&choices.split('/').collect::<Vec<_>>())
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn one_in(&mut self, times: usize) -> bool {
        self.random.usize(..times) == 0
    }
}
