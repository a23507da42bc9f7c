import json
import math
import shutil
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from tests.helpers import ROOT, compare, fit, run_python, update

ROWS = 20_000
SAMPLES = {
    "normal": lambda random: random.normal(size=ROWS),
    "offset": lambda random: 1.7e9 + random.random(ROWS),
    "tie among close values": lambda random: np.where(random.random(ROWS) < 0.3, 100, random.lognormal(4.6, 9, ROWS)),
    "mostly zero": lambda random: random.exponential(size=ROWS) * (random.random(ROWS) < 0.05),
    "ids seen about once": lambda random: random.integers(0, 2 * ROWS, ROWS),
    "long tail": lambda random: random.zipf(1.1, ROWS) % 10**9,
    "even": lambda random: random.integers(0, 2000, ROWS),
}


def only(feature, before, after):
    (drift,) = compare(fit([feature], {"v": before}), {"v": after}, partitions=2).features
    return drift


def psi(p, q):
    return sum((a - b) * math.log(a / b) for a, b in zip(p, q, strict=True))


def test_the_figures_of_a_category_by_hand():
    before, after = [*"aaaaaabbc", None], [*"abbxxxy", None, None, None]
    drift = only(sf.Categorical("v", min_count=2), before, after)
    assert (vars(drift.null_share), vars(drift.unknown_share)) == (
        {"fitted": 0.1, "new": 0.3},
        {"fitted": 0.1, "new": 0.4},
    )
    assert [(one.value, one.count) for one in drift.new_values] == [("x", 3), ("y", 1)]
    assert drift.psi == pytest.approx(psi([0.6, 0.2, 0.1, 0.1], [0.1, 0.2, 0.4, 0.3]))


def test_the_figures_of_a_number_by_hand():
    before, after = np.arange(100.0), np.append(np.arange(100.0), np.arange(10.0))
    drift = only(sf.Numeric("v"), before, after)
    assert drift.psi == pytest.approx(psi([0.1] * 10, [2 / 11] + [1 / 11] * 9))
    assert drift.mean_shift == pytest.approx((after.mean() - before.mean()) / before.std(ddof=1))
    assert drift.deviation_ratio == pytest.approx(after.std(ddof=1) / before.std(ddof=1))


@given(st.lists(st.none() | st.integers(-40, 40), min_size=1).filter(any), st.lists(st.floats(), min_size=1))
def test_the_fitted_data_itself_has_not_drifted(keys, numbers):
    data = {"c": keys, "n": np.resize([1.0, *numbers], len(keys))}
    report = compare(fit([sf.Categorical("c", max_size=25), sf.Numeric("n", scale="none")], data), data, partitions=3)
    assert [one.psi for one in report.features] == pytest.approx([0, 0])
    assert json.loads(report.to_json())["drifted"] == []


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_fresh_sample_of_the_same_source_has_not_drifted(sample):
    before, after = (SAMPLES[sample](np.random.default_rng(seed)) for seed in (0, 1))
    features = [sf.Numeric("v")]
    if before.dtype.kind == "i":
        options = [{}, {"min_count": 3}, {"max_size": 1000}, {"max_size": 0}]
        features += [sf.Categorical("v", name=str(one), **one) for one in options]
    fitted = fit(features, {"v": before})
    for rows in (ROWS, 1000):
        assert max(one.psi for one in compare(fitted, {"v": after[:rows]}).features) < 0.1


@pytest.mark.parametrize(
    ("feature", "before", "after"),
    [
        (sf.Numeric("v"), [10.0] * 950 + [*range(-50, 0)], [5.0] * 500 + [-20.0] * 500),
        (sf.Numeric("v"), [7.0] * 100, [6.0] * 100),
        (sf.Numeric("v"), [*range(1000)], [*range(900), *range(10**6, 10**6 + 100)]),
        (sf.Numeric("v"), [*range(1000)], [None] * 1000),
        (sf.Categorical("v"), [*range(300)] * 50, [*range(150, 300)] * 50 + [*range(20)] * 25),
        (sf.Categorical("v"), [*range(300)] * 50, [*range(150, 450)] * 50),
        (sf.Numeric("v"), [0] * 990 + [100] * 10, [45] * 990 + [100] * 10),
        (sf.Numeric("v"), [0, 1] * 50, [0.49, 0.51] * 50),
        (sf.Categorical("v"), [*range(5000)], [*range(5000, 9000), *[-1] * 1000]),
        (sf.Sequence(sf.Numeric("v")), [[1, 2] * 5] * 50, [[1, 2]] * 50),
        (sf.Categorical("v"), [1, 2] * 50, [1.5, 2] * 50),
        (sf.Sequence(sf.Categorical("v")), [[1, 2]] * 50, [[1, 2], None] * 50),
        (sf.Sequence(sf.Numeric("v")), [[1, 2]] * 50, [[]] * 50),
        (sf.Timestamp("v", parts=["hour"]), ["2024-01-01"] * 50, ["2024-01-01", None] * 25),
        (sf.Label("v", task="binary"), [0, 1] * 50, [0, 1, 2, None] * 50),
    ],
)
def test_each_way_of_drifting_is_flagged(feature, before, after):
    assert compare(fit([feature], {"v": before}), {"v": after}).drifted == ["v"]


@pytest.mark.parametrize(("rows", "min_count"), [(600, 1), (1400, 10)])
def test_values_that_were_commonest_by_chance_raise_no_alarm(rows, min_count):
    for seed in range(10):
        before, after = np.random.default_rng(seed).integers(0, 200, (2, rows))
        assert only(sf.Categorical("v", min_count=min_count), before, after).psi < 0.2


def test_values_that_an_update_let_in_are_no_drift():
    first, second, third = np.split(np.random.default_rng(0).integers(0, 1000, 55_000), [5000, 35_000])
    fitted = update(fit([sf.Categorical("v", min_count=10)], {"v": first}), {"v": second})
    assert compare(fitted, {"v": third}).features[0].psi < 0.1


def test_each_feature_of_a_shared_vocabulary_has_its_own_new_values_and_null_labels_are_passed_over():
    features = [sf.Categorical("a", vocabulary="v"), sf.Categorical("b", vocabulary="v"), sf.Label("l", task="binary")]
    new = {"a": [*range(10, 2010)] * 2, "b": [*range(-4000, 0)], "l": [None] * 4000}
    report = compare(fit(features, {"a": [1, 2], "b": [1, 2], "l": [0, 1]}), new, partitions=3)
    assert {one.name: len(one.new_values) for one in report.features} == {"a": 10, "b": 10}


def test_an_array_drifts_by_position_and_the_worst_comes_first():
    before = np.random.default_rng(0).normal(size=(2000, 3))
    fitted = fit([sf.Numeric("v", log=True)], {"v": list(before)})
    report = compare(fitted, {"v": list(before + np.array([0, 3, 1]))})
    assert ([one.name for one in report.features], report.drifted) == (["v[1]", "v[2]", "v[0]"], ["v"])
    assert "after log" in report.to_html()
    assert compare(fitted, {"v": list(before + 1)}, threshold=50).drifted == []
    with pytest.raises(sf.SparkfeatError, match="'v' was fitted with 3 numbers a row, but now has 2"):
        compare(fitted, {"v": list(before[:, :2])})


def test_no_rows_and_a_bad_threshold_are_refused():
    fitted = fit([sf.Numeric("v")], {"v": [1, 2]})
    with pytest.raises(sf.SparkfeatError, match="no rows"):
        compare(fitted, {"v": pa.array([], pa.int64())})
    with pytest.raises(sf.SparkfeatError, match="threshold"):
        compare(fitted, {"v": [1]}, threshold=math.nan)


def test_an_ignored_feature_is_shown_but_has_not_drifted():
    fitted = fit([sf.Numeric("day"), sf.Numeric("price")], {"day": [1, 2], "price": [1, 2]})
    new = {"day": [8, 9], "price": [8, 9]}
    report = sf.compare(fitted, new, ignore=["day"])
    assert (report.drifted, json.loads(report.to_json())["ignored"]) == (["price"], ["day"])
    assert [one.psi > 1 for one in report.features] == [True, True]
    assert "day (ignored)" in Page(report.to_html()).text
    with pytest.raises(sf.SparkfeatError, match="ignore names 'dya', which is no feature"):
        sf.compare(fitted, new, ignore="dya")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("text", ["<script>alert(1)</script>", '"><img src=x onerror=1>', "=1+1", "&amp; вес"])
def test_text_stays_text_in_every_output(text):
    fitted = fit([sf.Categorical(text)], {text: [text, "a"]})
    report = compare(fitted, {text: [text + "!"] * 9})
    for page in map(Page, [report.to_html(), report._repr_html_(), fitted._repr_html_()]):
        assert page.text.count(text) >= 2
        assert not page.tags & {"script", "img", "link"}
        assert not page.attributes & {"src", "href", "onerror"}
    assert "<" not in report.to_json()
    assert json.loads(report.to_json())["features"][0]["new_values"] == [{"value": text + "!", "count": 9}]


def test_the_page_is_ascii_and_shows_control_characters():
    name = "вес\u202e"
    report = compare(fit([sf.Categorical(name)], {name: ["a\n", ""]}), {name: ["b\x00"]})
    assert report.to_html().isascii()
    for shown in ["вес\\u202e", "a\\n", "b\\x00", "empty text"]:
        assert shown in Page(report.to_html()).text


def test_the_templates_load_from_a_zip(tmp_path):
    archive = shutil.make_archive(tmp_path / "sparkfeat", "zip", ROOT, "sparkfeat")
    code = """
        sys.path.insert(0, sys.argv[1])
        from sparkfeat.drift import report
        assert report.__file__.startswith(sys.argv[1])
        print(report.DriftReport([], 1, 1, 0.2).to_html())
    """
    assert "None of 0 features drifted" in run_python(code, archive)


def test_only_rendering_needs_jinja2():
    code = "from sparkfeat.drift.report import DriftReport; print(DriftReport([], 1, 1, 0.2).to_json())"
    assert json.loads(run_python(code, without=["jinja2", "msgspec"]))["drifted"] == []


@pytest.mark.parametrize("element", [sf.Categorical("s"), sf.Numeric("s", missing_flag=True)])
def test_a_sequence_s_length_is_in_steps(element):
    fitted = fit([sf.Sequence(element, width=2)], {"s": [[1, 2], [1, 2, 3, 4]]})
    found = json.loads(compare(fitted, {"s": [[1, 2] * 4]}).to_json())["features"][0]
    assert found["length"] == {"fitted": 1.5, "new": 4}
