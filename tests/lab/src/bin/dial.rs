//! Looks up each `NAME:PORT` on standard input with the C library's resolver, and connects to the first and the last of
//! its addresses in each family. It prints how many those were. Tests compile this one file for glibc and for musl.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> io::Result<()> {
    for line in io::stdin().lines() {
        let target = line?;
        let count = dial(&target).map_err(|error| io::Error::other(format!("{target}: {error}")))?;
        println!("{count}");
    }
    Ok(())
}

fn dial(target: &str) -> io::Result<usize> {
    let started = Instant::now();
    let (narrow, wide): (Vec<_>, Vec<_>) = target.to_socket_addrs()?.partition(SocketAddr::is_ipv4);
    let addresses =
        Vec::from_iter([narrow.first(), narrow.last(), wide.first(), wide.last()].into_iter().flatten());
    for address in &addresses {
        let age = started.elapsed();
        let connected = TcpStream::connect_timeout(address, TIMEOUT);
        let mut stream = connected.map_err(|error| {
            io::Error::other(format!("{address}, {age:?} after the lookup began: {error}"))
        })?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.read_exact(&mut [0])?;
    }
    Ok(addresses.len())
}
