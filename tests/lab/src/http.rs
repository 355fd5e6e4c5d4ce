//! Plain HTTP, to a namespace's own loopback address.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::{Netns, TIMEOUT};

#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub media_type: &'a str,
    pub body: &'a str,
}

impl<'a> Request<'a> {
    pub fn get(path: &'a str) -> Self {
        Self { method: "GET", path, media_type: "", body: "" }
    }

    /// Returns the status and the body.
    pub fn send(self, netns: &Netns, port: u16, timeout: Duration) -> Result<(u16, String)> {
        let Self { method, path, media_type, body } = self;
        let mut head = format!("{method} {path} HTTP/1.0\r\nHost: localhost\r\n");
        if !body.is_empty() {
            head += &format!("Content-Type: {media_type}\r\nContent-Length: {}\r\n", body.len());
        }
        let mut stream = netns.run(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port)))?;
        stream.set_read_timeout(Some(timeout))?;
        stream.write_all(format!("{head}\r\n{body}").as_bytes())?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        let (head, body) = response.split_once("\r\n\r\n").context("the response has no body")?;
        Ok((head.split(' ').nth(1).context("the response has no status")?.parse()?, body.into()))
    }
}

/// The status and body of a page.
pub fn http_get(netns: &Netns, port: u16, path: &str) -> Result<(u16, String)> {
    Request::get(path).send(netns, port, TIMEOUT)
}
