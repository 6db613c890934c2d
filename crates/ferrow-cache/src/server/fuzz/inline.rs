//! A server without its transport and threads, so that the same input takes the same path.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use ferrow_core::Message;

use crate::model::{Column, ElementType, Layout, Row};
use crate::protocol::row_stream::Unpacker;
use crate::protocol::{self, HandleId, Operation, Put, PutRows, Reply, Request, Run};
use crate::server::StopHandle;
use crate::server::ops::{Answer, Dispatcher, Job, ServerState, Worker};
use crate::store::{Directory, Store, User};

const PATIENCE: Duration = Duration::from_secs(3600);

pub(super) struct InlineServer(Worker, Arc<ServerState>);

impl InlineServer {
    pub(super) fn start(memory_bytes: u64, spill: Option<&Path>) -> io::Result<Self> {
        let system = ferrow_os::MemoryLimits::under(Path::new("/dev/null"));
        let directory = spill.map(Directory::open).transpose()?;
        let store = Store::open([memory_bytes, 1 << 20, 100], system, directory)?;
        let state = ServerState {
            store: store.clone(),
            stop: StopHandle::new(Waker::noop().clone()),
            identity: 1,
            run: 1,
            pass: vec![1],
            started: std::time::Instant::now(),
            clients: 0.into(),
            nodes: vec![vec![0]],
            workers: 1,
            claim_patience: PATIENCE,
            join_patience: PATIENCE,
            join_deadlines: Default::default(),
        };
        let (workspace, packer) = Default::default();
        Ok(Self(Worker { store, workspace, packer }, state.into()))
    }

    pub(super) fn store(&self) -> &Store {
        &self.0.store
    }

    pub(super) fn admit(&self, is_local: bool) -> Dispatcher {
        Dispatcher::new(&self.1, User::OWNER, is_local, 0)
    }

    pub(super) fn part(&mut self, client: Dispatcher) {
        client.end().into_iter().for_each(|job| _ = self.run(job));
    }

    /// Every reply to `request`, with its payload. Each must be one that a client can decode.
    pub(super) fn ask(
        &mut self,
        client: &mut Dispatcher,
        request: Request,
        payload: &[u8],
    ) -> Vec<(Reply, Message)> {
        // A fuzzer must make no directory of its own choice.
        if matches!(request, Request::Configure { spill_directory: Some(_), .. }) {
            return Vec::new();
        }
        let answer = client.answer(request, &Message::new(payload.to_vec()));
        let mut replies = Vec::new();
        let answer = match answer.into() {
            Answer::Put(put) => put.answer(Some(&mut self.0.workspace)),
            answer => answer,
        };
        match answer {
            Answer::Now(reply) | Answer::Provisional(reply) => replies.push(reply),
            Answer::Later(job) => replies.extend(self.run(job)),
            Answer::Fetch(fetch) => {
                let mut left = Some(fetch);
                while let Some(fetch) = left {
                    let part;
                    (part, left) =
                        fetch.advance(&mut self.0.packer, Some(&mut self.0.workspace.scratch));
                    replies.push(part);
                }
            }
            Answer::Never | Answer::Listen(_) | Answer::Put(_) => {}
        }
        assert!(replies.iter().all(|it| it.metadata().len() <= Message::MAX_METADATA_BYTES));
        replies.into_iter().map(|it| (protocol::decode(it.metadata()).unwrap(), it)).collect()
    }

    /// The row or miss of each id, unless the fetch is refused.
    pub(super) fn fetch(
        &mut self,
        client: &mut Dispatcher,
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
        done.follow_ups.into_iter().for_each(|job| _ = self.run(job));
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
