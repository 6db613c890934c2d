//! A region is registered on every route, and a transfer goes by its connection's.

use ferrow_core::{ConnectionId, Event, Region, RegionHandle, Rma, RmaError, Token, Transfer};

use super::Router;
use super::route::Route;

impl Route {
    fn rma(&mut self) -> Option<&mut dyn Rma> {
        self.transport()?.rma()
    }
}

impl Router {
    /// A route has let go of `region`. The last to do so is reported.
    pub(super) fn handle_deregistered(&mut self, route: usize, region: RegionHandle) {
        if self.routes[route].deregistering.remove(&region) && !self.is_deregistering(region) {
            self.pending.push(Event::Deregistered { region });
        }
    }

    fn is_deregistering(&self, region: RegionHandle) -> bool {
        self.routes.iter().any(|route| route.deregistering.contains(&region))
    }
}

impl Rma for Router {
    fn register(&mut self, region: &Region) -> Result<(), RmaError> {
        if self.is_deregistering(region.handle()) {
            return Err(RmaError::Deregistering);
        }
        let mut routes = self.routes.iter_mut().filter_map(Route::rma).peekable();
        routes.peek().ok_or(RmaError::Unsupported)?;
        let registered = routes.try_for_each(|route| route.register(region));
        registered.inspect_err(|_| _ = self.deregister(region.handle()))
    }

    fn deregister(&mut self, region: RegionHandle) -> Result<(), RmaError> {
        if self.is_deregistering(region) {
            return Err(RmaError::Deregistering);
        }
        for route in &mut self.routes {
            if route.rma().is_some_and(|route| route.deregister(region).is_ok()) {
                route.deregistering.insert(region);
            }
        }
        self.poll_all_next();
        if self.is_deregistering(region) { Ok(()) } else { Err(RmaError::UnknownRegion) }
    }

    fn transfer(
        &mut self,
        connection: ConnectionId,
        transfer: &Transfer,
        token: Token,
    ) -> Result<(), RmaError> {
        let routed = self.find(connection).map_err(|_| RmaError::NotOpen)?;
        if routed.search.is_some() || routed.close_by.is_some() {
            return Err(RmaError::NotOpen);
        }
        let Some(subflow) = routed.direct else {
            // A notice must not overtake the sends that waited for the route.
            self.get(self.resolve(connection)).ok_or(RmaError::NotOpen)?.owes_writable = true;
            return Err(RmaError::Full);
        };
        let route = &mut self.routes[subflow.route];
        route.activity.mark();
        route.rma().ok_or(RmaError::Unsupported)?.transfer(subflow.id, transfer, token)
    }
}
