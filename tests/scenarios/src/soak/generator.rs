//! One thread plays all the clients and backends of a side. While it does not run, nothing is sent, so no
//! socket's queue overflows on a busy machine.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mio::net::UdpSocket;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use nix::errno::Errno;
use nix::libc::{SOCK_CLOEXEC, SOCK_NONBLOCK};
use slab::Slab;
use socket2::Socket;
use tidegate_lab::Family;

use super::clock::Moment;
use super::dialer::Dialer;
use super::flow::{BackendEnd, Flow, Name, Progress};
use super::load::Phase;
use super::sides::Side;
use super::tally::{Harm, Tally};

const TURN: Duration = Duration::from_millis(2);
const CHECK_PERIOD: Duration = Duration::from_millis(200);
/// No load starts more at once than the flows of this much time.
const LONGEST_BURST: Duration = Duration::from_millis(10);
/// Longer than any flow waits for its first message.
const NAMELESS_TIMEOUT: Duration = Duration::from_secs(10);

/// Its place is its sockets' token.
enum Entry {
    Listener(Rc<Socket>),
    Datagrams(Rc<UdpSocket>),
    /// An accepted connection whose first message has not come.
    Nameless(Socket, Moment),
    Flow(Flow),
}

/// What one side did.
pub struct Measured {
    /// One for each load of each phase.
    pub tallies: Vec<Tally>,
    /// How long each phase took.
    pub lengths: Vec<Duration>,
}

pub struct Generator<'a> {
    side: &'a Side,
    poll: Poll,
    events: Events,
    entries: Slab<Entry>,
    open_flows: usize,
    most_flows: usize,
    serial: usize,
    sleepers: BinaryHeap<Reverse<(Duration, Name)>>,
    start: Instant,
    now: Moment,
    last_check: Duration,
    tallies: Vec<Tally>,
}

impl<'a> Generator<'a> {
    /// It opens about `files` files at most, and holds new flows back to stay within that.
    pub fn new(side: &'a Side, files: usize) -> Result<Self> {
        let mut generator = Self {
            side,
            poll: Poll::new()?,
            events: Events::with_capacity(4096),
            entries: Slab::new(),
            open_flows: 0,
            most_flows: files / 2,
            serial: 0,
            sleepers: BinaryHeap::new(),
            start: Instant::now(),
            now: Moment::default(),
            last_check: Duration::ZERO,
            tallies: Vec::new(),
        };
        let (listeners, sockets) = side.listen()?;
        for listener in listeners {
            generator.watch(&listener, Interest::READABLE)?;
            generator.entries.insert(Entry::Listener(listener.into()));
        }
        for socket in sockets {
            generator.watch(&socket, Interest::READABLE)?;
            generator.entries.insert(Entry::Datagrams(UdpSocket::from_std(socket).into()));
        }
        Ok(generator)
    }

    /// Returns when the last flow has ended. It needs a thread of its own, whose namespace it changes.
    pub fn run(mut self, phases: &[Phase]) -> Result<Measured> {
        let lengths = phases.iter().map(|phase| self.run_phase(phase)).collect::<Result<_>>()?;
        while self.open_flows > 0 {
            self.turn()?;
        }
        Ok(Measured { tallies: self.tallies, lengths })
    }

    fn run_phase(&mut self, phase: &Phase) -> Result<Duration> {
        let (began, first_row) = (self.now, self.tallies.len());
        let dialers =
            phase.loads.iter().map(|load| Dialer::new(self.side, load)).collect::<Result<Vec<_>>>()?;
        self.tallies.resize_with(first_row + dialers.len(), Tally::default);
        loop {
            let elapsed = self.now.running - began.running;
            let mut is_over = elapsed >= phase.length;
            for (row, dialer) in (first_row..).zip(&dialers) {
                let (load, started) = (dialer.load, self.tallies[row].tried);
                let flows_in = |time: Duration| (load.rate * time.as_secs_f64()).ceil() as usize;
                let all = phase.flows_of(load);
                for number in started..flows_in(elapsed).min(all).min(started + flows_in(LONGEST_BURST)) {
                    if self.open_flows >= self.most_flows {
                        break;
                    }
                    let longest = load.kind.longest_pause(phase.length.saturating_sub(elapsed));
                    // From half of it to all of it, and the same share on both sides.
                    let pause = longest.mul_f64(0.5 + fastrand::Rng::with_seed(number as u64).f64() / 2.0);
                    self.open(row, dialer, number, pause)?;
                }
                is_over &= self.tallies[row].tried == all;
            }
            if is_over {
                return Ok(self.now.real - began.real);
            }
            self.turn()?;
        }
    }

    fn open(&mut self, row: usize, dialer: &Dialer, number: usize, pause: Duration) -> Result<()> {
        let (client, target) = dialer.open(number).context("cannot open a client's socket")?;
        let connected = client.connect(&target.into());
        let is_under_way =
            connected.as_ref().is_err_and(|it| it.raw_os_error() == Some(Errno::EINPROGRESS as i32));
        self.watch(
            &client,
            if is_under_way { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE },
        )?;
        self.serial += 1;
        let name = Name { place: self.entries.vacant_key(), serial: self.serial };
        let flow = Flow::new((name, row), (dialer.load.kind, pause), (client, target), self.now);
        self.entries.insert(Entry::Flow(flow));
        self.open_flows += 1;
        self.tallies[row].tried += 1;
        self.advance(name, |_| if is_under_way { Ok(()) } else { connected });
        Ok(())
    }

    /// For the entry that is inserted next.
    fn watch(&self, socket: &impl AsRawFd, interest: Interest) -> io::Result<()> {
        self.poll.registry().register(
            &mut SourceFd(&socket.as_raw_fd()),
            Token(self.entries.vacant_key()),
            interest,
        )
    }

    fn turn(&mut self) -> Result<()> {
        match self.poll.poll(&mut self.events, Some(TURN)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            polled => polled?,
        }
        self.now.tick(self.start);
        // An event may be for a place that has changed hands since. Then it finds nothing to read.
        for place in Vec::from_iter(self.events.iter().map(|event| event.token().0)) {
            match self.entries.get(place) {
                Some(Entry::Listener(listener)) => self.accept(&listener.clone())?,
                Some(Entry::Datagrams(socket)) => self.receive(&socket.clone())?,
                Some(Entry::Nameless(..)) => self.identify(place)?,
                Some(Entry::Flow(flow)) if flow.end_of_wait().is_none() => {
                    self.advance(flow.name, |_| Ok(()))
                }
                _ => {}
            }
        }
        while let Some(&Reverse((end, name))) = self.sleepers.peek()
            && end <= self.now.real
        {
            self.sleepers.pop();
            self.advance(name, |_| Ok(()));
        }
        if self.now.running - self.last_check >= CHECK_PERIOD {
            self.last_check = self.now.running;
            self.give_up_on_overdue();
        }
        Ok(())
    }

    fn accept(&mut self, listener: &Socket) -> Result<()> {
        while let Some((stream, _)) = unless_empty(listener.accept4(SOCK_NONBLOCK | SOCK_CLOEXEC))? {
            self.watch(&stream, Interest::READABLE)?;
            self.entries.insert(Entry::Nameless(stream, self.now));
        }
        Ok(())
    }

    /// Hands an accepted connection to the flow that its first message names.
    fn identify(&mut self, place: usize) -> Result<()> {
        let mut name = Name::default();
        let Entry::Nameless(stream, _) = &mut self.entries[place] else { return Ok(()) };
        let Some(read) = unless_empty(stream.read_exact(bytemuck::bytes_of_mut(&mut name))).transpose()
        else {
            return Ok(());
        };
        if let (Entry::Nameless(stream, _), Ok(())) = (self.entries.remove(place), read) {
            let mut source = SourceFd(&stream.as_raw_fd());
            self.poll.registry().reregister(&mut source, Token(name.place), Interest::READABLE)?;
            self.advance(name, |flow| flow.arrive(BackendEnd::Stream(stream)));
        }
        Ok(())
    }

    fn receive(&mut self, socket: &Rc<UdpSocket>) -> Result<()> {
        let mut name = Name::default();
        while let Some((_, peer)) = unless_empty(socket.recv_from(bytemuck::bytes_of_mut(&mut name)))? {
            self.advance(name, |flow| flow.arrive(BackendEnd::Datagrams { socket: socket.clone(), peer }));
        }
        Ok(())
    }

    fn give_up_on_overdue(&mut self) {
        let (now, mut overdue) = (self.now, Vec::new());
        self.entries.retain(|_, entry| match entry {
            Entry::Nameless(_, since) => now.running - since.running < NAMELESS_TIMEOUT,
            Entry::Flow(flow) if flow.is_overdue(now) => {
                overdue.push(flow.name);
                true
            }
            _ => true,
        });
        for name in overdue {
            self.advance(name, |_| Err(io::Error::other("it did not arrive")));
        }
    }

    /// Tells a flow what has happened, if it is still open, and lets it go on.
    fn advance(&mut self, name: Name, event: impl FnOnce(&mut Flow) -> io::Result<()>) {
        let Some(Entry::Flow(flow)) = self.entries.get_mut(name.place) else { return };
        if flow.name != name {
            return;
        }
        let harm = match event(flow).and_then(|()| flow.advance(self.now)) {
            Ok(Progress::AwaitsPacket) => return,
            Ok(Progress::Sleeps(end)) => return self.sleepers.push(Reverse((end, name))),
            Ok(Progress::Done) => flow.delayed.map(|step| (Harm::Delayed, flow.describe(step))),
            Err(error) => Some((Harm::Lost, format!("{}: {error}", flow.describe(flow.step)))),
        };
        if let Some((harm, cause)) = harm {
            let source = flow.client.local_addr().ok().and_then(|address| address.as_socket());
            let example = format!("{} > {}", source.map_or("?".into(), |it| it.to_string()), flow.target);
            let cause = format!("IPv{}, {cause}", Family::of(flow.target.ip()) as u8);
            self.tallies[flow.row].note(harm, cause, example, self.now.real);
        }
        self.entries.remove(name.place);
        self.open_flows -= 1;
    }
}

fn unless_empty<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}
