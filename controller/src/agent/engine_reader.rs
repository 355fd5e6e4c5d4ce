//! Lets another thread read the engine, which belongs to the sync loop.

use anyhow::{Context, Result};
use tidegate_core::Engine;
use tokio::sync::{mpsc, oneshot};

type Read = Box<dyn FnOnce(&Engine) + Send>;

/// The loop's end: the reads that wait for it.
pub struct Reads {
    reader: EngineReader,
    waiting: mpsc::UnboundedReceiver<Read>,
}

#[derive(Clone)]
pub struct EngineReader(mpsc::UnboundedSender<Read>);

impl Default for Reads {
    fn default() -> Self {
        let (sender, waiting) = mpsc::unbounded_channel();
        Self { reader: EngineReader(sender), waiting }
    }
}

impl Reads {
    pub fn reader(&self) -> EngineReader {
        self.reader.clone()
    }

    pub async fn next(&mut self) -> Read {
        self.waiting.recv().await.expect("it holds a sender itself")
    }
}

impl EngineReader {
    /// Whether the loop has ended.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Blocks until the loop has run `read`, which holds up every change meanwhile.
    pub fn read<T: Send + 'static>(&self, read: impl FnOnce(&Engine) -> T + Send + 'static) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        // A read that cannot be sent is dropped, and its reply with it.
        let _ = self.0.send(Box::new(move |engine| drop(reply.send(read(engine)))));
        answer.blocking_recv().context("the agent is stopping")
    }
}
