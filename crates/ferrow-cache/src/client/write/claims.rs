//! Computing each missing row once, among all the clients that want it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use crate::client::connection::{expect_done, unexpected_reply};
use crate::client::pool::Positions;
use crate::client::read::Cache;
use crate::model::{Decline, Error, Result, Row};
use crate::protocol::{self, ClaimStatus, MAX_IDS, Operation, Reply};

/// Rows that have been computed are put at least this often, which shows that they are coming.
const PUT_INTERVAL: Duration = Duration::from_millis(200);

/// The status of some rows. Each id that was asked about is in one list, once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    /// Missing, and the caller's to put or [release](Cache::release).
    pub mine: Vec<u64>,
    /// Being computed by others.
    pub taken: Vec<u64>,
    /// In the cache.
    pub present: Vec<u64>,
}

impl Cache {
    /// The row of each id, of which `compute` makes those that are missing and nobody else is
    /// making. They are stored if there is room, and returned in any case.
    ///
    /// It finishes its own rows before it waits for others', so no two callers wait on each other.
    ///
    /// # Errors
    /// The first error of `compute`, after which others take over its rows; or as for
    /// [`put`](Self::put).
    pub fn get_or_compute<E: From<Error>>(
        &mut self,
        ids: &[u64],
        mut compute: impl FnMut(u64) -> Result<Row, E>,
    ) -> Result<Vec<Row>, E> {
        let found = self.get_many(ids)?;
        let misses = ids.iter().zip(&found).filter(|(_, row)| row.is_none());
        let mut wanted: Vec<u64> = misses.map(|(&id, _)| id).collect();
        let mut late = HashMap::new();
        while !wanted.is_empty() {
            let Claim { mut mine, taken, present } = self.await_claim(&wanted)?;
            for (&id, row) in present.iter().zip(self.get_many(&present)?) {
                match row {
                    Some(row) => _ = late.insert(id, row),
                    None => mine.push(id),
                }
            }
            self.compute(&mine, &mut compute, &mut late)
                .inspect_err(|_| _ = self.release(&mine))?;
            wanted = taken;
        }
        Ok(ids.iter().zip(found).map(|(id, row)| row.unwrap_or_else(|| late[id].clone())).collect())
    }

    /// Why [`get_or_compute`](Self::get_or_compute) could not store a row, if that has happened on
    /// this handle since the last call.
    pub fn take_decline(&mut self) -> Option<Decline> {
        self.decline.take()
    }

    /// Claims those of `ids` that are missing and that nobody else has claimed.
    ///
    /// A claim ends when its row is put or declined, when it is released, and when its connection
    /// breaks, and when this cache is dropped with its clones and every row that was read from it
    /// in place. Others may take it over once the caller has put nothing for a few seconds. While
    /// the cache declines rows, every missing row is the caller's, and so is one whose owner in a
    /// pool cannot be asked.
    ///
    /// # Errors
    /// [`Error::Rejected`] for a cache that was loaded.
    pub fn claim(&self, ids: &[u64]) -> Result<Claim> {
        self.request_claims(ids, false)
    }

    /// Like [`claim`](Self::claim), but if all it can do is wait, it waits until that changes or
    /// a twentieth of a second has passed. Call it again with what is still `taken`.
    ///
    /// # Errors
    /// As for `claim`.
    pub fn await_claim(&self, ids: &[u64]) -> Result<Claim> {
        if self.shared.direct.is_some() {
            return self.request_claims(ids, true);
        }
        // No owner may hold up the rows that another has granted.
        let mut first = self.request_claims(ids, false)?;
        if !first.mine.is_empty() || first.taken.is_empty() {
            return Ok(first);
        }
        let mut claim = self.request_claims(&first.taken, true)?;
        claim.present.append(&mut first.present);
        Ok(claim)
    }

    /// Gives up the caller's claims on `ids`, so that others take them over at once.
    pub fn release(&self, ids: &[u64]) -> Result<()> {
        ids.chunks(MAX_IDS).try_for_each(|ids| {
            let released = self.shared.scatter(
                ids,
                |exchange, owned| exchange.send(Operation::Release, pick(ids, owned)),
                |exchange, _, number| expect_done(exchange.receive(number)?.0),
            );
            released.map(drop)
        })
    }

    fn request_claims(&self, ids: &[u64], waits: bool) -> Result<Claim> {
        let mut seen = HashSet::new();
        let distinct: Vec<u64> = ids.iter().copied().filter(|&id| seen.insert(id)).collect();
        let mut claim = Claim::default();
        for ids in distinct.chunks(MAX_IDS) {
            let waits = waits && claim.mine.is_empty();
            let mut statuses = vec![ClaimStatus::Yours as u8; ids.len()];
            let asked = self.shared.scatter(
                ids,
                |exchange, owned| exchange.send(Operation::Claim { waits }, pick(ids, owned)),
                |exchange, owned, number| {
                    let (reply, message) = exchange.receive(number)?;
                    if reply != Reply::Claimed || message.payload().len() != owned.len() {
                        return Err(unexpected_reply());
                    }
                    owned.iter().zip(message.payload()).for_each(|(at, &it)| statuses[at] = it);
                    Ok(())
                },
            );
            if asked.is_err() && self.shared.direct.is_none() {
                // The other owners have granted rows of which the caller will never hear.
                _ = self.release(ids);
            }
            asked?;
            for (&id, status) in ids.iter().zip(statuses) {
                match status {
                    _ if status == ClaimStatus::Present as u8 => claim.present.push(id),
                    _ if status == ClaimStatus::Taken as u8 => claim.taken.push(id),
                    _ => claim.mine.push(id),
                }
            }
        }
        Ok(claim)
    }

    fn compute<E: From<Error>>(
        &mut self,
        mut ids: &[u64],
        compute: &mut impl FnMut(u64) -> Result<Row, E>,
        rows: &mut HashMap<u64, Row>,
    ) -> Result<(), E> {
        while !ids.is_empty() {
            let (start, mut made, mut outcome) = (Instant::now(), Vec::new(), Ok(()));
            while outcome.is_ok()
                && (made.is_empty() || start.elapsed() < PUT_INTERVAL)
                && let Some(&id) = ids.split_off_first()
            {
                outcome = compute(id).map(|row| made.push((id, row)));
            }
            let batch = Vec::from_iter(made.iter().map(|(id, row)| (*id, row.borrowed())));
            let put = self.offer(&batch);
            outcome?;
            self.decline = put?.reason.or(self.decline.take());
            rows.extend(made);
        }
        Ok(())
    }
}

/// The ids at `positions`, as a payload.
fn pick(ids: &[u64], positions: &Positions) -> Vec<u8> {
    protocol::pack_ids(&Vec::from_iter(positions.iter().map(|position| ids[position])))
}
