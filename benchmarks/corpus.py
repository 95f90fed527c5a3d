"""Records the status, loss and passes of several hundred default fits, to compare two versions.

python -m benchmarks.corpus before.json               # On the older version.
python -m benchmarks.corpus after.json before.json    # Also lists what changed.
"""

import itertools
import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import downslope as ds
from benchmarks.models import CURVES, OTHERS, UNTRACEABLE

ROBUST = {"Huber": ds.Huber(0.1), "absolute": "absolute", "quantile": ds.Quantile(0.8)}
ROBUST["Cauchy"] = lambda p, y: np.log1p(100 * (p - y) ** 2)


def curves():
    for name, curve in (CURVES | OTHERS | {"opaque": UNTRACEABLE}).items():
        if len(curve.truth) > 12:
            continue
        model, first = curve.make(np), next(iter(curve.truth))
        for rows in (25, 400, 30_000, 400_000):
            data = (model, *curve.data(rows))
            yield f"{name}, {rows}", data, {"init": curve.start}
            yield f"{name}, {rows}, no start", data, {}
            if rows < 100_000:
                bounds = {first: (curve.truth[first] * 1.05, None)}
                yield f"{name}, {rows}, bounded", data, {"init": curve.start, "bounds": bounds}
            if rows in (400, 30_000) and name in (*CURVES, "broken stick"):
                for label, loss in ROBUST.items():
                    yield f"{name}, {rows}, {label}", data, {"init": curve.start, "loss": loss}


def linear_models():
    penalties = {"none": None, "L1": ds.L1(0.01, on="w"), "L2": ds.L2(0.01, on="w")}
    for rows, width in ((60, 5), (3000, 40), (300_000, 14)):
        rng = np.random.default_rng(rows)
        X = (rng.normal(size=(rows, width)) + rng.normal(size=(rows, 1))) * 10 ** rng.normal(
            size=width
        )
        score = X / X.std(0) @ rng.normal(0, 0.8 / width**0.5, width)
        noisy, labels = score + rng.standard_t(3, rows), score + rng.logistic(size=rows) > 0
        targets = dict.fromkeys(("squared", "absolute"), noisy)
        targets |= {"logit": labels, "hinge": labels, "log_poisson": rng.poisson(np.exp(score))}
        for (loss, y), (label, penalty) in itertools.product(targets.items(), penalties.items()):
            options = {"init": {"w": np.zeros(width), "b": 0}, "loss": loss, "penalty": penalty}
            yield f"{loss}, {rows} x {width}, {label}", (lambda X, w, b: X @ w + b, X, y), options


def record(arguments, options):
    began = time.process_time()
    try:
        fit = ds.fit(*arguments, **options)
    except ds.FitError as error:
        fit = error.fit
    except ValueError:
        return {"status": "refused", "loss": np.inf, "passes": 0, "seconds": 0}
    seconds = time.process_time() - began
    return {"status": fit.status, "loss": fit.loss, "passes": fit.passes, "seconds": seconds}


def compare(before, after):
    for name, old in before.items():
        new = after[name]
        excess = (new["loss"] - old["loss"]) / abs(old["loss"])
        is_slower = new["passes"] > 1.5 * old["passes"] + 1 and "000" in name
        if new["status"] != old["status"] or abs(excess) > 1e-6 or is_slower:
            print(
                f"{name}: {old['status']} -> {new['status']}, loss {excess:+.1e}, "
                f"passes {old['passes']:.1f} -> {new['passes']:.1f}"
            )
    for key in ("passes", "seconds"):
        ratios = [after[name][key] / old[key] for name, old in before.items() if old[key]]
        print(f"{key}: {np.exp(np.log(ratios).mean()):.2f} times as many, over {len(ratios)} fits")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ds.UnboundedWarning)
    results = {name: record(*job) for name, *job in itertools.chain(curves(), linear_models())}
    Path(sys.argv[1]).write_text(json.dumps(results, indent=1))
    if len(sys.argv) > 2:
        compare(json.loads(Path(sys.argv[2]).read_text()), results)
