//! Restoring a backup at a chosen instant, which only the memory store allows. `proof::clusters` restores real servers.

use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::SeqCst;

use futures::FutureExt;

use super::common::Counts;
use super::site::{Kind, Rig, Site, close, drain, next};
use crate::ErrorKind;
use crate::base::MutexExt;
use crate::store::memory::MemoryServer;

/// Takes a backup, and returns a function that restores it. That function also cuts the connection of the given client,
/// as a restart of the servers would.
fn back_up(site: &Site) -> impl FnOnce(&Rig) + use<> {
    let server = MemoryServer::named(Some(&format!("/{}", site.root)));
    let backup = server.locked().tree.clone();
    move |rig| {
        rig.cut();
        server.locked().tree = backup;
    }
}

#[tokio::test(start_paused = true)]
async fn an_ack_whose_claim_was_undone_leaves_the_message_to_its_new_holder() {
    let site = Site::new(Kind::Memory).await;
    let rig = site.rig("").await;
    let mut subscription = rig.queue().subscribe().await.unwrap();
    rig.queue().publish("work").await.unwrap();
    let restore = back_up(&site);
    let undone = next(&mut subscription).await;
    restore(&rig);

    let queue = site.queue().await;
    let held = queue.poll().await.unwrap().unwrap();
    rig.heal();
    assert_eq!(undone.ack().await.unwrap_err().kind(), ErrorKind::ClaimLost);
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 1, completed: 0 });
    held.ack().await.unwrap();
}

/// Polls `work` until the client has made `reads` reads in all. Returns `false` if the work ends before that.
async fn run_until_read(reads: usize, rig: &Rig, mut work: Pin<&mut impl Future>) -> bool {
    while rig.faults.reads.load(SeqCst) < reads {
        if work.as_mut().now_or_never().is_some() {
            return false;
        }
        tokio::task::yield_now().await;
    }
    true
}

/// Completes some messages during a repair, and later in the same repair restores a backup that has them. Returns `false`
/// if the repair ended before the restore.
async fn repair_across_a_restore(reads_before_drain: usize, reads_before_restore: usize) -> bool {
    let site = Site::new(Kind::Memory).await;
    let (queue, rig) = (site.queue().await, site.rig("").await);
    // The payloads are large enough to be stored as bodies, apart from their messages.
    let payloads = ["a", "b", "c"].map(|letter| letter.repeat(2000));
    queue.publish_all(&payloads).await.all().unwrap();
    close(&queue).await;
    let restore = back_up(&site);

    let mut repair = pin!(rig.client.repair());
    if !run_until_read(reads_before_drain, &rig, repair.as_mut()).await {
        return false;
    }
    let queue = site.queue().await;
    drain(&queue).await;
    close(&queue).await;
    if !run_until_read(reads_before_restore, &rig, repair.as_mut()).await {
        return false;
    }
    restore(&rig);
    rig.heal();

    let case = format!("drained after {reads_before_drain} reads, and restored after {reads_before_restore}");
    assert_eq!(repair.await.unwrap(), [], "{case}");
    let queue = site.queue().await;
    assert_eq!(Counts::of(&queue).await, Counts { ready: 3, running: 0, completed: 0 }, "{case}");
    assert!(drain(&queue).await == payloads, "{case}");
    true
}

#[tokio::test(start_paused = true)]
async fn a_repair_that_spans_a_restore_keeps_the_payloads_and_the_counts() {
    const STEP: usize = 3;
    let mut cases = 0;
    for reads_before_drain in (0..60).step_by(STEP) {
        let mut reads_before_restore = reads_before_drain;
        while repair_across_a_restore(reads_before_drain, reads_before_restore).await {
            reads_before_restore += STEP;
            cases += 1;
        }
    }
    assert!(cases > 50, "{cases}");
}
