//! DNS messages, which a library writes.

use std::net::IpAddr;

use domain::base::iana::Rcode;
use domain::base::wire::Composer;
use domain::base::{MessageBuilder, Name, Rtype, ToName, TreeCompressor};
use domain::rdata::{A, Aaaa, AllRecordData, Cname, Txt};
use tidegate_common::Family;

type LibraryData = AllRecordData<Vec<u8>, Name<Vec<u8>>>;

#[derive(Clone, Debug)]
pub struct Message {
    pub id: u16,
    pub name: String,
    pub family: Family,
    pub is_answer: bool,
    pub is_error: bool,
    pub is_truncated: bool,
    pub is_compressed: bool,
    pub answers: Vec<Record>,
    pub additions: Vec<Record>,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub owner: String,
    pub ttl: u32,
    pub data: Data,
}

#[derive(Clone, Debug)]
pub enum Data {
    Address(IpAddr),
    Alias(String),
    Text(Vec<u8>),
}

impl Record {
    pub fn address(owner: &str, ttl: u32, address: IpAddr) -> Self {
        Self { owner: owner.into(), ttl, data: Data::Address(address) }
    }

    pub fn alias(owner: &str, ttl: u32, target: &str) -> Self {
        Self { owner: owner.into(), ttl, data: Data::Alias(target.into()) }
    }

    fn for_library(&self) -> (Name<Vec<u8>>, u32, LibraryData) {
        let data = match &self.data {
            Data::Address(IpAddr::V4(address)) => A::new(*address).into(),
            Data::Address(IpAddr::V6(address)) => Aaaa::new(*address).into(),
            Data::Alias(target) => Cname::new(name(target)).into(),
            Data::Text(text) => Txt::build_from_slice(text).expect("the text fits a record").into(),
        };
        (name(&self.owner), self.ttl, data)
    }
}

fn name(text: &str) -> Name<Vec<u8>> {
    text.parse().unwrap_or_else(|error| panic!("{text}: {error}"))
}

impl Message {
    pub fn question(id: u16, name: &str, family: Family) -> Self {
        Self {
            id,
            name: name.into(),
            family,
            is_answer: false,
            is_error: false,
            is_truncated: false,
            is_compressed: true,
            answers: Vec::new(),
            additions: Vec::new(),
        }
    }

    /// `None` unless it asks for addresses.
    pub fn read_question(bytes: &[u8]) -> Option<Self> {
        let message = domain::base::Message::from_octets(bytes).ok()?;
        let question = message.sole_question().ok()?;
        let family = Family::ALL.into_iter().find(|&family| kind(family) == question.qtype())?;
        Some(Self::question(message.header().id(), &question.qname().to_vec().to_string(), family))
    }

    pub fn answer(&self, records: impl IntoIterator<Item = Record>) -> Self {
        Self { is_answer: true, answers: records.into_iter().collect(), ..self.clone() }
    }

    /// The answer that gives the question's name these addresses.
    pub fn resolved(&self, ttl: u32, addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        self.answer(addresses.into_iter().map(|address| Record::address(&self.name, ttl, address)))
    }

    pub fn bytes(&self) -> Vec<u8> {
        if self.is_compressed {
            self.write(TreeCompressor::new(Vec::new())).into_target()
        } else {
            self.write(Vec::new())
        }
    }

    /// After its length.
    pub fn for_tcp(&self) -> Vec<u8> {
        let bytes = self.bytes();
        [&(bytes.len() as u16).to_be_bytes()[..], &bytes].concat()
    }

    fn write<T: Composer>(&self, target: T) -> T {
        const FITS: &str = "the message fits a vector";
        let mut message = MessageBuilder::from_target(target).ok().expect(FITS);
        let header = message.header_mut();
        header.set_id(self.id);
        header.set_rd(true);
        header.set_qr(self.is_answer);
        header.set_ra(self.is_answer);
        header.set_tc(self.is_truncated);
        header.set_rcode(if self.is_error { Rcode::NXDOMAIN } else { Rcode::NOERROR });
        let mut message = message.question();
        message.push((name(&self.name), kind(self.family))).expect(FITS);
        let mut message = message.answer();
        self.answers.iter().for_each(|record| message.push(record.for_library()).expect(FITS));
        let mut message = message.additional();
        self.additions.iter().for_each(|record| message.push(record.for_library()).expect(FITS));
        message.finish()
    }
}

fn kind(family: Family) -> Rtype {
    if family == Family::V4 { Rtype::A } else { Rtype::AAAA }
}
