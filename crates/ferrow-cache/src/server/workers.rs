//! The threads that store rows and wait for memory and the disk, so that the network thread never waits.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender};
use ferrow_core::{ConnectionId, Message};

use super::fetch::Fetch;
use super::service::Service;
use super::store::Workspace;

/// The most jobs that one worker has, running or waiting.
const QUEUE_JOBS: usize = 64;

pub(super) type Job = Box<dyn FnOnce(&mut Worker) -> Done + Send>;

/// What a job has to hand.
pub(super) struct Worker {
    pub(super) service: Arc<Service>,
    pub(super) workspace: Workspace,
    /// The private copy of what a client staged.
    pub(super) staged: Vec<u8>,
    pub(super) packer: crate::protocol::row_stream::Packer,
}

/// What a job hands back.
#[derive(Default)]
pub(super) struct Done {
    pub(super) reply: Option<Message>,
    /// What is left of the client's fetch.
    pub(super) fetch: Option<Fetch>,
    /// Work that nobody waits for, to be done on the same node.
    pub(super) sequel: Option<Job>,
}

impl From<Message> for Done {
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
pub(super) struct Workers {
    queues: Vec<Queue>,
    done: Receiver<(usize, Option<ConnectionId>, Done)>,
}

impl Workers {
    /// `waker` is woken whenever a job is done.
    pub(super) fn start(service: &Arc<Service>, waker: &Waker) -> io::Result<Self> {
        let (report, done) = crossbeam_channel::unbounded();
        let start = |number| {
            let (jobs, waiting) = crossbeam_channel::bounded::<(_, Job)>(QUEUE_JOBS);
            let (service, report, waker) = (service.clone(), report.clone(), waker.clone());
            let node = service.placement.node_of(number);
            let work = move || {
                service.placement.pin(node);
                let (workspace, staged, packer) =
                    (Workspace::on(node), Vec::new(), Default::default());
                let mut worker = Worker { service, workspace, staged, packer };
                for (client, job) in waiting {
                    let mut done = job(&mut worker);
                    if let Some(errand) = worker.workspace.errand.take() {
                        done.sequel.get_or_insert(Box::new(|_| {
                            errand();
                            Done::default()
                        }));
                    }
                    _ = report.send((number, client, done));
                    waker.wake_by_ref();
                    worker.workspace.scratch.shrink();
                }
            };
            let thread =
                thread::Builder::new().name(format!("cache-worker-{number}")).spawn(work)?;
            Ok(Queue { jobs, length: 0, node, thread })
        };
        Ok(Self {
            queues: (0..service.placement.workers).map(start).collect::<io::Result<_>>()?,
            done,
        })
    }

    /// The worker on `node` with the shortest queue.
    pub(super) fn least_busy(&self, node: usize) -> usize {
        let near = self.queues.iter().enumerate().filter(|(_, queue)| queue.node == node);
        near.min_by_key(|(_, queue)| queue.length).map_or(0, |(number, _)| number)
    }

    /// Gives the job back if that worker's queue is full.
    pub(super) fn submit(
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

    /// A job that is done, with the node where it ran and the client whose it was.
    pub(super) fn collect(&mut self) -> Option<(usize, Option<ConnectionId>, Done)> {
        let (number, client, done) = self.done.try_recv().ok()?;
        let queue = self.queues.get_mut(number);
        let node = queue.map_or(0, |queue| {
            queue.length -= 1;
            queue.node
        });
        Some((node, client, done))
    }

    /// Waits for every job that was submitted.
    pub(super) fn finish(&mut self) {
        let threads: Vec<_> = self.queues.drain(..).map(|queue| queue.thread).collect();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}
