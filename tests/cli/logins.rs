//! Logins: where a password can come from, and what the commands do under a login.
//! Most of these tests use ZooKeeper, whose digest scheme needs no setting on the server.

use crate::shell::Shell;

#[tokio::test]
#[ignore = "needs ZooKeeper: run scripts/test"]
async fn a_password_comes_from_the_url_a_file_or_the_environment_and_is_never_shown() {
    let shell = Shell::on("zk");
    shell.write("password", "\u{feff}hunter2 é\r\n\r\n");
    shell.ok("COORDQ_USER=me COORDQ_PASSWORD='hunter2 é' coordq publish q hello").await;
    for line in [
        "COORDQ_USER=me COORDQ_PASSWORD_FILE=password coordq",
        r#"coordq --url "zk://me@${COORDQ_URL#zk://}?password_file=password""#,
        r#"COORDQ_USER=other COORDQ_PASSWORD=wrong coordq --url "zk://me:hunter2%20%C3%A9@${COORDQ_URL#zk://}""#,
    ] {
        let ran = shell.run(&format!("COORDQ_LOG=coordq=trace {line} ls q")).await;
        assert!(ran.stdout.contains("hello"), "{line}: {ran:?}");
        assert!(!ran.stderr.contains("hunter2"), "{line}: {ran:?}");
    }
    shell.fails("coordq ls q", 1, "denies a client with no login").await;
    shell.fails("COORDQ_USER=me COORDQ_PASSWORD=wrong coordq ls q", 1, "the password is wrong").await;
    shell.fails("COORDQ_USER=me coordq ls q", 2, "no password").await;
    shell.fails("COORDQ_PASSWORD=x coordq ls q", 2, "no user").await;
    shell.fails("COORDQ_USER=me COORDQ_PASSWORD_FILE=missing coordq ls q", 2, "No such file").await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper: run scripts/test"]
async fn moving_in_with_a_login_leaves_the_lock_root_to_the_old_consumers() {
    let (shell, old_clients) = (Shell::on("zk"), Shell::on("zk"));
    let chroot = format!("/{}", crate::common::fresh_root());
    let set = |key: &str| format!(r#"echo '{{"set": {{"{chroot}/{key}": "x"}}}}' | coordq transact"#);
    old_clients.ok(&set("_zkqueues/mail/message0000000000")).await;
    let import = format!("COORDQ_USER=me COORDQ_PASSWORD=secret coordq import q --from zk-gem {chroot}/_zkqueues/mail");
    assert_eq!(shell.ok(&import).await, "moved 1, left 0\n");
    old_clients.ok(&format!(r#"echo '{{"check": {{"{chroot}/_zklocking": null}}}}' | coordq transact"#)).await;
    old_clients.ok(&set("_zklocking/lock/ex0000000000")).await;
}

#[tokio::test]
#[ignore = "starts etcd: run scripts/test"]
async fn the_doctor_says_whether_the_user_may_compact() {
    let script = format!(
        r#"set -e
        cluster='{}/scripts/dev-cluster'
        export COORDQ_CLUSTER_DIR=$PWD COORDQ_SERVER_OPTIONS=--bcrypt-cost=4
        trap '"$cluster" stop etcd' EXIT
        url=$("$cluster" start etcd 1)
        export ETCDCTL_ENDPOINTS=${{url#etcd://}}
        etcdctl put any thing; etcdctl user add root:root; etcdctl user add app:secret; etcdctl role add app
        etcdctl role grant-permission app --prefix readwrite /coordq/; etcdctl user grant-role app app
        etcdctl auth enable
        coordq --url "etcd://app:secret@$ETCDCTL_ENDPOINTS?compact=1h" doctor || true
        etcdctl --user app:secret compact 2 || echo "the user was refused""#,
        env!("CARGO_MANIFEST_DIR")
    );
    let said = Shell::with_url("memory://").ok(&script).await;
    // Older servers let any user compact.
    let is_refused = said.contains("the user was refused");
    assert_eq!(said.contains("problem  compaction compact= does nothing"), is_refused, "{said}");
    assert!(said.contains(if is_refused { "never been compacted" } else { "not been compacted yet" }), "{said}");
}
