"""A loaded fit does all that the fit did; any other file gets a clear error."""

import contextlib
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from hypothesis import given, settings, strategies as st
from results.sample_fits import ROWS, sample_fit, sample_path

import downslope as ds
from downslope.api.clusters import cluster
from downslope.problem.losses import LOSSES
from downslope.results.recipes import described, rebuilt
from downslope.results.schema import VERSION

VERSION_1 = sample_path(1)
rng = np.random.default_rng(0)
x, z = rng.uniform(0, 4, 120), rng.normal(size=120)
group = rng.choice(["a", "b", "c d"], 120)
y = 3 * np.exp(-0.7 * x) + 1 + rng.normal(0, 0.05, 120)
TABLE = {"x": x, "Z": z, "group": group, "y": y, "up": z + rng.normal(size=120) > 0, "w": 1 + x}
MONTHLY = TABLE | {"month": rng.choice([5, 6, 9], 120)}
X = np.column_stack([x, z])


def decay(x, a, k, c, unit=1.0):
    return a * np.exp(-k * x / unit) + c


def by_group(x, group, a, k):
    return a[group] * np.exp(-k * x)


def untraceable(x, a, k):
    return a * np.exp(-k * np.require(x))


def product(X, w):
    return X @ w


def fourth_power(prediction, y):
    return (prediction - y) ** 4


CURVE = "y ~ a*exp(-k*x) + c"
CASES = {
    "formula": (CURVE, TABLE, {}),
    "limits": (CURVE, TABLE, {"bounds": {"k": (0.8, np.inf)}, "fixed": {"c": 1}}),
    "all fixed": ("y ~ a*x", TABLE, {"fixed": {"a": 1}}),
    "no columns": ("y ~ c", TABLE, {}),
    "undetermined": ("y ~ a*b*x", TABLE, {}),
    "error bars": (CURVE, TABLE, {"sigma": 0.05}),
    "huber": (CURVE, TABLE, {"loss": ds.Huber(0.1)}),
    "own loss": ("y ~ a*x + b", TABLE, {"loss": fourth_power}),
    "the rest": ("log(Y) ~ linear(...)", TABLE, {"weights": "w", "penalty": ds.L1(0.01)}),
    "terms": ("y ~ linear(z, log(x), group, cat(up))", TABLE, {"fixed": {"group[b]": 0.1}}),
    "logit": ("up ~ linear(Z, group)", TABLE, {"loss": "logit"}),
    "softmax": ("group ~ linear(x, Z)", TABLE, {"loss": "softmax", "penalty": ds.L2(0.1)}),
    "function": (decay, x, {"y": y, "method": ds.Adam(0.01, epochs=50, record="all")}),
    "float32": (decay, TABLE, {"y": "y", "dtype": np.float32}),
    "indexed": (by_group, TABLE, {"y": "y"}),
    "whole-number levels": ("y ~ m[month] + a*x", MONTHLY, {}),
    "a function of them": (by_group, MONTHLY | {"group": MONTHLY["month"]}, {"y": "y"}),
    "untraceable": (untraceable, x, {"y": y}),
    "sparse": (product, scipy.sparse.csr_array(X), {"y": y, "init": {"w": np.zeros(2)}}),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.fit"


def members(source):
    with zipfile.ZipFile(source) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, contents, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(("model", "data", "keywords"), CASES.values(), ids=CASES)
def test_a_loaded_fit_is_the_same(model, data, keywords, path):
    fit = ds.fit(model, data, **keywords)
    fit.save(path)
    loaded = ds.load(path, None if isinstance(model, str) else model)
    loaded.save(path)
    loaded = ds.load(path, None if isinstance(model, str) else model)

    assert repr(loaded) == repr(fit)
    for name in ("params", "stderr", "covariance", "loss", "status", "rows", "classes", "levels"):
        np.testing.assert_equal(getattr(loaded, name), getattr(fit, name))
    np.testing.assert_equal(loaded.predict(data), fit.predict(data))
    if fit.result.solution.history is not None:
        np.testing.assert_equal(vars(loaded.history), vars(fit.history))
    if fit.result.uncertainty.kind:
        np.testing.assert_equal(loaded.interval(data), fit.interval(data))
    if fit.classes:
        np.testing.assert_equal(loaded.classify(data), fit.classify(data))
    if fit.status == "converged":
        loss = keywords["loss"] if keywords.get("loss") is fourth_power else None
        resumed = loaded.resume(data, keywords.get("y"), loss=loss)
        assert resumed.loss == pytest.approx(fit.loss, rel=1e-6)


@pytest.mark.parametrize("data", [X, {"x": x, "z": z}], ids=["array", "table"])
def test_clusters_load_by_themselves_and_hold_no_rows(data, path):
    fit = cluster(data, 3)
    fit.save(path)
    np.testing.assert_equal(ds.load(path).params, fit.params)
    np.testing.assert_equal(ds.load(path).predict(data), fit.predict(data))
    assert ds.load(path).resume(data).params["centres"] == pytest.approx(fit.params["centres"])
    assert "centres" in repr(ds.load(path))
    assert not any(value.tobytes() in path.read_bytes() for value in x)


def test_the_file_holds_no_rows_and_no_pickle(path):
    method = ds.SGD(lambda step: 0.01, stop=ds.Plateau(2, validation=(x, y)))
    ds.fit(decay, x, y, weights=1 + x, sigma=y / 20, method=method).save(path)
    content = path.read_bytes()
    for value in np.concatenate([x, y, 1 + x, y / 20]):
        assert value.tobytes() not in content
        assert str(value)[:8].encode() not in content
    with np.load(path, allow_pickle=False) as arrays:
        assert all(arrays[name].dtype.kind in "fib" for name in arrays if name != "fit.json")


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_version_loads_and_resumes(version):
    fit = ds.load(sample_path(version))
    assert (fit.status, fit.rows, fit.steps) == ("budget", 12, 15)
    assert list(fit.params) == ["intercept", "t", "site[south]", "site[west]"]
    expected = fit.params["intercept"] + 2 * fit.params["t"] + fit.params["site[west]"]
    assert fit.predict({"t": [2], "site": ["west"]}) == pytest.approx([expected])
    assert np.mean((fit.predict(ROWS) - ROWS["y"]) ** 2) == pytest.approx(fit.loss)
    unbroken = sample_fit(epochs=10)
    assert fit.resume(ROWS, epochs=5).params == pytest.approx(unbroken.params, rel=1e-9)


def test_a_file_of_version_1_keeps_its_errors(path):
    fit = ds.load(Path(__file__).with_name("errors_version1.fit"))
    expected = scipy.stats.linregress(ROWS["t"], ROWS["y"])
    assert fit.stderr == pytest.approx({"a": expected.stderr, "b": expected.intercept_stderr})
    fit.save(path)
    np.testing.assert_equal(ds.load(path).interval(ROWS), fit.interval(ROWS))


def test_a_loaded_fit_knows_its_levels_and_units(path):
    ds.fit("y ~ m[month]", {"month": [5, 5, 9, 9], "y": [1, 3, 7, 9]}).save(path)
    assert ds.load(path).predict({"month": [9, 5]}) == pytest.approx([8, 2])
    with pytest.raises(ValueError, match="has not seen"):
        ds.load(path).predict({"month": [1]})
    ds.fit("y ~ a*x", {"x": [1, 2] * u.km, "y": [2, 4]}).save(path)
    assert ds.load(path).predict({"x": [500] * u.m}) == pytest.approx([1])


def test_the_keys_change_only_with_the_version(path):
    def keys(value):
        return {key: keys(x) for key, x in value.items()} if isinstance(value, dict) else None

    sample_fit(epochs=5).save(path)
    written, kept = (json.loads(members(x)["fit.json"]) for x in (path, sample_path(VERSION)))
    assert keys(written) == keys(kept)


def test_every_loss_has_a_saved_name():
    for kind in LOSSES.values():
        assert type(rebuilt(described(kind()))) is kind


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (None, r"decay\(x, a, k, c\).*model="),
        (lambda x, a, k: a, "other arguments"),
        (lambda t, a, k, c: a, "No argument"),
        (lambda x, a, k, c, unit=2.0: a, "unit was 1.0"),
        (lambda x, a, k, c, unit=1.0: a * np.exp(k * x) + c, "another function"),
    ],
)
def test_a_functions_fit_needs_that_function(model, message, path):
    ds.fit(decay, x, y).save(path)
    with pytest.raises(ValueError, match=message):
        ds.load(path, model)


@pytest.mark.parametrize("is_many", [False, True])
def test_an_untraced_functions_fit_needs_that_function(is_many, path):
    power, times = [2.0], np.linspace(3.21, 7.89, 15)

    def growth(t, a):
        assert times[0] <= np.min(t) <= np.max(t) <= times[-1]
        return a * np.require(t) ** power[0]

    values = np.outer([1, 2], times**2 + np.cos(times))
    fit = ds.fit_each(growth, times, values) if is_many else ds.fit(growth, times, values[0])
    fit.save(path)
    assert not any(each.tobytes() in path.read_bytes() for each in times)
    loaded = ds.load(path, growth)
    np.testing.assert_array_equal(loaded.predict(times), fit.predict(times))
    power[0] = 2.01
    with pytest.raises(ValueError, match="another function"):
        ds.load(path, growth)
    with pytest.raises(ValueError, match="has changed"):
        loaded.predict(times)


def test_the_same_function_may_be_written_another_way(path):
    fit = ds.fit(decay, x, y)
    fit.save(path)
    loaded = ds.load(path, lambda x, c, k, a, unit=1: c + a / np.exp(k * x))
    assert loaded.predict(x) == pytest.approx(fit.predict(x))


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    path.write_bytes(b"old")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        ds.load(VERSION_1).save(path)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


def test_saving_keeps_a_link_and_the_files_permissions(path):
    path.touch(0o600)
    link = path.with_name("link.fit")
    link.symlink_to(path)
    ds.load(VERSION_1).save(link)
    assert link.is_symlink()
    assert (ds.load(path).rows, path.stat().st_mode & 0o777) == (12, 0o600)


@pytest.mark.parametrize("content", [b"", b"x,y\n1,2\n", pickle.dumps({"a": 1}), b"PK\x03\x04"])
def test_a_foreign_file_is_refused(content, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not a fit saved by downslope"):
        ds.load(path)


def edited(path, keys, value, source=VERSION_1, sealed=False):
    """Without the seal, only the checks of the parts can notice."""
    contents = members(source)
    document = inner = json.loads(contents["fit.json"])
    if not sealed:
        document.pop("seal", None)
    for key in keys[:-1]:
        inner = inner[key]
    inner[keys[-1]] = value
    rewrite(path, contents | {"fit.json": json.dumps(document)})


def test_a_newer_file_asks_for_an_upgrade(path):
    edited(path, ["version"], 99)
    with pytest.raises(ValueError, match=r"version 99, which is newer.*Upgrade"):
        ds.load(path)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (["setup", "method", "kind"], "system"),
        (["model", "definition", "description"], "y ~ __import__('os')"),
        (["model", "parameters", "declared", 0, "shape"], [10**12]),
        (["model", "shapes", "t"], [-1]),
        (["model", "output_shape"], [10**12]),
        (["model", "levels", "site"], ["north"]),
        (["model", "loss"], "logit"),
        (["version"], 0),
        (["version"], 2),
        (["solution", "bookmark", "position"], -4),
        (["solution", "status"], "fine"),
        (["solution", "loss"], 10**400),
        (["totals", "rows"], 0),
        (["totals", "rows"], True),
        (["model", "classes"], ["a"]),
        (["setup"], {"seed": 0}),
        (
            ["setup", "method", "settings", "stop"],
            [{"kind": "Plateau", "settings": {"validation": "other.csv"}}],
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_edited_file_is_refused(keys, value, path):
    edited(path, keys, value)
    with pytest.raises(ValueError, match="damaged"):
        ds.load(path)


def test_parts_that_do_not_fit_together_are_refused(path):
    whole = path.with_name("whole.fit")
    ds.fit(by_group, TABLE, "y").save(whole)
    edits = [
        (["model", "levels", "group"], ["a", "b"]),
        (["solution", "information", "resolution"], -1),
        (["solution", "information", "root"], "0.npy"),
        (["solution", "trail", "theta"], "0.npy"),
    ]
    for keys, value in edits:
        edited(path, keys, value, whole)
        with pytest.raises(ValueError, match="damaged"):
            ds.load(path, by_group)


def test_the_seal_notices_an_edit_to_any_part(path):
    whole = path.with_name("whole.fit")
    ds.fit(CURVE, TABLE, method=ds.Adam(0.01, epochs=1)).save(whole)
    edited(path, ["setup", "method", "settings", "epsilon"], None, whole, sealed=True)
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        ds.load(path)
    for name in members(whole).keys() - {"fit.json"}:
        longer = io.BytesIO()
        np.save(longer, np.load(whole)[name][None])
        rewrite(path, members(whole) | {name: longer.getvalue()})
        with pytest.raises(ValueError, match=r"damaged.*checksum"):
            ds.load(path)


def test_pickled_and_compressed_members_are_refused(path):
    objects = io.BytesIO()
    np.save(objects, np.array([print], object))
    rewrite(path, members(VERSION_1) | {"0.npy": objects.getvalue()})
    with pytest.raises(ValueError, match="damaged"):
        ds.load(path)
    rewrite(path, members(VERSION_1), zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="damaged"):
        ds.load(path)


@settings(max_examples=200)
@given(st.data())
def test_damage_is_noticed_or_does_no_harm(tmp_path_factory, data):
    path, content = tmp_path_factory.getbasetemp() / "damaged.fit", VERSION_1.read_bytes()
    place = data.draw(st.integers(0, len(content) - 1))
    rest = data.draw(st.sampled_from([b"", content[place + 1 :], content[place:]]))
    path.write_bytes(content[:place] + data.draw(st.binary(max_size=1)) + rest)
    with contextlib.suppress(ValueError):
        loaded, whole = ds.load(path), ds.load(VERSION_1)
        assert (loaded.params, repr(loaded)) == (whole.params, repr(whole))


def test_local_steps_go_on_from_a_file(tmp_path):
    def after(rounds, **keywords):
        method = ds.LocalSteps(ds.Adam(0.05), rounds)
        return ds.fit("y ~ a*x", TABLE, init={"a": 0}, method=method, **keywords)

    after(2).save(tmp_path / "done.fit")
    after(2, callback=lambda fit: fit.save(tmp_path / "running.fit"))
    for name in ("done.fit", "running.fit"):
        assert ds.load(tmp_path / name).resume(TABLE).params == after(4).params
