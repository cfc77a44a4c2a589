//! The real pool, on paused time, over a faulty driver and a model of a server.

mod chance;
mod driver;
mod network;
mod regressions;
mod server;
mod verdict;
