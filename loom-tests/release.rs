//! A connection that comes back reaches whoever asks, however the two cross.

use crate::support::*;

fn against_enqueue(needs_reset: bool) {
    let (db, held) = Db::exhausted();
    held.query("use").finish().unwrap();
    server(|server| server.needs_reset = needs_reset);
    let releaser = spawn(move || drop(held));
    assert_eq!(db.checkout("waiter").finish(), Ok(1));
    releaser.join();
    assert_eq!(db.at_rest(), [1]);
}

#[test]
fn a_release_against_an_enqueue() {
    explore(|| against_enqueue(false));
}

#[test]
fn a_reset_against_an_enqueue() {
    explore(|| against_enqueue(true));
}

#[test]
fn two_releases_serve_two_waiters_at_once() {
    explore(|| {
        let db = Db::new(2);
        let held = [db.take("one"), db.take("two")];
        let first = db.hold("first").pending();
        let releasers = held.map(|held| spawn(move || drop(held)));
        let second = db.take("second");
        let first = first.finish().unwrap();
        releasers.into_iter().for_each(Thread::join);
        assert_ne!(id(&first), id(&second));
        drop((first, second));
        assert_eq!(db.at_rest(), [1, 2]);
    });
}
