//! Transactions as etcd's compares and writes.

use std::collections::HashSet;

use etcd_client::{Compare, CompareOp, DeleteOptions, GetOptions, KeyValue, PutOptions, Txn, TxnOp, TxnOpResponse};

use super::errors;
use super::member::Member;
use super::read::{keys_of, node};
use super::size::{POSITION_BITS, nesting_width};
use super::state::Etcd;
use crate::base::Error;
use crate::store::Version;
use crate::store::path::Path;
use crate::store::txn::{CommitError, Committed, Op};

impl Etcd {
    pub(super) async fn write(
        &self,
        member: &Member,
        ops: &[Op],
        then_read: &[Path],
    ) -> Result<Committed, CommitError> {
        let mut plan = TxnBuilder { etcd: self, compares: Vec::new(), writes: Vec::new(), appends: Vec::new() };
        plan.require_dirs(ops);
        for op in ops {
            plan.add(op, member).map_err(CommitError::NotApplied)?;
        }
        plan.writes.extend(then_read.iter().map(|path| TxnOp::get(self.keys.of(path), None)));
        let appended: Vec<&Path> = plan.appends.iter().map(|&(dir, _)| dir).collect();
        let reply = member.kv.clone().txn(plan.finish()).await.map_err(|error| {
            if errors::is_unapplied(&error) {
                CommitError::NotApplied(member.failed(error))
            } else {
                CommitError::Unknown(member.failed(error))
            }
        })?;
        let revision = self.observe(reply.header());
        if !reply.succeeded() {
            return Err(CommitError::Conflict);
        }
        let mut committed = Committed::new(revision as u64, Version(revision));
        committed.updated =
            ops.iter().filter(|op| matches!(op, Op::Update { .. })).map(|_| Version(revision)).collect();
        let mut reads = Vec::new();
        if !appended.is_empty() || !then_read.is_empty() {
            collect_reads(reply.op_responses(), &mut reads);
        }
        let mut reads = reads.into_iter();
        committed.read = Some(reads.by_ref().take(then_read.len()).map(|mut keys| keys.pop().map(node)).collect());
        for (dir, counters) in appended.into_iter().zip(reads) {
            committed.record_appended(dir, counters.iter().map(counter_value).sum());
        }
        Ok(committed)
    }
}

/// Collects the compares and writes of one etcd transaction.
struct TxnBuilder<'a> {
    etcd: &'a Etcd,
    compares: Vec<Compare>,
    writes: Vec<TxnOp>,
    /// Each directory that is appended to, with the number of its appends in this transaction.
    appends: Vec<(&'a Path, u32)>,
}

impl<'a> TxnBuilder<'a> {
    fn require_dirs(&mut self, ops: &'a [Op]) {
        let mut needed: Vec<&str> = ops.iter().filter_map(Op::needed_dir).collect();
        needed.dedup();
        let mut needed: HashSet<&str> = needed.into_iter().collect();
        for op in ops.iter().filter(|op| matches!(op, Op::Create { .. } | Op::Vouch { .. })) {
            needed.remove(op.path().as_str());
        }
        self.compares.extend(needed.into_iter().map(|dir| present(self.etcd.keys.node(dir), None)));
    }

    fn add(&mut self, op: &'a Op, member: &Member) -> Result<(), Error> {
        let keys = &self.etcd.keys;
        let key = || keys.of(op.path());
        let (compare, write) = match op {
            Op::Create { data, .. } => (Some(absent(key())), Some(TxnOp::put(key(), data.to_vec(), None))),
            Op::CreateRun { paths, data } => {
                let puts = paths.iter().map(|path| TxnOp::put(keys.node(path.as_str()), data.to_vec(), None));
                self.writes.extend(puts);
                let past_last = keys.node(paths[paths.len() - 1].as_str()) + "\0";
                (Some(absent(key()).with_range(past_last)), None)
            }
            Op::Append { dir, label, data } => {
                let key = format!("{}{label}.{}", keys.children(dir), self.next_position(dir));
                (None, Some(TxnOp::put(key, data.to_vec(), None)))
            }
            Op::Ephemeral { .. } => {
                let leased = PutOptions::new().with_lease(member.session_lease()?);
                (Some(absent(key())), Some(TxnOp::put(key(), "", Some(leased))))
            }
            Op::Update { data, version, .. } => {
                (Some(present(key(), *version)), Some(TxnOp::put(key(), data.to_vec(), None)))
            }
            Op::Delete { version, .. } => (Some(present(key(), *version)), Some(TxnOp::delete(key(), None))),
            Op::WriteOwned { data, .. } => (None, Some(TxnOp::put(key(), data.to_vec(), None))),
            Op::DeleteOwned { .. } => (None, Some(TxnOp::delete(key(), None))),
            Op::DeleteDir { path, version } => {
                self.compares.push(absent(keys.children(path)).with_prefix());
                self.writes.push(TxnOp::delete(keys.counters(path), Some(DeleteOptions::new().with_prefix())));
                (Some(present(key(), *version)), Some(TxnOp::delete(key(), None)))
            }
            Op::Check { version, .. } => (Some(present(key(), *version)), None),
            Op::Vouch { .. } => (None, None),
            Op::Absent { .. } => (Some(absent(key())), None),
        };
        self.compares.extend(compare);
        self.writes.extend(write);
        Ok(())
    }

    fn next_position(&mut self, dir: &'a Path) -> u32 {
        let known = self.appends.iter().position(|(known, _)| *known == dir).unwrap_or_else(|| {
            self.appends.push((dir, 0));
            self.appends.len() - 1
        });
        self.appends[known].1 += 1;
        self.appends[known].1 - 1
    }

    fn finish(mut self) -> Txn {
        // Counts the appends to each directory. etcd cannot add to a number, but it counts the writes to each key. So there
        // is a key for each power of two, and appending n nodes writes the key of each bit that is set in n. Publishers
        // thus share the count without ever conflicting.
        for (dir, count) in self.appends {
            let counters = self.etcd.keys.counters(dir);
            let bits = (0..POSITION_BITS as u8).filter(|bit| count >> bit & 1 == 1);
            self.writes.extend(bits.map(|bit| TxnOp::put(format!("{counters}{}", char::from(b'a' + bit)), "", None)));
            self.writes.push(TxnOp::get(counters, Some(GetOptions::new().with_prefix())));
        }
        if self.writes.is_empty() {
            // With compares alone, a member would answer from its own state, which may be stale.
            self.writes.push(TxnOp::get(self.etcd.keys.node(""), None));
        }
        let limit = self.etcd.max_txn_ops;
        if self.writes.len() > limit {
            let group = limit.saturating_sub(nesting_width(self.compares.len(), limit)).max(1);
            let mut writes = std::mem::take(&mut self.writes).into_iter();
            // Older servers count only puts at the top level against their quota, so one write stays there.
            self.writes.extend(writes.next());
            while writes.len() > 0 {
                self.writes.push(TxnOp::txn(Txn::new().and_then(writes.by_ref().take(group).collect::<Vec<_>>())));
            }
        }
        Txn::new().when(self.compares).and_then(self.writes)
    }
}

fn absent(key: String) -> Compare {
    Compare::create_revision(key, CompareOp::Equal, 0)
}

fn present(key: String, version: Option<Version>) -> Compare {
    match version {
        Some(Version(revision)) => Compare::mod_revision(key, CompareOp::Equal, revision),
        None => Compare::create_revision(key, CompareOp::Greater, 0),
    }
}

fn collect_reads(responses: Vec<TxnOpResponse>, reads: &mut Vec<Vec<KeyValue>>) {
    for response in responses {
        match response {
            TxnOpResponse::Txn(nested) => collect_reads(nested.op_responses(), reads),
            TxnOpResponse::Get(_) => reads.push(keys_of(response)),
            TxnOpResponse::Put(_) | TxnOpResponse::Delete(_) => {}
        }
    }
}

/// How many appends one of a directory's counter keys stands for: the key's writes times its power of two.
fn counter_value(key: &KeyValue) -> u64 {
    let bit = key.key().last().map_or(0, |letter| u32::from(letter.wrapping_sub(b'a')) % POSITION_BITS);
    (key.version() as u64) << bit
}
