use ferrow_core::Message;

/// Whether a received payload lies where [`Message::alignment`] says.
pub(crate) fn is_aligned(payload: &[u8]) -> bool {
    payload.as_ptr().addr().is_multiple_of(Message::alignment(payload.len()))
}
