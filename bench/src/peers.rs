//! Each pool over a connection that does nothing.
//!
//! scopepool has its defaults, but for a longer checkout timeout. The peers have theirs, with every
//! optional check on checkout switched off.

use scopepool::driver::Effect;
use std::convert::Infallible;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::task::yield_now;

const PATIENCE: Duration = Duration::from_secs(120);

pub trait Subject: Clone + Send + Sync + 'static {
    const NAME: &str;

    fn with_size(size: usize) -> Self;
    /// Checks out, touches the connection, awaits `held()` and gives back.
    fn cycle<F: Future<Output = ()> + Send>(
        &self,
        held: impl FnOnce() -> F + Send,
    ) -> impl Future<Output = ()> + Send;

    /// A cycle as applications make it: one statement, which has to wait once for its answer.
    fn statement(&self) -> impl Future<Output = ()> + Send {
        self.cycle(yield_now)
    }
}

pub struct Nothing;

fn touch(connection: &mut u64) {
    *black_box(connection) += 1;
}

impl scopepool::Driver for Nothing {
    type Connection = u64;
    type Error = Infallible;

    async fn connect(&self) -> Result<u64, Infallible> {
        Ok(0)
    }
}

pub type Scopepool = scopepool::Pool<Nothing>;

impl Subject for Scopepool {
    const NAME: &str = "scopepool";

    fn with_size(size: usize) -> Self {
        Self::builder(Nothing).max_size(size).checkout_timeout(PATIENCE).build().unwrap()
    }

    fn cycle<F: Future<Output = ()> + Send>(
        &self,
        held: impl FnOnce() -> F + Send,
    ) -> impl Future<Output = ()> + Send {
        scopepool::scope(async move {
            let conn = self.conn().await.unwrap();
            let mut guard = conn.lock().await.unwrap();
            touch(&mut guard);
            held().await;
        })
    }

    fn statement(&self) -> impl Future<Output = ()> + Send {
        scopepool::scope(async move {
            let mut operation = self.operation(Effect::Plain);
            let sent = operation.send(|connection| {
                Box::pin(async move {
                    touch(connection);
                    yield_now().await;
                    Ok(())
                })
            });
            sent.await.unwrap();
        })
    }
}

/// The peers differ only in how they are built, and in what their checkout is called.
macro_rules! peer {
    ($pool:ty, $name:literal, |$size:ident| $build:expr) => {
        impl Subject for $pool {
            const NAME: &str = $name;

            fn with_size($size: usize) -> Self {
                $build
            }

            async fn cycle<F: Future<Output = ()> + Send>(&self, held: impl FnOnce() -> F + Send) {
                let mut connection = self.get().await.unwrap();
                touch(&mut connection);
                held().await;
            }
        }
    };
}

impl deadpool::managed::Manager for Nothing {
    type Type = u64;
    type Error = Infallible;

    async fn create(&self) -> Result<u64, Infallible> {
        Ok(0)
    }

    async fn recycle(
        &self,
        _: &mut u64,
        _: &deadpool::managed::Metrics,
    ) -> deadpool::managed::RecycleResult<Infallible> {
        Ok(())
    }
}

pub type Deadpool = deadpool::managed::Pool<Nothing>;
peer!(Deadpool, "deadpool", |size| Self::builder(Nothing).max_size(size).build().unwrap());

impl bb8::ManageConnection for Nothing {
    type Connection = u64;
    type Error = Infallible;

    async fn connect(&self) -> Result<u64, Infallible> {
        Ok(0)
    }

    async fn is_valid(&self, _: &mut u64) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, _: &mut u64) -> bool {
        false
    }
}

pub type Bb8 = bb8::Pool<Nothing>;
peer!(Bb8, "bb8", |size| Self::builder()
    .max_size(size as u32)
    .test_on_check_out(false)
    .connection_timeout(PATIENCE)
    .build_unchecked(Nothing));

#[mobc::async_trait]
impl mobc::Manager for Nothing {
    type Connection = u64;
    type Error = Infallible;

    async fn connect(&self) -> Result<u64, Infallible> {
        Ok(0)
    }

    async fn check(&self, connection: u64) -> Result<u64, Infallible> {
        Ok(connection)
    }
}

pub type Mobc = mobc::Pool<Nothing>;
peer!(Mobc, "mobc", |size| Self::builder()
    .max_open(size as u64)
    .max_idle(size as u64)
    .test_on_check_out(false)
    .get_timeout(None)
    .build(Nothing));

impl asyncband::pool::ManageObject for Nothing {
    type Object = u64;
    type Error = Infallible;

    async fn create(&self) -> Result<u64, Infallible> {
        Ok(0)
    }

    async fn is_recyclable(
        &self,
        _: &mut u64,
        _: &asyncband::pool::ObjectStatus,
    ) -> Result<(), Infallible> {
        Ok(())
    }
}

pub type Asyncband = Arc<asyncband::pool::bounded::Pool<Nothing>>;
peer!(Asyncband, "asyncband", |size| asyncband::pool::bounded::Pool::new(
    asyncband::pool::bounded::PoolConfig::new(size),
    Nothing
));

pub type Floor = Arc<Semaphore>;

impl Subject for Floor {
    const NAME: &str = "bare semaphore";

    fn with_size(size: usize) -> Self {
        Arc::new(Semaphore::new(size))
    }

    async fn cycle<F: Future<Output = ()> + Send>(&self, held: impl FnOnce() -> F + Send) {
        let _permit = black_box(self.acquire().await.unwrap());
        held().await;
    }
}
