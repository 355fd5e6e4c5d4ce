//! Lets another thread read the engine, which belongs to the sync loop.

use anyhow::{Context, Result};
use tidegate_core::Engine;
use tokio::sync::{mpsc, oneshot};

type Errand = Box<dyn FnOnce(&Engine) + Send>;

pub(super) struct Errands {
    courier: Courier,
    waiting: mpsc::UnboundedReceiver<Errand>,
}

#[derive(Clone)]
pub(super) struct Courier(mpsc::UnboundedSender<Errand>);

impl Default for Errands {
    fn default() -> Self {
        let (sender, waiting) = mpsc::unbounded_channel();
        Self { courier: Courier(sender), waiting }
    }
}

impl Errands {
    pub fn courier(&self) -> Courier {
        self.courier.clone()
    }

    pub async fn next(&mut self) -> Errand {
        self.waiting.recv().await.expect("it holds a sender itself")
    }
}

impl Courier {
    /// Blocks until the loop has run `read`, which holds up every change meanwhile.
    pub fn fetch<T: Send + 'static>(&self, read: impl FnOnce(&Engine) -> T + Send + 'static) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        // An errand that cannot be sent is dropped, and the reply with it.
        let _ = self.0.send(Box::new(move |engine| drop(reply.send(read(engine)))));
        answer.blocking_recv().context("the agent is stopping")
    }
}
