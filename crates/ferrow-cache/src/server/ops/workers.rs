//! The threads that wait for memory and the disk, so that the network thread never does.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender};
use ferrow_core::{ConnectionId, Message};

use super::ServerState;
use super::fetch::Fetch;
use crate::protocol::row_stream::Packer;
use crate::store::{Store, Workspace};

/// The most jobs that one worker has, running or waiting.
const QUEUE_JOBS: usize = 64;

pub(crate) type Job = Box<dyn FnOnce(&mut Worker) -> JobOutput + Send>;

/// A job that has no reply.
pub(crate) fn background(work: impl FnOnce(&Store) + Send + 'static) -> Job {
    Box::new(|worker| {
        work(&worker.store);
        JobOutput::default()
    })
}

/// What a job may use.
pub(crate) struct Worker {
    pub(crate) store: Arc<Store>,
    pub(crate) workspace: Workspace,
    pub(crate) packer: Packer,
}

#[derive(Default)]
pub(crate) struct JobOutput {
    pub(crate) reply: Option<Message>,
    /// What is left of the client's fetch.
    pub(crate) fetch: Option<Fetch>,
    /// Background work, to be done on the same node.
    pub(crate) follow_ups: Vec<Job>,
}

impl From<Message> for JobOutput {
    fn from(reply: Message) -> Self {
        Self { reply: Some(reply), ..Self::default() }
    }
}

struct Queue {
    jobs: Sender<(Option<ConnectionId>, Job)>,
    length: usize,
    node: usize,
    thread: JoinHandle<()>,
}

/// Each worker does its jobs in order, so a client whose jobs all go to one is answered in order.
pub(crate) struct Workers {
    queues: Vec<Queue>,
    outputs: Receiver<(usize, Option<ConnectionId>, JobOutput)>,
    /// Jobs that no client waits for and no worker has yet, each with its node.
    pub(crate) backlog: VecDeque<(usize, Job)>,
}

impl Workers {
    /// `waker` is woken whenever a job is done.
    pub(crate) fn start(server: &Arc<ServerState>, waker: &Waker) -> io::Result<Self> {
        let (report, outputs) = crossbeam_channel::unbounded();
        let start = |number: usize| {
            let (jobs, waiting) = crossbeam_channel::bounded::<(_, Job)>(QUEUE_JOBS);
            let (server, report, waker) = (server.clone(), report.clone(), waker.clone());
            let node = number % server.nodes.len();
            let work = move || {
                if server.nodes.len() > 1
                    && let Err(cause) = ferrow_os::pin_thread(&server.nodes[node])
                {
                    tracing::warn!(node, %cause, "cannot keep a worker on its node");
                }
                let (store, workspace) =
                    (server.store.clone(), Workspace { node, ..<_>::default() });
                let mut worker = Worker { store, workspace, packer: Packer::default() };
                for (client, job) in waiting {
                    let mut output = job(&mut worker);
                    let prefault = worker.workspace.prefault.take();
                    output.follow_ups.extend(prefault.map(|run| background(|_| run())));
                    _ = report.send((number, client, output));
                    waker.wake_by_ref();
                    worker.workspace.scratch.shrink();
                }
            };
            let thread = thread::Builder::new().name(format!("cache-worker-{number}"));
            Ok(Queue { jobs, length: 0, node, thread: thread.spawn(work)? })
        };
        let queues = (0..server.workers).map(start).collect::<io::Result<_>>()?;
        Ok(Self { queues, outputs, backlog: VecDeque::new() })
    }

    /// The worker on `node` with the shortest queue.
    pub(crate) fn least_busy(&self, node: usize) -> usize {
        let near = self.queues.iter().enumerate().filter(|(_, queue)| queue.node == node);
        near.min_by_key(|(_, queue)| queue.length).map_or(0, |(number, _)| number)
    }

    /// Gives the job back if that worker's queue is full.
    pub(crate) fn submit(
        &mut self,
        number: usize,
        client: Option<ConnectionId>,
        job: Job,
    ) -> Result<(), Job> {
        let queue = &mut self.queues[number];
        if queue.length == QUEUE_JOBS {
            return Err(job);
        }
        queue.jobs.try_send((client, job)).map_err(|refused| refused.into_inner().1)?;
        queue.length += 1;
        Ok(())
    }

    /// Submits as much of the backlog as the queues have room for.
    pub(crate) fn submit_backlog(&mut self) {
        while let Some((node, job)) = self.backlog.pop_front() {
            if let Err(job) = self.submit(self.least_busy(node), None, job) {
                return self.backlog.push_front((node, job));
            }
        }
    }

    /// The output of a job that is done, with the client whose it was.
    pub(crate) fn collect(&mut self) -> Option<(Option<ConnectionId>, JobOutput)> {
        let (number, client, mut output) = self.outputs.try_recv().ok()?;
        if let Some(queue) = self.queues.get_mut(number) {
            queue.length -= 1;
            self.backlog.extend(output.follow_ups.drain(..).map(|job| (queue.node, job)));
        }
        Some((client, output))
    }

    /// Waits for every job that was submitted.
    pub(crate) fn finish(&mut self) {
        let threads: Vec<_> = self.queues.drain(..).map(|queue| queue.thread).collect();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}
