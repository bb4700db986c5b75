//! One-shot watches on etcd, each on a stream of its own.

use etcd_client::{GetOptions, WatchFilterType, WatchOptions, WatchResponse};
use futures::FutureExt;

use super::member::Member;
use super::state::Etcd;
use super::{errors, read};
use crate::base::{Error, ErrorKind, Result};
use crate::store::{Child, Target, Watch, in_order};

impl Etcd {
    pub(super) async fn arm(&self, member: &Member, target: &Target) -> Result<Watch> {
        let (key, options) = match target {
            Target::Node(path) => (self.keys.of(path), WatchOptions::new()),
            Target::Children(dir) => (self.keys.children(dir), WatchOptions::new().with_prefix()),
            Target::Additions(dir) => {
                (self.keys.children(dir), WatchOptions::new().with_prefix().with_filters([WatchFilterType::NoDelete]))
            }
        };
        let prefix = matches!(target, Target::Additions(_)).then_some(key.len());
        let mut stream = member.watch.clone().watch(&*key, Some(options)).await.map_err(|e| member.failed(e))?;
        match stream.message().await.map_err(|error| member.failed(error))? {
            Some(reply) if reply.created() && !reply.canceled() => {
                self.observe(reply.header());
                // An event, a cancellation and a broken stream all complete the watch, so that the caller reads again.
                Ok(async move { added(stream.message().await.ok().flatten(), prefix) }.boxed())
            }
            reply => match reply.as_ref().map_or("the stream ended", |reply| reply.cancel_reason()) {
                // etcd can say "permission denied" to a watch whose token has lapsed. A read of the same keys tells
                // the two apart, and if the read is allowed then only the token was at fault.
                reason if errors::is_about_access(reason) => {
                    let one = GetOptions::new().with_keys_only().with_limit(1);
                    let same_keys = if !matches!(target, Target::Node(_)) { one.with_prefix() } else { one };
                    member.kv.clone().get(key, Some(same_keys)).await.map_err(|error| member.failed(error))?;
                    Err(Error::new(ErrorKind::LoginFailed, format_args!("etcd refused a watch: {reason}")))
                }
                reason => Err(Error::unavailable(format_args!("etcd did not start a watch: {reason}"))),
            },
        }
    }
}

/// The children that a watch's reply shows being created. `prefix` is the length of their keys' prefix, and is `None`
/// unless the watch is for additions.
fn added(reply: Option<WatchResponse>, prefix: Option<usize>) -> Vec<Child> {
    let Some((reply, prefix)) = reply.zip(prefix) else { return Vec::new() };
    let created = reply.events().iter().filter_map(|event| event.kv()).filter(|key| key.version() == 1);
    in_order(created.map(|key| read::child(key, prefix)))
}
