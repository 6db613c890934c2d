//! Closing every connection when an endpoint's last handle goes.

use std::sync::Arc;
use std::time::Duration;

use ferrow_core::{ConnectionId, Counters, Error};

use super::endpoint::{Endpoint, EndpointInner};
use super::state::State;
use crate::driver::Driver;

/// How long an endpoint that has delivered everything waits for its peers to close their side.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);
/// How long an executor's thread is held up. Peers that keep up have closed by then, and the
/// endpoint's addresses are free again.
const ASYNC_TIMEOUT: Duration = Duration::from_millis(10);

impl Drop for EndpointInner {
    fn drop(&mut self) {
        self.driver.stop();
        let Ok(mut locked) = self.driver.lock() else { return };
        locked.accepts_all = false;
        let ids: Vec<_> = locked.mailboxes.keys().copied().collect();
        ids.iter().for_each(|id| locked.abandon(*id, self.linger));
        let is_async = locked.has_served_futures();
        drop(locked);

        let (driver, linger) = (self.driver.clone(), self.linger);
        let is_done = is_async && wait(&driver, &ids, ASYNC_TIMEOUT.min(linger), |_| true);
        let finish = move || finish(&driver, &ids, linger);
        if !is_async
            || !is_done && ferrow_os::finish_before_exit("ferrow-linger", finish.clone()).is_err()
        {
            finish();
        }
    }
}

impl Endpoint {
    /// Closes every connection and waits as dropping the last handle would, for at most `timeout`.
    /// It is for the end of a program that cannot find all its handles.
    pub fn linger(&self, timeout: Duration) {
        let Ok(mut locked) = self.0.driver.lock() else { return };
        let ids: Vec<_> = locked.mailboxes.keys().copied().collect();
        ids.iter().for_each(|id| locked.abandon(*id, timeout));
        drop(locked);
        finish(&self.0.driver, &ids, timeout);
    }
}

fn finish(driver: &Arc<Driver<State>>, connections: &[ConnectionId], linger: Duration) {
    wait(driver, connections, linger, |it| it.queued_messages + it.queued_transfers > 0);
    wait(driver, connections, CLOSE_TIMEOUT.min(linger), |_| true);
}

/// Says whether each connection has ended, or has ceased to be busy, within `timeout`.
fn wait(
    driver: &Arc<Driver<State>>,
    connections: &[ConnectionId],
    timeout: Duration,
    is_busy: fn(Counters) -> bool,
) -> bool {
    let mut left = connections.to_vec();
    let waited = driver.block(None, timeout, |state| {
        let is_done = |id: &mut _| !state.transport.counters(*id).is_some_and(is_busy);
        while left.pop_if(is_done).is_some() {}
        left.is_empty().then_some(Ok::<_, Error>(()))
    });
    waited.is_ok()
}
