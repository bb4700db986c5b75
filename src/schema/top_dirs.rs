//! Creating a root and its top-level directories.

use super::layout;
use crate::base::Result;
use crate::store::{Freshness, Op, Store};

/// Creates the root and the directories in it, unless they exist.
pub(crate) async fn create_top_dirs(store: &(dyn Store + 'static)) -> Result<()> {
    store.create_root().await?;
    let dirs = [&layout::top_dirs()[..], &layout::common_dirs()].concat();
    let nodes = store.read_all(&dirs, Freshness::Monotonic).await?;
    let creates: Vec<Op> =
        dirs.into_iter().zip(nodes).filter(|(_, node)| node.is_none()).map(|(dir, _)| Op::create_dir(dir)).collect();
    if !creates.is_empty() {
        // A conflict means that another client created the directories first.
        store.try_commit(&creates).await?;
    }
    Ok(())
}
