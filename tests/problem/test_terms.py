"""Interactions, reference levels and splines, against least squares on explicit columns."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline

import downslope as ds
from downslope.data import quantiles
from downslope.data.rows import Rows
from downslope.problem.formulas.syntax import parse
from downslope.problem.formulas.terms import LinearPredictor

smf = pytest.importorskip("statsmodels.formula.api")
DOSES = ["none", "low", "high"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.lognormal(size=300), "z": rng.normal(size=300)})
    frame["g"], frame["h"] = rng.choice(DOSES, 300), rng.choice(["u", "v"], 300)
    frame["month"] = rng.integers(1, 4, 300)
    frame["y"] = np.sqrt(frame.x) * (1 + (frame.g == "low")) + frame.z + rng.normal(size=300)
    return frame


def fit(formula, data, **options):
    found = ds.fit(formula, data, engine="numpy", **options)
    assert found.result.model.untraced is None
    return found


@pytest.mark.parametrize(
    ("ours", "theirs", "pair"),
    [
        ("x, g, x*g", "x*g", ("x*g[low]", "x:g[T.low]")),
        ("g, g*x", "g + g:x", ("g[high]*x", "g[high]:x")),
        ("g*h, g, h", "g*h", ("g[none]*h[v]", "g[T.none]:h[T.v]")),
        ("g, g*h", "g/h", ("g[high]*h[v]", "g[high]:h[T.v]")),
        ("x, z, x*z", "x*z", ("x*z", "x:z")),
        ("z, cat(month, 2), z*cat(month)", "z*C(month, Treatment(2))", ("z", "z")),
        ("x, cat(g, 'none'), x*g", "x*C(g, Treatment('none'))", ("x", "x")),
        ("x, g, h, x*g, x*h, g*h, x*g*h", "x*g*h", ("x*g[low]*h[v]", "x:g[T.low]:h[T.v]")),
    ],
)
def test_terms_agree_with_statsmodels(table, ours, theirs, pair):
    found, expected = fit(f"y ~ linear({ours})", table), smf.ols(f"y ~ {theirs}", table).fit()
    assert_allclose(sorted(found.params.values()), sorted(expected.params), atol=1e-8)
    assert_allclose(sorted(found.stderr.values()), sorted(expected.bse), rtol=1e-7)
    assert_allclose(found.params[pair[0]], expected.params[pair[1]], atol=1e-8)
    assert_allclose(found.predict(table[:7]), expected.fittedvalues[:7], atol=1e-8)


def test_a_product_alone_compares_each_cell_with_the_reference_cell(table):
    params, means = fit("y ~ linear(g*h)", table).params, table.groupby(["g", "h"]).y.mean()
    expected = {f"g[{g}]*h[{h}]": mean - means["high", "u"] for (g, h), mean in means[1:].items()}
    assert params == pytest.approx({"intercept": means["high", "u"], **expected})


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sets(st.sampled_from("fghx"), min_size=1).map(frozenset), unique=True))
def test_any_terms_have_as_many_coefficients_as_their_indicators_have_rank(products):
    levels = {"f": ("a", "b"), "g": ("a", "b", "c"), "h": ("a", "b")}
    grid = dict(zip("fghx", np.indices((2, 3, 2, 2)).reshape(4, -1), strict=True))
    columns = [np.ones(24)]
    for product in products:
        cells = sum((grid[x] * 3**at for at, x in enumerate("fgh") if x in product), np.zeros(24))
        slope = grid["x"] + 0.5 if "x" in product else 1
        columns += [(cells == cell) * slope for cell in np.unique(cells)]
    terms = parse(f"y ~ linear({', '.join('*'.join(sorted(x)) for x in products)})").terms
    parameters = LinearPredictor(terms, levels, {}, {}, ()).parameters
    assert sum(x.size for x in parameters) == np.linalg.matrix_rank(np.array(columns))


def test_whole_numbers_in_a_product_stay_numbers(table):
    assert "x*month" in fit("y ~ linear(cat(month), x*month)", table).params


def test_classes_have_a_coefficient_for_each_cell(table):
    found = fit("month ~ linear(z, h, z*h)", table, loss="softmax")
    expected = smf.mnlogit("month ~ z*h", table).fit(disp=False)
    assert_allclose(found.probability(table), expected.predict(table), atol=1e-6)


def test_cells_can_be_fixed_by_name(table):
    found = fit("y ~ linear(g*h)", table, fixed={"g[low]*h[v]": 0.5})
    assert found.params["g[low]*h[v]"] == 0.5


def _as_parquet(frame, folder):
    frame.to_parquet(folder / "t.parquet", row_group_size=70)
    return folder / "t.parquet"


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame, _: frame,
        lambda frame, _: pa.table(frame),
        lambda frame, _: pl.DataFrame(
            {"y": frame.y, "g": pl.Series([*frame.g], dtype=pl.Enum(DOSES))}
        ),
        lambda frame, _: dd.from_pandas(frame, 3),
        _as_parquet,
    ],
)
def test_an_ordered_categorical_starts_at_its_first_level(table, convert, tmp_path):
    ordered = table.assign(g=pd.Categorical(table.g, ["unused", *DOSES], ordered=True))
    found, means = fit("y ~ linear(g)", convert(ordered, tmp_path)), table.groupby("g").y.mean()
    assert list(found.params) == ["intercept", "g[low]", "g[high]"]
    assert found.params["g[high]"] == pytest.approx(means["high"] - means["none"])
    assert_allclose(found.predict({"g": DOSES}), means[DOSES])


def test_an_unordered_categorical_starts_at_its_first_sorted_level(table):
    found = fit("y ~ linear(g)", table.assign(g=pd.Categorical(table.g, DOSES)))
    assert list(found.params) == ["intercept", "g[low]", "g[none]"]


def test_a_spline_is_natural_with_knots_at_quantiles(table):
    found = ds.fit("y ~ linear(spline(x, 4), g, spline(x, 4)*g)", table)
    knots = np.quantile(table.x, np.linspace(0, 1, 5))
    expected = smf.ols("y ~ cr(x, knots=knots[1:-1]):g - 1", table).fit()
    assert len(found.params) == 15
    assert_allclose(found.predict(table), expected.fittedvalues, atol=1e-7)
    heights = [0, *(found.params[f"spline(x, 4)[{k}]"] for k in range(1, 5))]
    curve = CubicSpline(knots, found.params["intercept"] + np.array(heights), bc_type="natural")
    beyond = found.predict({"x": knots[[0, -1]] + [-3, 5], "g": ["high"] * 2})
    assert_allclose(beyond, curve(knots[[0, -1]]) + [-3, 5] * curve(knots[[0, -1]], 1))


def test_a_spline_leaves_no_free_slope_to_the_reference_level(table):
    found = fit("y ~ linear(spline(x, 3), g, x*g)", table)
    assert "x*g[high]" not in found.params
    assert np.isfinite([*found.stderr.values()]).all()


def test_each_fit_has_its_own_knots(table):
    for rows in (table, table[:100]):
        found = fit("y ~ linear(spline(z, 2))", {"y": rows.y.values, "z": rows.z.values})
        assert found.result.model.definition.knots["spline(z, 2)"][1] == rows.z.median()


def test_a_common_value_takes_one_knot(table):
    found = fit("y ~ linear(spline(max(z, 0.5), 4))", table)
    above = np.quantile(table.z[table.z > 0.5], np.linspace(0, 1, 4))
    assert_allclose(found.result.model.definition.knots["spline(max(z, 0.5), 4)"], [0.5, *above])


def test_rows_of_no_weight_place_no_knots(table):
    formula = "y ~ linear(spline(log(x), 3))"
    weighted = fit(formula, table, weights=1.0 * (table.index < 100))
    assert weighted.params == pytest.approx(fit(formula, table[:100]).params)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=30))
def test_radix_selection_gives_exact_quantiles(values):
    rows, shares = Rows({"x": np.array(values)}, len(values)), np.linspace(0, 1, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantiles, "MAX_GATHERED", 0)
        found = quantiles.quantiles(rows, lambda x: np.array_split(x.columns["x"], 2), shares)
    assert_allclose(found, np.quantile(values, shares), atol=1e-15 * np.abs(values).max())


FORMULA = "y ~ linear(spline(x, 3), cat(g, 'none'), h, z*g, g*h)"


def test_terms_are_the_same_on_files_and_dask(table, tmp_path):
    table.to_csv(tmp_path / "t.csv", index=False)
    expected = fit(FORMULA, table).params
    for data in (tmp_path / "t.csv", dd.from_pandas(table.sort_values("g", ignore_index=True), 4)):
        assert fit(FORMULA, data).params == pytest.approx(expected)


def test_a_saved_fit_keeps_its_knots_and_references(table, tmp_path):
    found = fit(FORMULA, table.assign(h=pd.Categorical(table.h, ["v", "u"], ordered=True)))
    found.save(tmp_path / "terms.fit")
    loaded = ds.load(tmp_path / "terms.fit")
    assert_allclose(loaded.predict(table[:5]), found.predict(table)[:5])
    resumed = loaded.resume(table[:150])
    assert resumed.params.keys() == found.params.keys()
    assert resumed.result.model.definition.knots == found.result.model.definition.knots


def test_hand_set_descent_reaches_the_same_terms(table):
    found = ds.fit(FORMULA, table, method=ds.Adam(0.03, epochs=1500, batch_size=300))
    assert_allclose(found.predict(table), fit(FORMULA, table).predict(table), atol=0.01)


@pytest.mark.parametrize(
    ("right", "advice"),
    [
        ("linear(x, g, x:g)", "linear(x, g, x*g)"),
        ("x + log(z):C(g)", "log(z)*C(g)"),
        ("linear(C(month))", "cat(month)"),
        ("x + as.factor(month)", "cat(month)"),
        ("linear(C(g, Treatment(reference='low')))", "cat(g, 'low')"),
        ("linear(relevel(g, ref='low'))", "cat(g, 'low')"),
        ("linear(x, I(x**2))", "x^2 as it is"),
        ("linear(bs(x, 5))", "spline(x, 5)"),
        ("linear(ns(x, df=3))", "spline(x, 3)"),
        ("linear(poly(x, 2))", "linear(x, x^2)"),
        ("linear(z) + offset(log(x))", "linear(...) + log(x)"),
        ("a*spline(x, 4)", "must be a term of linear"),
        ("linear(spline(x))", "as in spline(x, 4)"),
        ("linear(spline(x, 51))", "from 1 to 50"),
        ("linear(spline(month, 3))", "only 3"),
        ("linear(spline(log(z), 3))", "log(z) is nan at row"),
        ("linear(spline(g, 3))", "'g'"),
        ("linear(cat(g, 'nome'))", "'nome', which is not a level of g"),
        ("linear(cat(g, ref='low'))", 'cat(group, "control")'),
        ("linear(cat(g, 'low'), x*cat(g, 'none'))", "two reference levels"),
        ("linear(g*g)", "by itself"),
    ],
)
def test_mistakes_show_our_spelling(table, right, advice):
    with pytest.raises(ValueError) as raised:  # noqa: PT011
        fit(f"y ~ {right}", table)
    assert advice in str(raised.value)


def test_each_of_many_fits_has_its_own_knots_and_the_order_of_levels(table):
    ordered = table.assign(g=pd.Categorical(table.g, DOSES, ordered=True))
    formula, rows = "y ~ linear(spline(x, 3), g, z*g)", ordered[ordered.h == "v"]
    found, expected = ds.fit_each(formula, ordered, by="h", engine="numpy")["v"], fit(formula, rows)
    assert found.params == pytest.approx(expected.params)
    assert_allclose(found.predict(rows), expected.predict(rows))
