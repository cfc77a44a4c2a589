//! Loopback ports that stay a server's own while it is down.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

/// Below the ports that the kernel gives to outgoing connections.
const CANDIDATES: Range<u16> = 15_000..32_000;

/// A free TCP port that no other `Port`, in any process, gets while this one lives.
pub struct Port {
    number: u16,
    /// Holding the UDP port of the same number is the claim, and leaves the TCP port free.
    _claim: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        (0..1000)
            .find_map(|_| Self::claim(fastrand::u16(CANDIDATES)))
            .expect("no loopback port is free")
    }

    fn claim(number: u16) -> Option<Self> {
        let _claim = UdpSocket::bind(loopback(number)).ok()?;
        TcpListener::bind(loopback(number)).ok()?;
        Some(Self { number, _claim })
    }

    pub fn number(&self) -> u16 {
        self.number
    }
}

pub fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
