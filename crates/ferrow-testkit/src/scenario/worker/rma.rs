//! Regions, their handles, and transfers.

use ferrow_core::{Access, Bytes, Region, Rma, RmaError, Token, Transfer};

use super::{Worker, content};
use crate::scenario::text::{Label, Number, Report, Span};

fn text(error: RmaError) -> String {
    error.to_string()
}

impl Worker {
    fn rma(&mut self) -> Result<&mut dyn Rma, String> {
        self.transport.rma().ok_or_else(|| "the transport has no RMA".into())
    }

    fn region(&mut self, label: Label) -> Result<Region, String> {
        let region = self.find(label)?.region.clone();
        region.ok_or_else(|| format!("connection {label} has no region; exchange handles first"))
    }

    /// Gives the connection a region if it has none, and sends the handle.
    pub(super) fn exchange(&mut self, label: Label, number: Number) -> Result<(), String> {
        let own = self.find(label)?.region.take();
        let reuses = self.reusers.remove(&label);
        let region = own.or_else(|| self.spare_region.take_if(|_| reuses));
        let region = region.map_or_else(|| Region::new(Span::REGION_BYTES, Access::ReadWrite), Ok);
        let region = region.map_err(text)?;
        self.rma()?.register(&region).map_err(text)?;
        let message = content::handle(number, region.handle());
        let is_sent = self.send(label, &message, false, Some(Token(number.into())))?;
        let connection = self.find(label)?;
        (connection.region, connection.handle_sent) = (Some(region), is_sent.then_some(number));
        Ok(())
    }

    /// Forgets both handles. The region stays registered for reuse, in place of the last.
    pub(super) fn free(&mut self, label: Label) -> Result<(), String> {
        let region = self.region(label)?;
        let connection = self.find(label)?;
        (connection.region, connection.handle_sent, connection.peers_handle) = (None, None, None);
        match self.spare_region.replace(region) {
            Some(last) => self.rma()?.deregister(last.handle()).map_err(text),
            None => Ok(()),
        }
    }

    pub(super) fn prepare(&mut self, label: Label, span: Span) -> Result<(), String> {
        let pattern = content::pattern(span.number, span.bytes);
        self.region(label)?.write(span.offset, &pattern).map_err(text)
    }

    pub(super) fn transfer(
        &mut self,
        label: Label,
        span: Span,
        writes: bool,
    ) -> Result<(), String> {
        let Span { number, offset, bytes, fenced } = span;
        let handle = self.find(label)?.peers_handle;
        let handle =
            handle.ok_or_else(|| format!("no handle has arrived on connection {label}"))?;
        let mut transfer = if writes {
            let mut rest = Bytes::from(content::pattern(number, bytes));
            let first = rest.split_to(bytes * (number as usize % 4) / 4);
            Transfer::gather(handle, offset as u64, [first, rest])
        } else {
            Transfer::read(handle, offset as u64, bytes)
        };
        transfer = transfer.with_notice(content::notice(span, writes));
        transfer.fenced = fenced;
        // The token also says how many bytes must come back.
        let token = Token((if writes { 0 } else { bytes as u64 }) << 32 | u64::from(number));
        let id = self.id(label)?;
        let result = self.rma()?.transfer(id, &transfer, token);
        self.find(label)?.is_full |= result == Err(RmaError::Full);
        self.reports.push(match result {
            Ok(()) => Report::Started(label, number),
            Err(RmaError::Full) => Report::Full(label, number),
            Err(RmaError::NotOpen) => Report::Shut(label, number),
            Err(error) => return Err(format!("cannot start transfer {number}: {error}")),
        });
        Ok(())
    }

    pub(super) fn finish_transfer(
        &mut self,
        label: Label,
        token: Token,
        result: Result<Bytes, RmaError>,
    ) -> Result<Report, String> {
        let (number, expected) = (token.0 as Number, (token.0 >> 32) as usize);
        self.completed.insert(number);
        match result {
            Ok(data) if data.len() != expected => {
                Err(format!("transfer {number} brought {} bytes, not {expected}", data.len()))
            }
            Ok(data) => content::check_pattern("read", number, &data)
                .map(|()| Report::Transferred(label, number)),
            Err(RmaError::Interrupted(_)) => Ok(Report::Interrupted(label, number)),
            Err(error) => Err(format!("transfer {number} failed: {error}")),
        }
    }

    /// Checks what the peer wrote. Then it overwrites the range, which the notice says is free.
    pub(super) fn handle_notice(
        &mut self,
        label: Label,
        span: Span,
        was_written: bool,
    ) -> Result<Report, String> {
        let (region, mut bytes) = (self.region(label)?, vec![0; span.bytes]);
        self.completed.insert(span.number);
        if was_written {
            region.read(span.offset, &mut bytes).map_err(text)?;
            content::check_pattern("at its notice, write", span.number, &bytes)?;
        }
        region.write(span.offset, &vec![0; span.bytes]).map_err(text)?;
        Ok(Report::Noticed(label, span.number))
    }
}
