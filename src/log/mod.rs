//! A log: a row of numbered buckets, each a directory of sequential nodes. Only the last bucket is open.
//!
//! Buckets keep every listing small, and every sequence counter far from overflowing, however long the log is.

mod reader;
mod tail;

pub(crate) use self::reader::{BucketPage, Reader, Scan, buckets, logs_in};
pub(crate) use self::tail::{Tail, open_bucket};
use crate::base::Result;
use crate::schema::layout::Bucket;
use crate::store::{Freshness, Op, Store};

/// Deletes the bucket if it is closed and holds neither messages nor locks.
pub(crate) async fn trim(store: &(dyn Store + 'static), bucket: &Bucket) -> Result<()> {
    let log = bucket.queue.log(bucket.place.log);
    let dirs = [bucket.messages.clone(), bucket.locks.clone()];
    let ([Some(head), Some(_)], [messages, locks]) =
        store.view([log.clone(), bucket.messages.clone()], dirs.clone(), Freshness::Monotonic).await?
    else {
        return Ok(());
    };
    if tail::open_bucket(&log, &head)? > bucket.place.bucket && messages.is_empty() && locks.is_empty() {
        // A conflict means that another client has deleted the bucket, or holds a lock in it and will delete it later.
        store.try_commit(&dirs.map(|path| Op::DeleteDir { path, version: None })).await?;
    }
    Ok(())
}
