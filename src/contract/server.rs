//! What a driver tells of its server, for traces.

/// Where a driver connects to, in the terms of OpenTelemetry's database conventions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Server {
    /// `db.system.name`, such as `"postgresql"`.
    pub system: &'static str,
    /// `db.namespace`: the database's name.
    pub namespace: Option<String>,
    /// `server.address`: a host's name or address, or a socket's path.
    pub address: Option<String>,
    /// `server.port`.
    pub port: Option<u16>,
}

impl Server {
    /// A server of which only the kind is known so far.
    pub fn new(system: &'static str) -> Self {
        Self { system, namespace: None, address: None, port: None }
    }
}
