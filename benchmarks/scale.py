"""Against ourselves: two cores beside one, ten times the file, and a cluster's rounds."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet
lazy import dask.array
lazy from distributed import Client, LocalCluster, wait

import downslope as ds
from benchmarks.harness import Row, timed
from benchmarks.models import CURVES, DECAY

ROWS_IN_FILE, FILES = 31_250_000, 10  # Four columns of doubles: 1 GB each.


def on_two_cores():
    curve = CURVES["ringing"]
    (x, y), model = curve.data(20_000_000), curve.make(np)
    problem = ds.Problem(model, x, y, init=curve.start)
    few = ds.Problem(model, x[:100_000], y[:100_000], init=curve.start)
    whole, small = (
        ds.Adam(1e-3, batch_size=len(x), steps=5),
        ds.Adam(1e-3, epochs=5, sampling="sequential"),
    )
    jobs = {
        "default fit, 20,000,000 rows": lambda threads: problem.fit(threads=threads).params,
        "Adam on whole batches, 20,000,000 rows": lambda threads: (
            problem.fit(whole, threads=threads).params
        ),
        "study of 16 cells": lambda threads: list(
            ds.study(
                few,
                small,
                learning_rates=np.geomspace(1e-5, 1e-3, 8),
                batch_sizes=[8, 32],
                threads=threads,
            ).table["loss"]
        ),
    }
    for job, run in jobs.items():
        two, one = timed(lambda run=run: run(2)), timed(lambda run=run: run(1))
        yield Row(
            f"Two threads: {job}",
            two.best,
            "one thread",
            one.best,
            two.result == one.result,
            target=1.7,
        )


def write_files(folder):
    """Sorted by t across the files. The column `late` is zero in all but the last."""
    rng = np.random.default_rng(0)
    for number in range(FILES):
        t = np.sort(rng.uniform(number, number + 1, ROWS_IN_FILE))
        u, late = rng.normal(size=ROWS_IN_FILE), rng.random(ROWS_IN_FILE) * (number == FILES - 1)
        y = 2.5 * np.exp(-0.6 * t) + 0.3 * u + 0.2 * late + rng.normal(0, 0.1, ROWS_IN_FILE)
        table = pa.table({"t": t, "u": u, "late": late, "y": y})
        parquet.write_table(
            table, folder / f"{number}.parquet", compression="none", use_dictionary=False
        )


def command(*files):
    """Its seconds, its peak of memory that is not mapped from files, and its result."""
    arguments = [
        "-m",
        "downslope",
        "fit",
        *map(os.fspath, files),
        "y ~ a*exp(-k*t) + b*u + c*late",
        "--json",
    ]
    began, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max(
                [peak, *(int(x.split()[1]) * 1024 for x in lines if x.startswith("RssAnon"))]
            )
            time.sleep(0.02)
        return time.perf_counter() - began, peak, json.load(process.stdout)


def larger_than_memory():
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name))
        (seconds, peak, fit), (tenth, _, _) = (
            command(*Path(name).iterdir()),
            command(Path(name) / "0.parquet"),
        )
    truth = {"a": 2.5, "k": 0.6, "b": 0.3, "c": 0.2}
    is_right = all(abs(fit["params"][x] - truth[x]) < 5 * fit["stderr"][x] for x in truth)
    job = f"10 GB of Parquet by the command, in {peak / 1e6:.0f} MB of memory"
    yield Row(job, seconds, "ten times a tenth of it", FILES * tenth, is_right, target=1)


def on_a_cluster(count=40_000_000):
    x, y = DECAY.data(count)
    model, local = DECAY.make(np), ds.Problem(DECAY.make(np), x, y, init=DECAY.start)
    here = timed(lambda: local.fit(threads=1))
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        for rows, partitions in ((count, 8), (8000, 8), (8000, 80)):
            parts = [client.scatter(np.array_split(each[:rows], partitions)) for each in (x, y)]
            arrays = [
                dask.array.concatenate(
                    [dask.array.from_delayed(part, (rows // partitions,), float) for part in each]
                )
                for each in parts
            ]
            wait(parts)
            remote = ds.Problem(model, *arrays, init=DECAY.start)
            there = timed(lambda remote=remote: remote.gradient(DECAY.start))
            plain = ds.Problem(model, x[:rows], y[:rows], init=DECAY.start)
            alone = timed(lambda plain=plain: plain.gradient(DECAY.start))
            same = np.allclose(list(there.result.values()), list(alone.result.values()))
            yield Row(
                f"Two workers: one round, {rows:,} rows in {partitions} partitions",
                there.best,
                "in one process",
                alone.best,
                same,
            )
            if rows == count:
                fit = timed(lambda arrays=arrays: ds.fit(model, *arrays, init=DECAY.start))
                near = all(
                    abs(fit.result.params[x] - value) < 0.05 * here.result.stderr[x]
                    for x, value in here.result.params.items()
                )
                yield Row(
                    f"Two workers: default fit, {rows:,} rows",
                    fit.best,
                    "one thread",
                    here.best,
                    near,
                    fit.first,
                )


def rows():
    yield from on_two_cores()
    yield from on_a_cluster()
    yield from larger_than_memory()
