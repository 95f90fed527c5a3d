"""Networks and embeddings: a default fit to the same held-out loss, and the cost of one step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from sklearn.linear_model import SGDRegressor
from sklearn.neural_network import MLPRegressor

import downslope as ds
from benchmarks.harness import Row, race, timed

torch.set_num_threads(1)
COLUMNS, HIDDEN = 20, 64


def regression(rows, seed, dtype):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, COLUMNS))
    signal = np.sin(X[:, 0]) * X[:, 1] + abs(X[:, 2]) + 0.2 * X[:, 3:].sum(1)
    return X.astype(dtype), (signal + 0.3 * rng.normal(size=rows)).astype(dtype)


def torch_network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(COLUMNS, HIDDEN), torch.nn.ReLU(), torch.nn.Linear(HIDDEN, 1)
    return torch.nn.Sequential(*layers, torch.nn.Flatten(0))


def torch_epoch(model, optimizer, batches):
    for *inputs, y in batches:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(*inputs), y).backward()
        optimizer.step()


def shuffled(batch, *arrays):
    order = torch.randperm(len(arrays[0]))
    return zip(*(torch.from_numpy(array)[order].split(batch) for array in arrays), strict=True)


def torch_until(goal, epoch, loss, most_seconds=15):
    """Its label, and its seconds until the loss is down to `goal`. Testing that is free."""
    seconds = 0.0
    while seconds < most_seconds:
        seconds += timed(epoch, seconds=0).first
        if loss() <= goal:
            return "PyTorch", seconds
    return "PyTorch (worse answer)", seconds


def default_network():
    """The goal is the held-out loss of scikit-learn's default fit, and ours ends by itself too.

    PyTorch has a rate, decay and batch that were tuned for this job, and is stopped at the goal.
    """
    (X, y), (X_new, y_new) = regression(100_000, 0, np.float32), regression(20_000, 1, np.float32)

    def held_out(predict):
        return np.mean((predict(X_new) - y_new) ** 2)

    ours = timed(lambda: ds.MLPRegressor((HIDDEN,)).fit(X, y))
    usual = timed(lambda: MLPRegressor(hidden_layer_sizes=HIDDEN, random_state=0).fit(X, y), 0)
    goal, job = held_out(usual.result.predict), "20-64-1 network, 100,000 rows"
    as_good = held_out(ours.result.predict) <= goal
    yield Row(job, ours.best, "scikit-learn", usual.best, as_good, ours.first, 10)

    model = torch_network()
    adam = torch.optim.Adam(model.parameters(), 0.02, fused=True)
    decay = torch.optim.lr_scheduler.ExponentialLR(adam, 0.8)
    peer, seconds = torch_until(
        goal,
        lambda: (torch_epoch(model, adam, shuffled(512, X, y)), decay.step()),
        lambda: held_out(lambda X: model(torch.from_numpy(X)).detach().numpy()),
    )
    yield Row(job, ours.best, peer, seconds, as_good, ours.first, 10)


def network(X, W1, b1, w2, b2, maximum=np.maximum):
    return maximum(X @ W1 + b1, 0) @ w2 + b2


def adam_steps():
    """One epoch in stored order, from the same weights: the answers must agree."""
    X, y = regression(128_000, 0, np.float32)
    first = [x.detach().numpy().T.squeeze().copy() for x in torch_network().parameters()]
    init = dict(zip(("W1", "b1", "w2", "b2"), first, strict=True))
    problem = ds.Problem(network, X, y, init=init, dtype=np.float32)
    method = ds.Adam(0.001, batch_size=32, epochs=1, sampling="sequential")
    adam, batches = optax.adam(0.001), (jnp.reshape(X, (-1, 32, COLUMNS)), jnp.reshape(y, (-1, 32)))

    def batch_loss(params, X, y):
        return jnp.mean((network(X, **params, maximum=jnp.maximum) - y) ** 2)

    def step(carry, batch):
        updates, state = adam.update(jax.grad(batch_loss)(carry[0], *batch), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    @jax.jit
    def scan(params, batches):
        return jax.lax.scan(step, (params, adam.init(params)), batches)[0][0]

    def by_torch():
        model = torch_network()
        pieces = zip(torch.from_numpy(X).split(32), torch.from_numpy(y).split(32), strict=True)
        torch_epoch(model, torch.optim.Adam(model.parameters(), 0.001, fused=True), pieces)
        arrays = (x.detach().numpy().T.squeeze() for x in model.parameters())
        return dict(zip(init, arrays, strict=True))

    def ours():
        return problem.fit(method, errors=None).params

    job = "Adam at batch 32, 20-64-1, float32, 4,000 steps"
    by_jax = {"JAX scan": lambda: jax.device_get(scan(init, batches))}
    yield race(job, ours, by_jax, problem.loss, tolerance=0.02, target=1.3)
    yield race(job, ours, {"PyTorch": by_torch}, problem.loss, tolerance=0.02, target=20)


def factors(user, item, U, V):
    return (U[user] * V[item]).sum(1)


def factorisation(users=10_000, items=2_000, rank=8, ratings=1_000_000):
    rng = np.random.default_rng(0)
    user, item = rng.integers(users, size=ratings), rng.integers(items, size=ratings)
    truth = rng.normal(size=(users, rank)), 0.5 * rng.normal(size=(items, rank))
    y = (factors(user, item, *truth) + 0.5 * rng.normal(size=ratings)).astype(np.float32)
    init = {name: 0.1 * rng.normal(size=x.shape) for name, x in zip("UV", truth, strict=True)}
    problem = ds.Problem(factors, {"user": user, "item": item}, y, init=init, dtype=np.float32)
    ours = timed(problem.fit)

    tables = {
        name: torch.tensor(x, dtype=torch.float32).requires_grad_() for name, x in init.items()
    }
    adagrad = torch.optim.Adagrad(tables.values(), 0.3, fused=True)

    decay = torch.optim.lr_scheduler.ExponentialLR(adagrad, 0.85)

    def model(user, item):
        return (tables["U"].index_select(0, user) * tables["V"].index_select(0, item)).sum(1)

    peer, seconds = torch_until(
        1.005 * ours.result.loss,
        lambda: (torch_epoch(model, adagrad, shuffled(8192, user, item, y)), decay.step()),
        lambda: problem.loss({name: x.detach().numpy() for name, x in tables.items()}),
    )
    yield Row(
        "Rank-8 factorisation, 1 million ratings", ours.best, peer, seconds, True, ours.first, 2
    )


def shuffled_single_rows():
    """Three epochs, with their shuffling. scikit-learn's loss is halved, so its rate is doubled."""
    X, y = regression(1_000_000, 0, np.float64)
    problem = ds.Problem(lambda X, w, b: X @ w + b, X, y, init={"w": np.zeros(COLUMNS), "b": 0})
    peer = SGDRegressor(penalty=None, learning_rate="constant", eta0=2e-4, max_iter=3, tol=None)

    def theirs():
        return {"w": peer.fit(X, y).coef_, "b": peer.intercept_[0]}

    for sampling, target in (("shuffle", 4), ("blocks", 8)):
        method = ds.SGD(1e-4, batch_size=1, epochs=3, sampling=sampling)
        yield race(
            f"SGD at batch 1, 1 million x 20, {sampling}",
            lambda method=method: problem.fit(method, errors=None).params,
            {"scikit-learn": theirs},
            problem.loss,
            tolerance=0.005,
            target=target,
        )


def rows():
    yield from shuffled_single_rows()
    yield from default_network()
    yield from adam_steps()
    yield from factorisation()
