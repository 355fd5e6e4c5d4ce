//! A line on a terminal's standard error that counts the nodes.

use std::io::{self, IsTerminal, Write};

/// Dropping it erases the line.
pub(super) struct Progress {
    done: usize,
    total: usize,
}

impl Progress {
    pub(super) fn new(total: usize) -> Self {
        let progress = Self { done: 0, total };
        progress.show();
        progress
    }

    pub(super) fn advance(&mut self) {
        self.done += 1;
        self.show();
    }

    fn show(&self) {
        draw(&format!("Asking the nodes: {} of {} done", self.done, self.total));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        draw("");
    }
}

fn draw(line: &str) {
    if io::stderr().is_terminal() {
        // The answer matters, and this line does not.
        let _ = write!(io::stderr(), "\r\x1b[K{line}");
    }
}
