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


def test_another_encoding_is_refused_and_not_guessed(tmp_path):
    with pytest.raises(sf.SparkfeatError, match="not UTF-8"):
        load(tmp_path, TEXT, "cp1251")


def test_the_shipped_configuration_loads():
    assert sf.Label("delayed", task="binary") in load_config(ROOT / "conf" / "flights.yaml").features


def test_instances_share_no_default():
    Training().hidden.append(1)
    assert Training().hidden == [256, 128]
