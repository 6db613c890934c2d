use bytes::Bytes;
use ferrow_core::support::BufferPool;
use ferrow_core::{Region, RmaError};

/// The `bytes` at `offset` in `region`, as a payload. A link may have to send it again, so it is a
/// copy unless the region can never change.
pub(super) fn snapshot(
    pool: &mut BufferPool,
    region: &Region,
    offset: usize,
    bytes: usize,
) -> Result<Bytes, RmaError> {
    if let Some(memory) = region.read_only_bytes() {
        let part = memory.get(offset..).and_then(|rest| rest.get(..bytes));
        return Ok(memory.slice_ref(part.ok_or(RmaError::OutOfBounds)?));
    }
    let mut buffer = pool.take(bytes);
    buffer.resize(bytes, 0);
    let read = region.read(offset, &mut buffer).map(|()| buffer.split().freeze());
    pool.give_back(buffer, bytes);
    read
}
