"""Linear models beside scikit-learn's solvers, and beside reading X."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse
import scipy.special
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import (
    Lasso,
    LassoCV,
    LogisticRegression,
    LogisticRegressionCV,
    Ridge,
    SGDClassifier,
    SGDRegressor,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import downslope as ds
from benchmarks.harness import Row, race, timed

SECONDS = 0.4  # Of repeats. Calls that take five times as long are timed once.


def dense(rows, columns, classes=2, raw=False):
    """Correlated columns, labels drawn from a linear model, and a noisy numeric target."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    X += rng.standard_normal((rows, 1))
    X /= 2**0.5
    scores = X @ rng.standard_normal((columns, classes)) / columns**0.5
    labels = (scores + rng.gumbel(size=scores.shape)).argmax(1)
    if raw:
        X *= np.logspace(-2, 3, columns)
        X += np.linspace(0, 100, columns)
    return X, labels, scores[:, 0] + rng.standard_normal(rows)


def sparse(rows, columns, entries=30):
    """Columns whose frequencies follow Zipf's law, as words do."""
    rng = np.random.default_rng(0)
    ranks = ((columns + 1.0) ** rng.random(rows * entries)).astype(np.int32) - 1
    starts = np.arange(0, len(ranks) + 1, entries, dtype=np.int32)
    parts = np.ones(len(ranks)), rng.permutation(columns).astype(np.int32)[ranks], starts
    X = scipy.sparse.csr_array(parts, (rows, columns))
    X.sum_duplicates()
    scores = X @ rng.normal(0, 0.4, columns)
    return X, (scores - scores.mean() + rng.logistic(size=rows) > 0).astype(int)


def class_objective(X, labels, alpha=0.0):
    """In float64, from the coefficients, so that every library is judged alike."""

    def objective(model):
        data = model[0].transform(X) if isinstance(model, Pipeline) else X
        data = data if scipy.sparse.issparse(data) else np.asarray(data)
        model = model[-1] if isinstance(model, Pipeline) else model
        w = np.atleast_2d(model.coef_).astype(float)
        scores = data @ w.T + model.intercept_
        scores = np.hstack([np.zeros_like(scores), scores]) if len(w) == 1 else scores
        chosen = scipy.special.log_softmax(scores, axis=1)[np.arange(len(labels)), labels]
        return alpha / 2 * np.sum(w**2) - chosen.mean()

    return objective


def logistic(job, X, labels, peers, target=2):
    known = {
        "lbfgs": lambda: LogisticRegression(alpha=0),
        "scaler + lbfgs": lambda: make_pipeline(StandardScaler(), LogisticRegression(alpha=0)),
        "newton-cholesky": lambda: LogisticRegression(alpha=0, solver="newton-cholesky"),
    }
    runs = {name: lambda make=known[name]: make().fit(X, labels) for name in peers}
    ours = ds.LinearClassifier(alpha=0)
    loss = class_objective(X, labels)
    return race(job, lambda: ours.fit(X, labels), runs, loss, 1e-5, target, SECONDS)


def dense_fits():
    X, labels, y = dense(2_000_000, 20, raw=True)
    peers = ["scaler + lbfgs", "newton-cholesky"]
    yield logistic("Logistic, 2M x 20, unscaled", X, labels, peers, target=8)
    yield race(
        "Least squares, 2M x 20",
        lambda: ds.LinearRegressor().fit(X, y),
        {"Ridge": lambda: Ridge(1e-9).fit(X, y)},
        lambda model: np.mean((model.predict(X) - y) ** 2),
        target=2,
        seconds=SECONDS,
    )
    X, labels, _ = dense(2_000_000, 20)
    peers = ["lbfgs", "newton-cholesky"]
    yield logistic("Logistic, 2M x 20, standardised", X, labels, peers, target=4)
    X, labels = X[:1_000_000], labels[:1_000_000]
    forms = {
        "float32": np.float32,
        "integers": lambda X: np.rint(4 * X).astype(np.int32),
        "Fortran order": np.asfortranarray,
        "pandas": pd.DataFrame,
        "Polars": pl.DataFrame,
    }
    for name, form in forms.items():
        yield logistic(f"Logistic, 1M x 20, {name}", form(X), labels, ["lbfgs"])
    small = [(100, 2), (1000, 10), (1000, 50), (10_000, 20), (5000, 100)]
    for rows, columns in [*small, (1_000_000, 2), (500_000, 200), (100_000, 1000)]:
        X, labels, _ = dense(rows, columns)
        usable = peers if columns < 100 else ["lbfgs"]
        yield logistic(f"Logistic, {rows:,} x {columns:,}", X, labels, usable)
    for rows, classes in [(2000, 5), (300_000, 10), (50_000, 100)]:
        X, labels, _ = dense(rows, 20, classes)
        yield logistic(f"Softmax, {rows:,} x 20, {classes} classes", X, labels, ["lbfgs"])


def gradients():
    """Beside the limit: one dot product of X with itself."""
    for columns in (20, 200):
        X, _, y = dense(20_000_000 // columns, columns)
        point = {"w": np.ones(columns), "b": 0.0}
        problem = ds.Problem(lambda X, w, b: X @ w + b, X, y, init=point, engine="native")
        ours = timed(lambda problem=problem, point=point: problem.gradient(point), SECONDS)
        reading = timed(lambda X=X: np.vdot(X, X), SECONDS)
        same = np.allclose(ours.result["w"], 2 * (X.sum(1) - y) @ X / len(y))
        job = f"Gradient, {len(X):,} x {columns}"
        yield Row(job, ours.best, "reading the data once", reading.best, same, ours.first, 0.5)


def many_levels(rows=1_000_000, levels=5000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=rows), "shop": rng.integers(levels, size=rows)})
    frame["y"] = frame["x"] + rng.normal(size=levels)[frame["shop"]] + rng.normal(size=rows)
    encoder = make_column_transformer((OneHotEncoder(), ["shop"]), ("passthrough", ["x"]))
    peer, columns = make_pipeline(encoder, Ridge(1e-9)), frame[["x", "shop"]]
    yield race(
        f"Formula with {levels:,} levels, {rows:,} rows",
        lambda: ds.fit("y ~ linear(x, cat(shop))", frame),
        {"one-hot + Ridge": lambda: peer.fit(columns, frame["y"])},
        lambda model: np.mean((model.predict(columns) - frame["y"]) ** 2),
        target=2,
        seconds=SECONDS,
    )


def sparse_fit(rows, columns, target):
    """Of scikit-learn's solvers, lbfgs, saga and liblinear all take longer to get as near."""
    X, labels = sparse(rows, columns)
    job, loss = f"Sparse logistic, {rows:,} x {columns:,}", class_objective(X, labels, 1 / rows)
    ours = timed(lambda: ds.LinearClassifier(alpha=1 / rows).fit(X, labels))
    peer = LogisticRegression(solver="newton-cg", tol=3e-4)  # It stops within about 1e-3.
    used = X[:, np.unique(X.indices)]  # Empty columns would only slow it down.
    theirs = timed(lambda: peer.fit(used, labels), 0)
    as_good = loss(ours.result) <= class_objective(used, labels, 1 / rows)(peer) * (1 + 1e-4)
    yield Row(job, ours.best, "newton-cg", theirs.best, as_good, ours.first, target)


def sparse_fits():
    yield from sparse_fit(500_000, 1_000_000, 3)
    yield from sparse_fit(200_000, 10_000_000, 2)


def streams():
    for name, (X, labels, *_) in {"20": dense(20_000, 20), "1M": sparse(20_000, 10**6)}.items():
        chunks = [(X[i : i + 100], labels[i : i + 100]) for i in range(0, len(labels), 100)]

        def through(model, chunks=chunks):
            for chunk in chunks:
                model.partial_fit(*chunk, classes=[0, 1])
            return model

        yield race(
            f"partial_fit, 200 chunks of 100 x {name}",
            lambda through=through: through(ds.LinearClassifier(alpha=1e-4)),
            {"SGDClassifier": lambda through=through: through(SGDClassifier("log_loss"))},
            class_objective(X, labels, 1e-4),
            target=2,
            seconds=SECONDS,
        )


def penalty_paths():
    """Both sides try the same penalties on the same five folds."""
    for rows, columns, target in [(400, 10, 1), (100, 1000, 1), (100_000, 20, 2)]:
        X, _, y = dense(rows, columns)
        yield race(
            f"Lasso path with cross-validation, {rows:,} x {columns:,}",
            lambda X=X, y=y: ds.LinearRegressorCV(l1_ratio=1).fit(X, y),
            {"LassoCV": lambda X=X, y=y: LassoCV().fit(X, y)},
            lambda model: model.mse_path_.mean(1).min(),
            tolerance=1e-3,
            target=target,
            seconds=SECONDS,
        )
    for rows, columns, target in [(400, 10, 1), (2000, 100, 1), (100_000, 20, 2)]:
        (X, labels, _), alphas = dense(rows, columns), np.geomspace(1, 1e-6, 10)
        training_rows = 0.8 * rows  # scikit-learn's alpha goes with the summed loss.
        peer = LogisticRegressionCV(alphas=alphas * training_rows, scoring="neg_log_loss")
        ours = ds.LinearClassifierCV(alphas=alphas)
        mine, theirs = (
            timed(lambda m=m, X=X, y=labels: m.fit(X, y), SECONDS) for m in (ours, peer)
        )
        same = ours.scores_.mean(1).max() >= peer.scores_.mean(0).max() - 1e-4
        job = f"Logistic path with cross-validation, {rows:,} x {columns:,}"
        yield Row(job, mine.best, "LogisticRegressionCV", theirs.best, same, mine.first, target)


def lasso():
    """Coordinate descent is at its best on independent columns, and slow on correlated ones."""
    for rows, columns, kind in [(1000, 50, "independent"), (1000, 50, ""), (100_000, 100, "")]:
        X, _, y = dense(rows, columns)
        X = np.random.default_rng(0).standard_normal(X.shape) if kind else X
        yield race(
            f"Lasso, {rows:,} x {columns:,} {kind}".strip(),
            lambda X=X, y=y: ds.LinearRegressor(alpha=0.01, l1_ratio=1).fit(X, y),
            {"Lasso": lambda X=X, y=y: Lasso(0.01).fit(X, y)},
            lambda m, X=X, y=y: np.mean((m.predict(X) - y) ** 2) / 2 + 0.01 * abs(m.coef_).sum(),
            tolerance=1e-4,
            target=2,
            seconds=SECONDS,
        )


def predictions():
    X, labels, _ = dense(2_000_000, 20)
    for dtype in (np.float64, np.float32):
        X = X.astype(dtype)
        models = ds.LinearClassifier(alpha=1e-4), LogisticRegression(tol=1e-8)
        models = [model.fit(X[:10_000], labels[:10_000]) for model in models]
        for rows in (X[:1], X):
            ours, theirs = (timed(lambda m=m, rows=rows: m.predict(rows), 0.3) for m in models)
            same = np.mean(ours.result == theirs.result) > 0.999
            job = f"predict, {len(rows):,} x 20, {dtype.__name__}"
            yield Row(job, ours.best, "LogisticRegression", theirs.best, same, ours.first, 1)


def plain_sgd():
    """One epoch of the same update."""
    cases = [("20", "shuffle", 4), ("20", "blocks", 8), ("200", "shuffle", 3)]
    for name, sampling, target in [*cases, ("1M sparse", "shuffle", 3)]:
        if name.isdigit():
            X, _, y = dense(20_000_000 // int(name), int(name))
        else:
            X, y = sparse(500_000, 1_000_000)
        ours = ds.LinearRegressor(method=ds.SGD(1e-4, batch_size=1, epochs=1, sampling=sampling))
        peer = SGDRegressor(penalty=None, learning_rate="constant", eta0=1e-4, max_iter=1, tol=None)
        yield race(
            f"SGD epoch at batch 1, {name} columns, {sampling}",
            lambda X=X, y=y, ours=ours: ours.fit(X, y),
            {"SGDRegressor": lambda X=X, y=y, peer=peer: peer.fit(X, y)},
            lambda model, X=X, y=y: np.mean((model.predict(X) - y) ** 2),
            tolerance=0.03,  # The orders differ, and a constant rate ends on noise.
            target=target,
            seconds=SECONDS,
        )


def rows():
    warnings.simplefilter("ignore", ConvergenceWarning)
    fits = (dense_fits, gradients, many_levels, sparse_fits, lasso, penalty_paths)
    for group in (*fits, streams, predictions, plain_sgd):
        yield from group()
