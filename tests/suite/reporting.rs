//! What the library tells its user when something is wrong.

use std::error::Error as _;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::common::eventually;
use super::site::{Kind, Site, next, text};
use crate::base::MutexExt;
use crate::{Client, ErrorKind, Space};

/// A `tracing` layer that collects the text of warnings.
#[derive(Clone, Default)]
pub struct Warnings(Arc<Mutex<Vec<String>>>);

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| line += &format!("{value:?} "));
        self.0.locked().extend((*event.metadata().level() == Level::WARN).then_some(line));
    }
}

impl Warnings {
    /// Collects the warnings of this thread, until the guard that is returned with the collector is dropped.
    pub fn listen() -> (Self, impl Sized) {
        let warnings = Self::default();
        let listening = tracing::subscriber::set_default(tracing_subscriber::registry().with(warnings.clone()));
        // With only one subscriber, `tracing` would disable an event everywhere if another test's thread reached it first.
        (warnings, (listening, tracing::Dispatch::new(tracing_subscriber::registry())))
    }

    pub fn count(&self, words: &str) -> usize {
        self.0.locked().iter().filter(|line| line.contains(words)).count()
    }
}

#[tokio::test(start_paused = true)]
async fn a_duty_that_keeps_failing_warns_once() {
    let (warnings, _listening) = Warnings::listen();
    let site = Site::new(Kind::Memory).await;
    let (queue, rig) = (site.queue().await, site.rig("").await);
    *rig.faults.space.locked() = Some(Space::known(95, 100));
    let mut deliveries = rig.queue().subscribe().await.unwrap();
    queue.publish("due").delay(Duration::from_millis(10)).await.unwrap();
    queue.publish("keyed").key("k").await.unwrap();

    let duties = ["cannot make due messages ready", "cannot let waiting messages move on; trying again"];
    eventually("both duties have warned", async || duties.iter().all(|duty| warnings.count(duty) > 0)).await;
    tokio::time::sleep(Duration::from_secs(60)).await;
    for duty in duties {
        assert_eq!(warnings.count(duty), 1, "{duty}");
    }

    *rig.faults.space.locked() = None;
    let mut payloads = [text(next(&mut deliveries).await.payload()), text(next(&mut deliveries).await.payload())];
    payloads.sort();
    assert_eq!(payloads, ["due", "keyed"]);
}

#[tokio::test]
async fn an_error_has_its_cause_as_its_source() {
    let queue = Client::connect("memory://").await.unwrap().queue("q").unwrap();
    let error = queue.publish(&std::collections::BTreeMap::from([((1, 2), 3)])).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Encode);
    assert!(error.source().unwrap().is::<serde_json::Error>());
}

#[cfg(feature = "zookeeper")]
#[tokio::test]
async fn a_refused_connection_has_the_io_error_as_its_source() {
    // The socket is bound and does not listen, so the port refuses connections and no other test can take it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let error = Client::connect(format!("zk://{}", socket.local_addr().unwrap())).await.unwrap_err();
    let cause = error.source().unwrap().downcast_ref::<std::io::Error>().unwrap();
    assert_eq!(cause.kind(), std::io::ErrorKind::ConnectionRefused);
}
