"""Feeds both of kazoo's queues under a path, and holds the lock of one item until the file `release` appears."""

import os
import sys
import time

from kazoo.client import KazooClient

client = KazooClient(sys.argv[1])
client.start()
plain, locking = client.Queue(sys.argv[2] + "/plain"), client.LockingQueue(sys.argv[2] + "/locking")
for payload, priority in [(b"low", 900), (b"usual", 100), (b"", 100), (b"high", 1)]:
    plain.put(payload, priority)
locking.put_all([b"held", b"free"])
print("has", locking.get().decode(), flush=True)
while not os.path.exists("release"):
    time.sleep(0.02)
locking.release()
for number in range(50):
    locking.put(b"%d" % number)
client.stop()
