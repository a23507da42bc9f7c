import re

import pytest

import sparkfeat as sf
from sparkfeat.workflow.config import Training, load_config
from tests.helpers import ROOT

TEXT = """\
data: {train: a}
output: b
features:
  - {kind: categorical, column: no}
  - {kind: numeric, column: вес, clip: [null, 1e3]}
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "job.yaml").write_text(text, encoding)
    return load_config(tmp_path / "job.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_people_mean_it(tmp_path, encoding):
    config = load(tmp_path, (TEXT + "train: {learning_rate: 1e-3}").replace("\n", "\r\n"), encoding)
    assert config.features == [sf.Categorical("no"), sf.Numeric("вес", clip=(None, 1000))]
    assert (config.train.learning_rate, config.train.loader) == (0.001, "sparkfeat")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (TEXT + "train: {epoch: 3}", "no key train.epoch. Did you mean 'epochs'"),
        (TEXT + "train: {epochs: many}", "train.epochs must be a whole number.*'many'"),
        (TEXT + "train: {hidden: [8, 0]}", r"train.hidden\[1\]"),
        (TEXT + "train: {dropout: 1}", "train.dropout must be at least 0 and below 1"),
        (TEXT + "train: {epochs: !!int abc}", "line 6.*'abc' is no int"),
        (TEXT.replace("no}", "no, oov_buckets: 1000000000}"), "'no' has oov_buckets: 1000000000.*238 GiB"),
        (TEXT + "spark: {memory: 4g}", "spark: memory"),
        (TEXT + "output: c", "line 6: the key 'output' comes twice"),
        (TEXT + "\ttrain: 1", "line 6"),
        (TEXT + "train: !!python/name:os.system", "line 6"),
        (TEXT.replace("{train: a}", "{test: a}"), "data.train is missing"),
        (TEXT.replace("numeric", "numerical"), r"features\[1\].*Did you mean 'numeric'"),
        (TEXT.replace("clip", "clips"), r"features\[1\].*Did you mean 'clip'"),
        (TEXT.replace("categorical", "label"), r"features\[0\].*needs the option 'task'"),
    ],
)
def test_an_error_gives_the_file_and_the_key(tmp_path, text, message):
    with pytest.raises(sf.SparkfeatError, match=f"job.yaml.*{message}"):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("train:\n  epochs: 0", "line 7: train.epochs must be a whole number of at least 1, but is 0."),
        ("train:\n  epochs: true", "line 7: train.epochs must be a whole number of at least 1, but is True."),
        ("train:\n  dropout: !!float nan", "line 7: train.dropout must be at least 0 and below 1, but is nan."),
        ("train:\n  learning_rate: .inf", "line 7: train.learning_rate must be above 0 and at most 10, but is inf."),
        ("train:\n  hidden:\n  - 8\n  - x", "line 9: train.hidden[1] must be a whole number of at least 1, but is 'x'"),
        ("train:\n  dim:\n    a: 1\n    b: 0", "line 9: train.dim.b must be a whole number of at least 1, but is 0."),
        (
            "train:\n  pooling: {a: min}",
            "line 7: train.pooling.a must be one of 'mean', 'sum', 'max', 'transformer', but",
        ),
        ("train:\n  <<: {seed: 1}\n  seed: -1", "line 8: train.seed must be a whole number from 0 to"),
        ("train:\n  seed: 1\n  epoch:", "line 8: There is no key train.epoch. Did you mean 'epochs'?"),
        ("train: 3", "line 6: train must be a mapping of loader, epochs"),
        ("engine: dask", "line 6: engine must be one of 'spark', 'local', but is 'dask'."),
        ("warm_start: b", "line 6: warm_start is the output too"),
        ("spark:\n  spark.a: 1\n  b: 2", "line 8: spark: b must be a setting"),
        ("  - {kind: numerical, column: c}", "line 6: features[2]: There is no feature kind 'numerical'."),
        ("  - {kind: cross, columns: [c, d], buckets: 1000000000}", "line 6: Feature 'c_x_d' has buckets"),
        ("train:\n\xa0 epochs: 1\n  seed: 2", "line 8: mapping values are not allowed here. The file has no-break"),
    ],
)
def test_an_error_gives_the_line(tmp_path, more, message):
    with pytest.raises(sf.SparkfeatError, match=re.escape(f"job.yaml, {message}")):
        load(tmp_path, TEXT + more)


def test_a_key_with_no_value_is_absent_and_a_whole_number_serves_as_a_float(tmp_path):
    config = load(tmp_path, TEXT + "engine:\nspark:\ntrain: {epochs: null, learning_rate: 1}")
    assert config.train == Training(learning_rate=1.0)
    assert isinstance(config.train.learning_rate, float)
    assert (config.engine, config.spark) == ("spark", {})


def test_the_engine_can_be_local(tmp_path):
    assert load(tmp_path, TEXT + "engine: local").engine == "local"


def test_another_encoding_is_refused_and_not_guessed(tmp_path):
    with pytest.raises(sf.SparkfeatError, match="not UTF-8"):
        load(tmp_path, TEXT, "cp1251")


def test_the_shipped_configuration_loads():
    assert sf.Label("delayed", task="binary") in load_config(ROOT / "conf" / "flights.yaml").features


def test_instances_share_no_default():
    Training().hidden.append(1)
    assert Training().hidden == [128, 128]
