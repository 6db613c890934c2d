/// Within an `impl Transport`, hands the methods named to the transport in a field, as in
/// `forward_transport!(inner: listen, flush)`. With only the field it hands over all of them.
#[macro_export]
macro_rules! forward_transport {
    ($field:tt) => {
        $crate::forward_transport!($field: listen, connect, peer, accept, reject, send, send_owned,
            loan, set_in_place, receive_into, flush, set_paused, close, poll, prepare_wait,
            peer_info, counters, rma);
    };
    ($field:tt: $($method:ident),+) => {
        $($crate::forward_transport!(@$method $field);)+
    };
    (@listen $field:tt) => {
        $crate::forward_transport!($field.listen(address: &$crate::Address)
            -> Result<$crate::Address, $crate::Error>);
    };
    (@connect $field:tt) => {
        $crate::forward_transport!($field.connect(to: &$crate::Address, how: &$crate::ConnectOptions)
            -> Result<$crate::ConnectionId, $crate::Error>);
    };
    (@peer $field:tt) => {
        $crate::forward_transport!($field.peer(to: &$crate::Address, how: &$crate::ConnectOptions)
            -> Result<$crate::ConnectionId, $crate::Error>);
    };
    (@accept $field:tt) => {
        $crate::forward_transport!($field.accept(connection: $crate::ConnectionId)
            -> Result<(), $crate::Error>);
    };
    (@reject $field:tt) => {
        $crate::forward_transport!($field.reject(connection: $crate::ConnectionId, reason: &str)
            -> Result<(), $crate::Error>);
    };
    (@send $field:tt) => {
        $crate::forward_transport!($field.send(
            connection: $crate::ConnectionId,
            message: $crate::MessageRef<'_>,
            token: Option<$crate::Token>
        ) -> Result<(), $crate::SendError>);
    };
    (@send_owned $field:tt) => {
        $crate::forward_transport!($field.send_owned(
            connection: $crate::ConnectionId,
            message: &$crate::Message,
            token: Option<$crate::Token>
        ) -> Result<(), $crate::SendError>);
    };
    (@loan $field:tt) => {
        $crate::forward_transport!($field.loan(bytes: usize) -> Result<$crate::Loan, $crate::Error>);
    };
    (@set_in_place $field:tt) => {
        $crate::forward_transport!($field.set_in_place(connection: $crate::ConnectionId, on: bool)
            -> Result<(), $crate::Error>);
    };
    (@receive_into $field:tt) => {
        $crate::forward_transport!($field.receive_into(
            connection: $crate::ConnectionId,
            buffer: &mut [u8]
        ) -> Result<::std::ops::Range<usize>, $crate::Error>);
    };
    (@flush $field:tt) => {
        $crate::forward_transport!($field.flush() -> ());
    };
    (@set_paused $field:tt) => {
        $crate::forward_transport!($field.set_paused(connection: $crate::ConnectionId, paused: bool)
            -> Result<(), $crate::Error>);
    };
    (@close $field:tt) => {
        $crate::forward_transport!($field.close(
            connection: $crate::ConnectionId,
            timeout: ::std::time::Duration
        ) -> Result<(), $crate::Error>);
    };
    (@poll $field:tt) => {
        $crate::forward_transport!($field.poll(events: &mut Vec<$crate::Event>) -> ());
    };
    (@prepare_wait $field:tt) => {
        $crate::forward_transport!($field.prepare_wait() -> $crate::Wait);
    };
    (@rma $field:tt) => {
        $crate::forward_transport!($field.rma() -> Option<&mut dyn $crate::Rma>);
    };
    (@peer_info $field:tt) => {
        fn peer_info(&self, connection: $crate::ConnectionId) -> Option<$crate::PeerInfo> {
            self.$field.peer_info(connection)
        }
    };
    (@counters $field:tt) => {
        fn counters(&self, connection: $crate::ConnectionId) -> Option<$crate::Counters> {
            self.$field.counters(connection)
        }
    };
    ($field:tt.$method:ident($($argument:ident: $type:ty),*) -> $answer:ty) => {
        fn $method(&mut self, $($argument: $type),*) -> $answer {
            self.$field.$method($($argument),*)
        }
    };
}
