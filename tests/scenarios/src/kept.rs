//! An open connection, with the answer that it must go on getting.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidegate_lab::{Answer, Connection, Family, Outcome, TIMEOUT, Transport};

use crate::Lab;

pub struct Kept {
    pub transport: Transport,
    pub target: SocketAddr,
    /// The first. It names the backend, and the address and port that this saw.
    pub answer: Answer,
    pub client: String,
    connection: Connection,
}

impl Kept {
    /// One in each family and over each transport. A path is `CLIENT -> TARGET:PORT`, named as under `expect`.
    pub fn open_all(lab: &Lab, paths: &[&str]) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (path, family) in paths.iter().flat_map(|path| Family::ALL.map(|family| (path, family))) {
            let (client, target) = lab.path(path, family)?;
            for transport in [Transport::Tcp, Transport::Udp] {
                all.push(Self::open(lab, client, transport, target).with_context(|| path.to_string())?);
            }
        }
        Ok(all)
    }

    pub fn open(lab: &Lab, client: &str, transport: Transport, target: SocketAddr) -> Result<Self> {
        let connection = lab.host(client)?.open(transport, None, target)?;
        let answer = connection.ask(TIMEOUT).and_then(Outcome::answer);
        let answer = answer.with_context(|| format!("opening {client} -> {target} {transport:?}"))?;
        Ok(Self { transport, target, answer, client: client.into(), connection })
    }

    /// The client speaks first.
    pub fn ask(&self, wait: Duration) -> Result<Outcome> {
        self.connection.ask(wait)
    }

    /// The server speaks first.
    pub fn hear(&self, lab: &Lab, wait: Duration) -> Result<Outcome> {
        lab.host(&self.answer.server)?.repeat(self.transport, &self.answer)?;
        self.connection.listen(wait)
    }

    pub fn expect_same_answer(&self) -> Result<()> {
        self.judge(self.ask(TIMEOUT)).context("the client spoke first")
    }

    pub fn expect_same_answer_unasked(&self, lab: &Lab) -> Result<()> {
        self.judge(self.hear(lab, TIMEOUT)).context("the server spoke first")
    }

    fn judge(&self, outcome: Result<Outcome>) -> Result<()> {
        let outcome = outcome.with_context(|| self.to_string())?;
        ensure!(outcome == Outcome::Answered(self.answer.clone()), "{self}: now {outcome:?}");
        Ok(())
    }
}

impl fmt::Display for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { client, target, transport, answer: Answer { server, peer, .. }, .. } = self;
        write!(f, "{client} -> {target} {transport:?} = {server} from {peer}")
    }
}
