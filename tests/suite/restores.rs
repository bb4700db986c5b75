//! Restores at chosen instants, which only the memory store can arrange. Real servers are restored in `proof::clusters`.

use std::sync::atomic::Ordering::SeqCst;

use futures::FutureExt;

use super::site::{Kind, Rig, Site, close, counts, drain, next, publish_numbers};
use crate::ErrorKind;
use crate::store::memory::MemoryServer;
use crate::sync::Lock;

/// Returns the function that restores the backup, and breaks a client's connection as a restart of the servers would.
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
    assert_eq!(counts(&queue).await, (0, 1, 0));
    held.ack().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_repair_that_spans_a_restore_leaves_true_counts() {
    for reads_before_restore in 1.. {
        let site = Site::new(Kind::Memory).await;
        let (queue, rig) = (site.queue().await, site.rig("").await);
        publish_numbers(&queue, 0..3).await;
        close(&queue).await;
        let restore = back_up(&site);
        let queue = site.queue().await;
        drain(&queue).await;
        close(&queue).await;

        let mut repair = std::pin::pin!(rig.client.repair());
        while rig.faults.reads.load(SeqCst) < reads_before_restore {
            if repair.as_mut().now_or_never().is_some() {
                assert!(reads_before_restore > 10);
                return;
            }
            tokio::task::yield_now().await;
        }
        restore(&rig);
        rig.heal();
        if let Err(error) = repair.await {
            assert_eq!(error.kind(), ErrorKind::Unavailable);
        }
        let queue = site.queue().await;
        assert_eq!(counts(&queue).await, (3, 0, 0), "after {reads_before_restore} reads");
        assert_eq!(drain(&queue).await, ["0", "1", "2"]);
    }
}
