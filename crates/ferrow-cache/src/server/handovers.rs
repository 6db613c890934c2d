//! Loads that every loader has left, and that wait for another holder of the cookie.

use std::collections::HashMap;
use std::time::{Duration, Instant};

pub(super) struct Handovers {
    patience: Duration,
    /// When each generation is given up.
    deadlines: HashMap<u64, Instant>,
}

impl Handovers {
    pub(super) fn new(patience: Duration) -> Self {
        Self { patience, deadlines: HashMap::new() }
    }

    pub(super) fn begin(&mut self, generation: u64) {
        let deadline = Instant::now().checked_add(self.patience);
        self.deadlines.extend(deadline.map(|deadline| (generation, deadline)));
    }

    pub(super) fn end(&mut self, generation: u64) {
        self.deadlines.remove(&generation);
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.values().min().copied()
    }

    /// The generations that nobody has joined in time.
    pub(super) fn take_overdue(&mut self) -> Vec<u64> {
        let overdue = self.deadlines.extract_if(|_, deadline| *deadline <= Instant::now());
        overdue.map(|(generation, _)| generation).collect()
    }
}
