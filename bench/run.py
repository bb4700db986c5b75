#!/usr/bin/env python3
"""Times coordq on each store and prints the medians. It starts and stops three-node clusters of its own.

    cargo build --release --all-features
    bench/run.py [--runs N] [--stores zk,etcd,memory] [CASE...]

A case is picked by any part of its name. The cases take turns, so that a change in the machine's speed hits all alike.
"""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COORDQ = os.environ.get("COORDQ", str(ROOT / "target/release/coordq"))
# At the least: the timers round each half up to a millisecond.
ADDED_ROUND_TRIP_S = 0.005

# Flags of `coordq bench`.
LIBRARY = {
    "plain": "",
    "features": "--all",
    "payload-0": "--bytes 0",
    "payload-16KiB": "--bytes 16384 --messages 5000",
    "payload-512KiB": "--bytes 524288 --messages 150",
    "backlog-10": "--messages 10",
    "backlog-1000": "--messages 1000",
    "backlog-1000000": "--messages 1000000",
    "consumers-8": "--consumers 8",
    "consumers-50": "--consumers 50",
    "publishers-50": "--publishers 50",
    "queues-500": "--queues 500 --idle 30s",
    "handler-1ms": "--handler 1ms --concurrency 64 --messages 50000",
    "handler-100ms": "--handler 100ms --concurrency 1000 --messages 30000",
}


def lift_budget(url: str) -> None:
    """The largest backlogs are over the default, and these clusters have the heap for them."""
    if not url.startswith("memory"):
        subprocess.run([COORDQ, "--url", url, "config", "max_bytes=none"], check=True, stdout=subprocess.DEVNULL)


def bench(url, flags):
    lift_budget(url)
    process = subprocess.Popen([COORDQ, "--url", url, "--json", "bench", *flags.split()], stdout=subprocess.PIPE)
    report = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"bench {flags} failed")
    return json.loads(report) | {"peak_mib": usage.ru_maxrss // 1024}


def far_away(url):
    scheme, hosts = url.split("://")
    return bench(f"{scheme}://" + ",".join(map(delaying_proxy, hosts.split(","))), "")


def delaying_proxy(server):
    """Gives the address of a proxy that holds back all that passes through it, but not what comes behind."""

    async def relay(reader, writer):
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while chunk := await reader.read(1 << 20):
                loop.call_later(ADDED_ROUND_TRIP_S / 2, lambda late=chunk: writer.is_closing() or writer.write(late))
        loop.call_later(ADDED_ROUND_TRIP_S, writer.close)

    async def serve(requests, to_client):
        replies, to_server = await asyncio.open_connection(*server.split(":"))
        await asyncio.gather(relay(requests, to_server), relay(replies, to_client))

    loop = asyncio.new_event_loop()
    listener = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return "127.0.0.1:%d" % listener.sockets[0].getsockname()[1]


def command_line(url):
    def seconds(line):
        start = time.monotonic()
        ran = subprocess.run(line, shell=True, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if ran.returncode:
            raise SystemExit(f"{line}: {ran.stderr.decode()}")
        return time.monotonic() - start

    def one_shot_ms(line):
        return 1000 * statistics.median(seconds(f"exec {line}") for _ in range(21))

    lines, commands = 200_000, 2000
    env = os.environ | {"COORDQ_URL": f"{url}/cli-{time.time_ns()}", "Q": COORDQ}
    lift_budget(env["COORDQ_URL"])
    with tempfile.TemporaryDirectory() as folder:
        # A line at a time, since a child's peak memory begins at its parent's.
        with Path(folder, "lines").open("w") as file:
            file.writelines("x" * 256 + "\n" for _ in range(lines))
        figures = {
            "publish_small_ms": one_shot_ms("$Q publish small x"),
            "poll_small_ms": one_shot_ms("$Q poll small"),
            "publish_lines_per_s": lines / seconds("$Q publish large --lines < lines"),
            "publish_large_ms": one_shot_ms("$Q publish large x"),
            "poll_large_ms": one_shot_ms("$Q poll large"),
            "export_per_s": lines / seconds("$Q export large exported"),
            "doctor_s": seconds("$Q doctor"),
            "subscribe_per_s": lines / seconds("$Q subscribe large --until-empty > received"),
            "import_per_s": lines / seconds("$Q import copy exported"),
            "destroy_s": seconds("$Q destroy copy --force"),
        }
        for slots in (1, 4, 16):
            seconds(f"seq {commands} | $Q publish small --lines")
            work = seconds(f"$Q work small --count {commands} --concurrency {slots} -- true")
            figures[f"work_{slots}_of_xargs"] = seconds(f"seq {commands} | xargs -n1 -P{slots} true") / work
        return figures


@contextlib.contextmanager
def cluster(store):
    if store == "memory":
        yield "memory://"
        return
    with tempfile.TemporaryDirectory() as folder:
        script, env = ROOT / "scripts/dev-cluster", os.environ | {"COORDQ_CLUSTER_DIR": folder}
        try:
            yield subprocess.check_output([script, "start", store], env=env, text=True).strip()
        finally:
            subprocess.run([script, "stop", store], env=env)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--stores", default="zk,etcd,memory")
    parser.add_argument("cases", nargs="*", default=[""])
    args = parser.parse_args()
    for store in args.stores.split(","):
        cases = {name: lambda url, flags=flags: bench(url, flags) for name, flags in LIBRARY.items()}
        if store != "memory":
            cases |= {"far-away": far_away, "command-line": command_line}
        runs = {name: [] for name in cases if any(part in name for part in args.cases)}
        with contextlib.ExitStack() as running:
            url = None
            for name in list(runs) * args.runs:
                # etcd slows down as its history grows, and ZooKeeper speeds up as its JVM warms.
                if url is None or store == "etcd":
                    running.close()
                    url = running.enter_context(cluster(store))
                    if store == "zk":
                        bench(url, "--messages 200000")
                runs[name].append(cases[name](url))
        for name, reports in runs.items():
            medians = {figure: statistics.median(report[figure] for report in reports) for figure in reports[0]}
            print(store, name, *(f"{figure}={float(f'{value:.3g}'):g}" for figure, value in medians.items()), flush=True)


if __name__ == "__main__":
    main()
