//! A server without its transport and threads, so that the same input takes the same path.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use ferrow_core::Message;

use crate::container::Container;
use crate::protocol::row_stream::Unpacker;
use crate::protocol::{self, HandleId, Operation, Put, PutRows, Reply, Request, Run};
use crate::server::StopHandle;
use crate::server::answer::Answer;
use crate::server::conversation::Conversation;
use crate::server::disk::Directory;
use crate::server::service::Service;
use crate::server::topology::Placement;
use crate::server::workers::{Job, Worker};
use crate::{Column, ElementType, Layout, Row};

const PATIENCE: Duration = Duration::from_secs(3600);

pub(super) struct InlineServer(Worker);

impl InlineServer {
    pub(super) fn start(memory_bytes: u64, spill: Option<&Path>) -> io::Result<Self> {
        let service = Service::new(
            [memory_bytes, 1 << 20, 100],
            Container::under(Path::new("/dev/null")),
            spill.map(Directory::open).transpose()?,
            1,
            Placement { nodes: vec![vec![0]], workers: 1 },
            PATIENCE,
            PATIENCE,
        );
        service.directory.iter().try_for_each(|directory| service.restore(directory))?;
        let (workspace, staged, packer) = Default::default();
        Ok(Self(Worker { service, workspace, staged, packer }))
    }

    pub(super) fn service(&self) -> &Arc<Service> {
        &self.0.service
    }

    pub(super) fn admit(&self, is_local: bool) -> Conversation {
        let stop = StopHandle { stopped: Arc::default(), waker: Waker::noop().clone() };
        Conversation::new(self.service(), &stop, is_local, 0)
    }

    pub(super) fn part(&mut self, client: Conversation) {
        client.end().into_iter().for_each(|job| _ = self.run(job));
    }

    /// Every reply to `request`, with its payload. Each must be one that a client can decode.
    pub(super) fn ask(
        &mut self,
        client: &mut Conversation,
        request: Request,
        payload: &[u8],
    ) -> Vec<(Reply, Message)> {
        let answer = client.answer(request, &Message::new(payload.to_vec()));
        let mut replies = Vec::new();
        match answer.unwrap_or_else(|refusal| Reply::Refused(refusal).into()) {
            Answer::Now(reply) | Answer::Provisional(reply) => replies.push(reply),
            Answer::Later(job) => replies.extend(self.run(job)),
            Answer::Storing(put) => replies.extend(match put.store_at_once(0) {
                Some(stored) => Some(Reply::Stored(stored).into()),
                None => self.run(put.into_job()),
            }),
            Answer::InParts(fetch) => {
                let mut left = Some(fetch);
                while let Some(fetch) = left {
                    let part;
                    (part, left) =
                        fetch.advance(&mut self.0.packer, Some(&mut self.0.workspace.scratch));
                    replies.push(part);
                }
            }
            Answer::Never | Answer::Listening(_) => {}
        }
        assert!(replies.iter().all(|it| it.metadata().len() <= Message::MAX_METADATA_BYTES));
        replies.into_iter().map(|it| (protocol::decode(it.metadata()).unwrap(), it)).collect()
    }

    /// The row or miss of each id, unless the fetch is refused.
    pub(super) fn fetch(
        &mut self,
        client: &mut Conversation,
        handle: HandleId,
        ids: &[u64],
    ) -> Option<Vec<Option<Row>>> {
        let (mut unpacker, mut rows, mut bytes) = (Unpacker::default(), Vec::new(), Vec::new());
        let request = Request::On(handle, Operation::Fetch);
        for (reply, part) in self.ask(client, request, &protocol::pack_ids(ids)) {
            let Reply::Rows(runs) = reply else { return None };
            unpacker.accept(runs, part.payload().clone()).unwrap();
            while unpacker.has_piece().unwrap() {
                let piece = unpacker.piece();
                bytes.extend(piece.iter().flat_map(|piece| piece.bytes));
                if piece.is_none_or(|piece| piece.is_last) {
                    let bytes = std::mem::take(&mut bytes).into();
                    rows.push(piece.map(|piece| Row { layout: piece.layout.clone(), bytes }));
                }
            }
        }
        assert_eq!(rows.len(), ids.len());
        Some(rows)
    }

    fn run(&mut self, job: Job) -> Option<Message> {
        let done = job(&mut self.0);
        done.sequel.and_then(|sequel| self.run(sequel));
        done.reply
    }
}

pub(super) fn bytes_layout(bytes: usize) -> Layout {
    Layout::new([Column::new("x", ElementType::U8, [bytes as u64])]).unwrap()
}

/// A put of whole rows, whose ids and bytes are to be the payload.
pub(super) fn put(rows: u32, row_bytes: usize) -> Operation {
    let layout = Some(bytes_layout(row_bytes).encoded().to_vec());
    Operation::Put(Put { rows: PutRows::Whole(vec![Run { rows, layout }]), staged: None })
}
