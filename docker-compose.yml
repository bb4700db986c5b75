# Three nodes each of ZooKeeper and etcd for development, reachable from this machine only.
#
#   docker compose up --wait zk1 zk2 zk3         zk://127.0.0.1:2181,127.0.0.1:2182,127.0.0.1:2183
#   docker compose up --wait etcd1 etcd2 etcd3   etcd://127.0.0.1:2379,127.0.0.1:22379,127.0.0.1:32379

x-zookeeper: &zookeeper
  image: zookeeper:3.8
  healthcheck:
    test: ["CMD-SHELL", "zkServer.sh status | grep -q Mode"]
    interval: 5s
    timeout: 10s
    retries: 12

x-zookeeper-settings: &zookeeper-settings
  ZOO_SERVERS: server.1=zk1:2888:3888;2181 server.2=zk2:2888:3888;2181 server.3=zk3:2888:3888;2181
  ZOO_ADMINSERVER_ENABLED: "false"
  # Without this, logs and snapshots pile up for ever.
  ZOO_AUTOPURGE_PURGEINTERVAL: "1"
  ZOO_AUTOPURGE_SNAPRETAINCOUNT: "3"
  # Every client on the host comes from one address.
  ZOO_MAX_CLIENT_CNXNS: "1000"

x-etcd: &etcd
  image: quay.io/coreos/etcd:v3.5.16
  healthcheck:
    test: ["CMD", "etcdctl", "endpoint", "health"]
    interval: 5s
    timeout: 10s
    retries: 12

x-etcd-settings: &etcd-settings
  ETCD_DATA_DIR: /data
  ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
  ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
  ETCD_INITIAL_CLUSTER: etcd1=http://etcd1:2380,etcd2=http://etcd2:2380,etcd3=http://etcd3:2380
  # Without this, the history of finished messages fills the store.
  ETCD_AUTO_COMPACTION_MODE: periodic
  ETCD_AUTO_COMPACTION_RETENTION: 5m
  # A member keeps its log in memory until the next snapshot. With frequent ones, clients seldom have to hasten it.
  ETCD_SNAPSHOT_COUNT: "5000"

services:
  zk1:
    <<: *zookeeper
    environment:
      <<: *zookeeper-settings
      ZOO_MY_ID: "1"
    ports: ["127.0.0.1:2181:2181"]
    volumes: ["zk1-data:/data", "zk1-log:/datalog"]

  zk2:
    <<: *zookeeper
    environment:
      <<: *zookeeper-settings
      ZOO_MY_ID: "2"
    ports: ["127.0.0.1:2182:2181"]
    volumes: ["zk2-data:/data", "zk2-log:/datalog"]

  zk3:
    <<: *zookeeper
    environment:
      <<: *zookeeper-settings
      ZOO_MY_ID: "3"
    ports: ["127.0.0.1:2183:2181"]
    volumes: ["zk3-data:/data", "zk3-log:/datalog"]

  etcd1:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd1
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd1:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd1:2380
    ports: ["127.0.0.1:2379:2379"]
    volumes: ["etcd1-data:/data"]

  etcd2:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd2
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd2:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd2:2380
    ports: ["127.0.0.1:22379:2379"]
    volumes: ["etcd2-data:/data"]

  etcd3:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd3
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd3:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd3:2380
    ports: ["127.0.0.1:32379:2379"]
    volumes: ["etcd3-data:/data"]

volumes:
  zk1-data:
  zk1-log:
  zk2-data:
  zk2-log:
  zk3-data:
  zk3-log:
  etcd1-data:
  etcd2-data:
  etcd3-data:
