//! The time zone of a schedule that is added without one.

use crate::shell::Shell;

on_servers!(the_default_zone_is_utc_but_a_schedule_in_the_local_zone_stays_there);

async fn the_default_zone_is_utc_but_a_schedule_in_the_local_zone_stays_there(shell: Shell) {
    let zone_after = async |arguments: &str| {
        shell.json(&format!("TZ=Asia/Tokyo coordq cron add q {arguments} --json")).await[0]["zone"].clone()
    };
    assert_eq!(zone_after("new @daily").await, "UTC");
    assert_eq!(zone_after("local @daily --zone Asia/Tokyo").await, "Asia/Tokyo");
    assert_eq!(zone_after("local @daily").await, "Asia/Tokyo");
    assert_eq!(zone_after("local @daily --zone UTC").await, "UTC");
    shell.fails("coordq cron add q new @daily --zone ''", 2, "empty").await;
}
