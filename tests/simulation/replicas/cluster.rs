//! A model of a primary and its standbys, which lag, restart and are promoted.

use crate::verdict::trace;
use scopepool::Position;
use scopepool::driver::Progress;
use std::sync::{Arc, Mutex, MutexGuard};

pub type Row = usize;
pub type NodeId = usize;

#[derive(Clone, Default)]
pub struct Node {
    /// What it has committed or replayed, in order. Its length is the offset of its position.
    pub log: Vec<Row>,
    pub timeline: u32,
    /// Changes with each start, which ends every session. `None` while it is down.
    pub instance: Option<u64>,
    /// It replays nothing for now.
    pub is_stalled: bool,
}

pub struct Nodes {
    pub all: Vec<Node>,
    pub primary: NodeId,
    /// How many statements the standbys have answered.
    pub standby_reads: usize,
    starts: u64,
}

#[derive(Clone)]
pub struct Cluster(Arc<Mutex<Nodes>>);

impl Cluster {
    /// Node 0 begins as the primary.
    pub fn new(standbys: usize) -> Self {
        let all = vec![Node { timeline: 1, ..Node::default() }; standbys + 1];
        let mut nodes = Nodes { all, primary: 0, standby_reads: 0, starts: 0 };
        nodes.heal();
        Self(Arc::new(Mutex::new(nodes)))
    }

    pub fn nodes(&self) -> MutexGuard<'_, Nodes> {
        self.0.lock().unwrap()
    }
}

impl Nodes {
    pub fn progress(&self, id: NodeId) -> Progress {
        let node = &self.all[id];
        let mut progress = Progress::new(Position::new(node.timeline, node.log.len() as u64));
        progress.is_standby = id != self.primary;
        progress.instance = node.instance.unwrap_or(0);
        progress
    }

    /// Whether a row is committed, and no promotion has taken it back.
    pub fn keeps(&self, row: Row) -> bool {
        self.all[self.primary].log.contains(&row)
    }

    /// Whether a node has nothing that the primary lacks. After a promotion, it may.
    pub fn follows(&self, id: NodeId) -> bool {
        self.all[self.primary].log.starts_with(&self.all[id].log)
    }

    /// Has a standby replay up to `most` rows.
    pub fn replay(&mut self, id: NodeId, most: usize) {
        let primary = self.all[self.primary].clone();
        let follows = self.follows(id);
        let node = &mut self.all[id];
        if follows && primary.instance.is_some() && node.instance.is_some() && !node.is_stalled {
            let end = primary.log.len().min(node.log.len().saturating_add(most));
            node.log = primary.log[..end].to_vec();
            node.timeline = primary.timeline;
        }
    }

    /// A standby comes back from its last restart point, and so may have less than it had.
    pub fn stop(&mut self, id: NodeId) {
        trace!("node {id} stops");
        let node = &mut self.all[id];
        node.instance = None;
        if id != self.primary {
            node.log.truncate(fastrand::usize(..=node.log.len()));
        }
    }

    /// A node that has parted from the primary is rewound first.
    pub fn start(&mut self, id: NodeId) {
        while !self.follows(id) {
            self.stop(id);
        }
        trace!("node {id} is up");
        self.starts += 1;
        self.all[id].instance.get_or_insert(self.starts);
    }

    /// The primary dies, and what the standby lacks is lost. Another that has more goes on serving that.
    pub fn promote(&mut self, id: NodeId) {
        trace!("node {id} is promoted, with {:?}", self.all[id].log);
        self.all[id].timeline = self.all[self.primary].timeline + 1;
        self.stop(self.primary);
        self.primary = id;
    }

    pub fn heal(&mut self) {
        for id in 0..self.all.len() {
            self.start(id);
            self.all[id].is_stalled = false;
        }
    }
}
