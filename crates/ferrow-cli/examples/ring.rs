//! Each rank greets the next.

fn main() -> Result<(), ferrow::JobError> {
    let job = ferrow::Job::join()?;
    job.send((job.rank() + 1) % job.size(), "hello")?;
    let (from, message) = job.recv()?;
    println!("rank {} got {:?} from rank {from}", job.rank(), message.payload());
    job.barrier()
}
