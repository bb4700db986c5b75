//! Checks that the URLs and the etcd commands in the docs work.

use super::cluster::Cluster;
use crate::config::{Config, Server};

const OPERATIONS: &str = include_str!("../../../docs/operations.md");
const SECURITY: &str = include_str!("../../../docs/security.md");
const CONFIGURATION: &str = include_str!("../../../docs/configuration.md");

fn first_block<'a>(page: &'a str, language: &str) -> &'a str {
    page.split(&format!("```{language}\n")).nth(1).unwrap().split("```").next().unwrap()
}

pub fn way_out_of_the_alarm() -> &'static str {
    first_block(OPERATIONS, "sh")
}

#[test]
fn the_urls_are_valid() {
    for line in [CONFIGURATION, SECURITY].into_iter().flat_map(|page| first_block(page, "text").lines()) {
        Config::parse(line.split(' ').next().unwrap()).unwrap();
    }
}

#[tokio::test]
#[ignore = "starts etcd: run scripts/test"]
async fn the_commands_for_etcd_work() {
    let cluster = Cluster::new(Server::Etcd, 1).start(&[]).await;
    let (mend, admit) = (way_out_of_the_alarm(), first_block(SECURITY, "sh"));
    let script = format!(
        "echo secret > password; etcdctl put any thing\n{mend}{admit}\
         etcdctl user add root:root; etcdctl auth enable; etcdctl --user app:secret put /coordq/key value"
    );
    cluster.shell(&script).await;
}
