//! Transactions and snapshots as ZooKeeper's multi requests.

use zookeeper_client as zk;

use super::access::Access;
use super::reach::Reach;
use crate::store::path::Path;
use crate::store::txn::{CommitError, Committed, Op};
use crate::store::{Child, Node, Snapshot, Version, appended_number, in_order};

/// The version before -1. Versions wrap around, and a check for version -1 matches any version. So an update of a node at
/// this version writes twice, to skip -1.
const BEFORE_WILDCARD: Version = Version(-2);

pub(super) fn next_version(version: Version) -> Option<Version> {
    (version != BEFORE_WILDCARD).then(|| Version((version.0 as i32).wrapping_add(1).into()))
}

pub(super) async fn write(reach: &Reach<'_>, access: &Access, ops: &[Op]) -> Result<Committed, CommitError> {
    let mut multi = reach.client.new_multi_writer();
    for op in ops {
        add(&mut multi, reach, access, op).map_err(|error| CommitError::NotApplied(access.translate(error)))?;
    }
    let mut results = multi.commit().await.map_err(|error| classify(access, error))?.into_iter();
    let mut committed = Committed::new(0, Version(0));
    for op in ops.iter().filter(|op| requests(op) > 0) {
        match (op, results.nth(requests(op) - 1)) {
            (Op::Update { .. }, Some(zk::MultiWriteResult::SetData { stat })) => {
                // A create's stat is not valid inside a multi before 3.8.2, so the zxid comes from here.
                committed.number = stat.mzxid as u64;
                committed.updated.push(Version(stat.version.into()));
            }
            (Op::Append { dir, .. }, Some(zk::MultiWriteResult::Create { path, .. })) => {
                committed.record_appended(dir, appended_number(&path) + 1);
            }
            _ => {}
        }
    }
    Ok(committed)
}

/// How many operations `op` takes in a multi.
fn requests(op: &Op) -> usize {
    match op {
        Op::CreateRun { paths, .. } => paths.len(),
        Op::Vouch { .. } => 0,
        Op::Absent { .. } => 2,
        Op::Update { version: Some(BEFORE_WILDCARD), .. } => 2,
        _ => 1,
    }
}

fn add(multi: &mut zk::MultiWriter<'_>, reach: &Reach<'_>, access: &Access, op: &Op) -> Result<(), zk::Error> {
    let expected = |version: &Option<Version>| version.map(|Version(version)| version as i32);
    let (path, persistent) = (&*reach.wire(op.path()), access.create(zk::CreateMode::Persistent));
    match op {
        Op::WriteOwned { data, is_new: false, .. } => multi.add_set_data(path, data, None),
        Op::Create { data, .. } | Op::WriteOwned { data, .. } => multi.add_create(path, data, &persistent),
        Op::CreateRun { paths, data } => {
            paths.iter().try_for_each(|path| multi.add_create(&reach.wire(path), data, &persistent))
        }
        Op::Append { label, data, .. } => multi.add_create(
            &[path, "/", label, "."].concat(),
            data,
            &access.create(zk::CreateMode::PersistentSequential),
        ),
        Op::Ephemeral { .. } => multi.add_create(path, &[], &access.create(zk::CreateMode::Ephemeral)),
        Op::Update { data, version, .. } => {
            multi.add_set_data(path, data, expected(version))?;
            (1..requests(op)).try_for_each(|_| multi.add_set_data(path, data, None))
        }
        Op::Delete { version, .. } | Op::DeleteDir { version, .. } => multi.add_delete(path, expected(version)),
        Op::DeleteOwned { .. } => multi.add_delete(path, None),
        Op::Check { version, .. } => multi.add_check_version(path, expected(version).unwrap_or(-1)),
        Op::Vouch { .. } => Ok(()),
        Op::Absent { .. } => {
            multi.add_create(path, &[], &persistent)?;
            multi.add_delete(path, None)
        }
    }
}

fn classify(access: &Access, error: zk::MultiWriteError) -> CommitError {
    use zk::Error::{BadVersion, NoNode, NodeExists, NotEmpty};
    use zk::MultiWriteError::{OperationFailed, RequestFailed};
    match error {
        OperationFailed { source: NoNode | NodeExists | BadVersion | NotEmpty, .. } => CommitError::Conflict,
        OperationFailed { source, .. } => CommitError::NotApplied(access.translate(source)),
        RequestFailed { source: zk::Error::NoAuth } => CommitError::NotApplied(access.translate(zk::Error::NoAuth)),
        RequestFailed { source } => CommitError::Unknown(access.translate(source)),
    }
}

pub(super) async fn read(reach: &Reach<'_>, nodes: &[Path], dirs: &[Path]) -> Result<Snapshot, zk::Error> {
    let mut multi = reach.client.new_multi_reader();
    nodes.iter().try_for_each(|path| multi.add_get_data(&reach.wire(path)))?;
    dirs.iter().try_for_each(|path| multi.add_get_children(&reach.wire(path)))?;
    let mut snapshot = Snapshot::default();
    for result in multi.commit().await? {
        match result {
            zk::MultiReadResult::Data { data, stat } => {
                let (version, commit) = (Version(stat.version.into()), stat.mzxid as u64);
                snapshot.nodes.push(Some(Node { data: data.into(), version, commit }));
            }
            zk::MultiReadResult::Children { children } => {
                let children = children.into_iter().map(|name| Child { order: appended_number(&name), name });
                snapshot.dirs.push(in_order(children));
            }
            zk::MultiReadResult::Error { err: zk::Error::NoNode } if snapshot.nodes.len() < nodes.len() => {
                snapshot.nodes.push(None);
            }
            zk::MultiReadResult::Error { err: zk::Error::NoNode } => snapshot.dirs.push(Vec::new()),
            zk::MultiReadResult::Error { err } => return Err(err),
            other => return Err(zk::Error::UnexpectedError(format!("unexpected reply to a read: {other:?}"))),
        }
    }
    Ok(snapshot)
}

pub(super) async fn count(client: &zk::Client, dirs: &[Path]) -> Result<Vec<usize>, zk::Error> {
    let mut multi = client.new_multi_reader();
    dirs.iter().try_for_each(|dir| multi.add_get_data(dir.as_str()))?;
    let count = |result| match result {
        zk::MultiReadResult::Data { stat, .. } => Ok(stat.num_children as usize),
        zk::MultiReadResult::Error { err } if err != zk::Error::NoNode => Err(err),
        _ => Ok(0),
    };
    multi.commit().await?.into_iter().map(count).collect()
}

/// Sends a transaction that changes nothing, but that a quorum must still log. The transaction is sent even if the future
/// is dropped.
pub(super) fn write_nothing(client: &zk::Client) -> impl Future<Output = Result<(), zk::Error>> {
    use zk::MultiWriteError::{OperationFailed, RequestFailed};
    let mut multi = client.new_multi_writer();
    let sent = multi.add_check_version("/", -1).map(|()| multi.commit());
    async {
        match sent?.await {
            Ok(_) | Err(OperationFailed { source: zk::Error::NoNode | zk::Error::NoAuth, .. }) => Ok(()),
            Err(OperationFailed { source, .. } | RequestFailed { source }) => Err(source),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_wraps_and_never_rests_on_the_wildcard() {
        let update = |version| Op::Update { path: Path::root(), data: "".into(), version: Some(Version(version)) };
        assert_eq!(next_version(Version(i32::MAX.into())), Some(Version(i32::MIN.into())));
        assert_eq!((requests(&update(-3)), requests(&update(-2)), next_version(Version(-2))), (1, 2, None));
    }
}
