//! A real group of pools over the fake driver, whose cap is audited after every change.

use super::server::{Fake, server};
use super::{CHECKOUT_TIMEOUT, Task, id, scope, violate};
use crate::PoolGroup;
use crate::rt::{self, advance, unseen};
use crate::{Conn, ErrorKind, Pool};
use futures::FutureExt;
use std::rc::Rc;
use std::time::Duration;

const KEYS: [&str; 3] = ["a", "b", "c"];

pub(crate) struct Tenants {
    group: PoolGroup<&'static str, Fake>,
    pools: [Pool<Fake>; 3],
}

impl Tenants {
    pub(crate) fn new(max_total: usize) -> Self {
        let builder = |_: &&str| {
            let builder = Pool::builder(Fake).max_size(2).checkout_timeout(CHECKOUT_TIMEOUT);
            Ok(builder.report_wait_after(None).report_hold_after(None))
        };
        let group = PoolGroup::new(max_total, builder).unwrap();
        let pools = KEYS.map(|key| group.pool(&key).unwrap());
        let audited = pools.clone();
        rt::on_unlock(Some(Rc::new(move || {
            let size: usize = audited.iter().map(|pool| pool.status().size).sum();
            if size.max(server(|server| server.open.len())) > max_total {
                violate(format!("the group grew beyond max_total, to {size}"));
            }
        })));
        Self { group, pools }
    }

    pub(crate) fn pool(&self, key: &str) -> Pool<Fake> {
        self.pools[KEYS.iter().position(|it| *it == key).unwrap()].clone()
    }

    fn ask(
        &self,
        key: &'static str,
    ) -> impl Future<Output = Result<Conn<Fake>, ErrorKind>> + use<> {
        let pool = self.pool(key);
        async move {
            let conn = pool.conn().await.map_err(|error| error.kind())?;
            server(|server| server.served.push(key));
            Ok(conn)
        }
    }

    /// An unscoped handle that needs no other thread's help.
    pub(crate) fn take(&self, key: &'static str) -> Conn<Fake> {
        Task::new(self.ask(key)).finish().unwrap()
    }

    /// A scope that checks out and ends. It gives the number of the connection that it had.
    pub(crate) fn checkout(&self, key: &'static str) -> Task<Result<usize, ErrorKind>> {
        Task::new(scope(self.ask(key).map(|conn| Ok(id(&conn?)))))
    }

    /// With everyone gone, each open connection must be idle, and known to the ledger. Returns how
    /// many each pool has, and then checks that dropping the group leaves no connection and no task.
    pub(crate) fn at_rest(self) -> [usize; 3] {
        let idle = unseen(|| self.pools.each_ref().map(|pool| pool.status().idle));
        let (status, open) = (unseen(|| self.group.status()), server(|server| server.open.len()));
        assert_eq!((idle.iter().sum(), status.size, status.waiting_pools), (open, open, 0));
        rt::on_unlock(None);
        unseen(|| {
            drop(self);
            advance(Duration::from_secs(3600));
        });
        assert_eq!((server(|server| server.open.len()), rt::live_tasks()), (0, 0));
        idle
    }
}
