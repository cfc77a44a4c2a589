//! `#[scoped]` works on every form of function, and draws no warning there.
#![deny(warnings)]

use std::cell::RefCell;
use std::convert::Infallible;
use std::fmt::Display;
use std::panic::Location;
use std::pin::Pin;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker};

use async_trait::async_trait;
use scopepool::{Driver, Error, Pool, scoped};

/// Its connections are their own serial numbers.
#[derive(Default)]
struct Counting(AtomicUsize);

impl Driver for Counting {
    type Connection = usize;
    type Error = Infallible;

    async fn connect(&self) -> Result<usize, Infallible> {
        Ok(self.0.fetch_add(1, Ordering::Relaxed))
    }
}

type Db = Pool<Counting>;
type AnyError = Box<dyn std::error::Error + Send + Sync>;
type ResponseFuture<T> = Pin<Box<dyn Future<Output = T>>>;

fn pool_of(size: usize) -> Db {
    Pool::builder(Counting::default()).max_size(size).build().unwrap()
}

async fn serial(db: &Db) -> usize {
    let conn = db.conn().await.unwrap();
    let guard = conn.lock().await.unwrap();
    *guard
}

/// Outside a scope, the second checkout from a pool of one would time out.
async fn assert_shared(db: &Db) {
    let first = db.conn().await.unwrap();
    let first_serial = *first.lock().await.unwrap();
    assert_eq!(serial(db).await, first_serial);
}

#[tokio::test(start_paused = true)]
async fn a_free_function_shares_one_connection() {
    #[scoped]
    async fn work(db: Db) {
        assert_shared(&db).await;
    }
    tokio::spawn(work(pool_of(1))).await.unwrap();
}

#[tokio::test(start_paused = true)]
#[scoped]
async fn an_isolated_function_gets_another_connection() {
    #[scoped(isolated)]
    async fn apart(db: &Db) -> usize {
        assert_shared(db).await;
        serial(db).await
    }
    #[scoped]
    async fn joined(db: &Db) -> usize {
        serial(db).await
    }
    let db = pool_of(2);
    let outer = serial(&db).await;
    assert_ne!(apart(&db).await, outer);
    assert_eq!(joined(&db).await, outer);
}

#[scoped]
#[tokio::test(start_paused = true)]
async fn scoped_works_above_tokio_test() -> Result<(), AnyError> {
    assert_shared(&pool_of(1)).await;
    "1".parse::<u8>()?;
    Ok(())
}

#[tokio::test(start_paused = true)]
#[scoped]
async fn scoped_works_below_tokio_test() -> Result<(), AnyError> {
    assert_shared(&pool_of(1)).await;
    "1".parse::<u8>()?;
    Ok(())
}

#[test]
fn scoped_works_on_either_side_of_tokio_main() {
    #[scoped]
    #[tokio::main(flavor = "current_thread", start_paused = true)]
    async fn above(db: Db) {
        assert_shared(&db).await;
    }
    #[tokio::main(flavor = "current_thread", start_paused = true)]
    #[scoped]
    async fn below(db: Db, mut count: u8) -> u8 {
        assert_shared(&db).await;
        count += 1;
        count
    }
    above(pool_of(1));
    assert_eq!(below(pool_of(1), 1), 2);
}

struct Service {
    db: Db,
    name: String,
}

fn service() -> Service {
    Service { db: pool_of(1), name: "a".into() }
}

impl Service {
    #[scoped]
    async fn name(&self) -> &str {
        assert_shared(&self.db).await;
        &self.name
    }

    #[scoped]
    async fn name_mut(&mut self) -> &mut String {
        assert_shared(&self.db).await;
        &mut self.name
    }

    #[scoped]
    async fn into_name(mut self) -> String {
        assert_shared(&self.db).await;
        self.name.push('c');
        self.name
    }

    #[scoped]
    fn handle(&mut self, suffix: char, _context: &mut ()) -> ResponseFuture<Result<u8, AnyError>> {
        self.name.push(suffix);
        let db = self.db.clone();
        Box::pin(async move {
            assert_shared(&db).await;
            Ok("7".parse::<u8>()?)
        })
    }
}

#[tokio::test(start_paused = true)]
async fn scoped_methods_take_every_receiver() {
    let mut service = service();
    service.name_mut().await.push('b');
    assert_eq!(service.name().await, "ab");
    assert_eq!(service.into_name().await, "abc");
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_returns_a_boxed_future_borrows_nothing() {
    let mut service = service();
    let scoped = service.handle('b', &mut ());
    drop(service);
    assert_eq!(scoped.await.unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn native_trait_methods_share_one_connection() {
    trait Store {
        async fn required(&self) -> Result<u8, Error>;

        #[scoped]
        async fn provided(&self, db: &Db) -> u8 {
            assert_shared(db).await;
            2
        }
    }
    impl Store for Service {
        #[scoped]
        async fn required(&self) -> Result<u8, Error> {
            assert_shared(&self.db).await;
            Ok(1)
        }
    }
    let service = service();
    assert_eq!(service.required().await.unwrap(), 1);
    assert_eq!(service.provided(&service.db).await, 2);
}

#[tokio::test(start_paused = true)]
async fn async_trait_methods_share_one_connection() {
    #[async_trait]
    trait Store: Send + Sync {
        async fn rename(&mut self, name: String) -> Box<dyn Display + Send>;
        async fn join(&self, pair: (String, u8), end: String) -> Result<String, AnyError>;

        #[scoped]
        async fn provided(&self, db: &Db) {
            assert_shared(db).await;
        }
    }
    #[async_trait]
    impl Store for Service {
        #[scoped]
        #[tracing::instrument(skip(self))]
        async fn rename(&mut self, name: String) -> Box<dyn Display + Send> {
            assert_shared(&self.db).await;
            self.name = name;
            Box::new(1)
        }

        #[scoped]
        async fn join(&self, (a, b): (String, u8), mut end: String) -> Result<String, AnyError> {
            assert_shared(&self.db).await;
            end.push('!');
            Ok(format!("{}{a}{b}{end}", self.name))
        }
    }
    let mut store: Box<dyn Store> = Box::new(service());
    assert_eq!(store.rename("n".into()).await.to_string(), "1");
    let joined = store.join(("a".into(), 2), "e".into()).await;
    assert_eq!(joined.unwrap(), "na2e!");
    store.provided(&pool_of(1)).await;
}

#[tokio::test(start_paused = true)]
async fn a_function_that_returns_impl_future_shares_one_connection() {
    #[scoped]
    fn length(db: &Db, text: &str) -> impl Future<Output = usize> + Send + use<> {
        let (db, length) = (db.clone(), text.len());
        async move {
            assert_shared(&db).await;
            length
        }
    }
    let db = pool_of(1);
    assert_eq!(tokio::spawn(length(&db, "ab")).await.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn generics_and_impl_trait_pass_through() {
    #[scoped]
    async fn show<T: Display>(db: &Db, a: T, b: impl Display) -> Result<impl Display, AnyError> {
        assert_shared(db).await;
        Ok(format!("{a}{b}{}", "3".parse::<u8>()?))
    }
    let db = pool_of(1);
    assert_eq!(show(&db, 1, 2).await.unwrap().to_string(), "123");
}

#[tokio::test(start_paused = true)]
async fn returned_values_are_coerced_to_the_declared_type() {
    #[scoped]
    async fn pick(db: &Db, text: &str) -> Result<Box<dyn Display>, AnyError> {
        assert_shared(db).await;
        if text.is_empty() {
            return Ok(Box::new("nothing"));
        }
        Ok(Box::new(text.parse::<u8>()?))
    }
    #[scoped]
    async fn branch(db: &Db, number: bool) -> Box<dyn Display> {
        assert_shared(db).await;
        if number { Box::new(1) } else { Box::new("a") }
    }
    let db = pool_of(1);
    assert_eq!(pick(&db, "").await.unwrap().to_string(), "nothing");
    assert!(pick(&db, "x").await.is_err());
    assert_eq!(branch(&db, false).await.to_string(), "a");
}

#[tokio::test(start_paused = true)]
async fn a_function_may_never_return() {
    #[scoped]
    async fn never(db: Db) -> ! {
        assert_shared(&db).await;
        std::panic::resume_unwind(Box::new(7_u8))
    }
    #[scoped]
    async fn infallible(db: Db) -> Infallible {
        never(db).await
    }
    let Err(error) = tokio::spawn(infallible(pool_of(1))).await;
    assert_eq!(error.into_panic().downcast_ref(), Some(&7_u8));
}

#[tokio::test(start_paused = true)]
async fn arguments_may_be_patterns() {
    struct State<T>(T);
    #[scoped]
    async fn add(
        State(db): State<Db>,
        (a, mut b): (u8, u8),
        &c: &u8,
        _: String,
        #[cfg(any())] absent: u8,
        #[expect(unused_variables)] ignored: u8,
        cell: RefCell<u8>,
    ) -> u8 {
        assert_shared(&db).await;
        b += a;
        b + c + *cell.borrow()
    }
    let db = pool_of(1);
    let sum = add(State(db.clone()), (1, 2), &3, String::new(), 0, 4.into());
    assert_eq!(sum.await, 10);
}

#[tokio::test(start_paused = true)]
async fn arguments_are_dropped_inside_the_scope_in_the_usual_order() {
    /// Notes whether the scope's connection was within reach when it was dropped.
    struct Probe<'a>(&'static str, &'a Db, &'a Mutex<Vec<(&'static str, bool)>>);

    impl Drop for Probe<'_> {
        fn drop(&mut self) {
            let mut context = Context::from_waker(Waker::noop());
            let checkout = std::pin::pin!(self.1.conn()).poll(&mut context);
            let in_scope = matches!(checkout, Poll::Ready(Ok(_)));
            self.2.lock().unwrap().push((self.0, in_scope));
        }
    }
    impl Probe<'_> {
        #[scoped]
        async fn consume(self, _named: Self, _: Self, (db, ..): (&Db, Self)) {
            assert_shared(db).await;
        }
    }
    // Only a scope that already holds the one connection is served from a pool with none idle.
    let (db, drops) = (pool_of(1), Mutex::new(Vec::new()));
    let probe = |name| Probe(name, &db, &drops);
    let call = probe("self").consume(probe("named"), probe("wild"), (&db, probe("rest")));
    call.await;
    let expected = ["rest", "wild", "named", "self"].map(|name| (name, true));
    assert_eq!(*drops.lock().unwrap(), expected);
}

#[tokio::test(start_paused = true)]
async fn calls_in_the_body_keep_their_lines() {
    #[scoped]
    async fn lines(db: &Db) -> Result<(u32, u32), Error> {
        assert_shared(db).await;
        Ok((Location::caller().line(), line!()))
    }
    let (seen, written) = lines(&pool_of(1)).await.unwrap();
    assert_eq!(seen, written);
}

#[tokio::test(start_paused = true)]
async fn instrument_works_on_either_side() {
    struct Opaque;
    #[scoped]
    #[tracing::instrument(skip(db, b))]
    async fn scoped_above(db: &Db, (a, b): (u8, u8), _: Opaque) -> u8 {
        assert_shared(db).await;
        a + b
    }
    #[tracing::instrument(skip(db), ret)]
    #[scoped]
    async fn scoped_below(db: &Db, mut a: u8) -> u8 {
        assert_shared(db).await;
        a += 1;
        a
    }
    let db = pool_of(1);
    assert_eq!(scoped_above(&db, (1, 2), Opaque).await, 3);
    assert_eq!(scoped_below(&db, 1).await, 2);
}
