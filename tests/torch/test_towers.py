import copy

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor, load_run, save_run
from tests.helpers import fit, update

ROWS = {
    "user": [1, 2, 3],
    "age": [20, 30, 50],
    "seen": [["a", "b"], [], ["c"]],
    "genre": ["x", "y", "x"],
    "film": ["a", "b", "a"],
    "year": [1.0, 2.0, 4.0],
}
FITTED = fit(
    [
        sf.Categorical("user"),
        sf.Numeric("age"),
        sf.Sequence(sf.Categorical("seen", vocabulary="films")),
        sf.Categorical("genre"),
        sf.Categorical("film", vocabulary="films"),
        sf.Numeric("year"),
    ],
    ROWS,
)
BATCH = FITTED.encode(ROWS)
USER, FILM = ["user", "age", "seen"], ["genre", "film", "year"]
CATALOGUE = {name: ROWS[name] for name in FILM}


class Tower(nn.Module):
    def __init__(self, embed):
        super().__init__()
        self.embed, self.layer = embed, nn.Linear(embed.output_dim, 3)

    def forward(self, batch):
        return nn.functional.normalize(self.layer(self.embed(batch)))


def both_towers(fitted):
    embed = FeatureEmbedding(fitted, dim=4, numeric="periodic")
    return nn.ModuleDict({"user": Tower(embed.select(USER)), "film": Tower(embed.select(FILM))})


def test_by_name_has_each_id_number_array_and_sequence():
    rows = {"at": ["2024-07-01"], "size": [[1.0, 2.0]], "pulse": [[1.0, 2.0]], "title": ["a b"]}
    features = [
        sf.Timestamp("at", parts=["hour", "time_of_day"]),
        sf.Sequence(sf.Numeric("pulse")),
        sf.Numeric("size"),
        sf.Text("title", max_length=4),
    ]
    fitted = fit(features, rows)
    embed = FeatureEmbedding(fitted, dim=3)
    parts = embed.by_name(fitted.encode(rows))
    widths = {"at_hour": 3, "title": 3, "at_time_of_day_sin": 1, "at_time_of_day_cos": 1, "size": 2, "pulse": 1}
    assert [(name, part.shape[1]) for name, part in parts.items()] == list(widths.items())
    steps, mask = embed.select(["title"]).steps(fitted.encode(rows), "title")
    assert mask.tolist() == [[True, True, False, False]]
    torch.testing.assert_close(steps[:, :2].mean(1), parts["title"])


@pytest.mark.parametrize("sparse", [False, True])
def test_training_one_tower_moves_the_rows_that_the_other_shares(sparse):
    embed = FeatureEmbedding(FITTED, dim=4, sparse=sparse)
    optimiser = torch.optim.SGD(embed.parameters(), lr=1)
    user, film = embed.select(USER), embed.select(FILM)
    before = {name: embed.table(name).clone() for name in ("user", "film")}
    film(BATCH).sum().backward()
    optimiser.step()
    assert torch.equal(user.table("user"), before["user"])
    torch.testing.assert_close((before["film"] - user.table("seen"))[:, 0], torch.tensor([0.0, 0, 0, 2, 1, 0]))


def test_a_selection_of_a_selection_takes_the_batches_of_all_three():
    embed = FeatureEmbedding(FITTED, dim=4, numeric="linear")
    inner = embed.select(FILM).select(["film", "year"])
    parts = embed.by_name(BATCH)
    for names in (list(ROWS), FILM, ["film", "year"]):
        torch.testing.assert_close(
            inner(FITTED.select(names).encode(ROWS)), torch.cat([parts["film"], parts["year"]], 1)
        )
    with pytest.raises(sf.SparkfeatError, match=r"x_cat must have the shape \[rows, 1\]"):
        inner({"x_cat": np.ones((1, 7), int), "x_num": np.ones((1, 1), np.float32)})


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, lambda values: values[1:]])
def test_a_tower_refuses_the_batch_of_another_selection_of_the_same_widths(convert):
    def batch(names):
        return {key: convert(values) for key, values in FITTED.select(names).encode(ROWS).items()}

    own = ["film", "year"]
    for tower in (FeatureEmbedding(FITTED).select(own), FeatureEmbedding(FITTED.select(own))):
        assert tower(batch(own)).shape[1] == tower.output_dim
        with pytest.raises(sf.SparkfeatError, match="x_cat holds 'genre', but this module reads 'film'"):
            tower(batch(["genre", "year"]))
        with pytest.raises(sf.SparkfeatError, match="x_num holds 'age', but this module reads 'year'"):
            tower(batch(["film", "age"]))


def test_a_tower_takes_columns_that_were_cut_out_by_hand_but_no_wider_batch_of_others():
    embed = FeatureEmbedding(FITTED)
    genre = embed.select(["user", "genre"]).select(["genre"])
    assert torch.equal(genre({"x_cat": BATCH["x_cat"][:, 1:2]}), genre(BATCH))
    with pytest.raises(sf.SparkfeatError, match="x_cat holds 'genre', 'film', but this module reads 'genre'"):
        genre(FITTED.select(["genre", "film"]).encode(ROWS))


def test_a_model_of_two_towers_is_saved_copied_and_pickled_with_its_sharing(tmp_path):
    towers = both_towers(FITTED)
    save_run(tmp_path, towers, FITTED)
    torch.save(towers, tmp_path / "whole.pt")
    copies = [
        load_run(tmp_path, both_towers)[0],
        copy.deepcopy(towers),
        torch.load(tmp_path / "whole.pt", weights_only=False),
    ]
    for other in copies:
        assert [torch.equal(other[name](BATCH), towers[name](BATCH)) for name in towers] == [True, True]
        assert other["user"].embed.table("seen").data_ptr() == other["film"].embed.table("film").data_ptr()


def test_a_saved_tower_holds_only_its_own_rows_and_loads_however_it_is_built(tmp_path):
    tower = both_towers(FITTED)["film"].eval()
    save_run(tmp_path, tower, FITTED.select(FILM))
    assert len(tower.state_dict()["embed.tables.by_width.4.weight"]) == 5 + 6
    builders = [lambda fitted: Tower(FeatureEmbedding(fitted, dim=4, numeric="periodic")), both_towers(FITTED)["film"]]
    for network in builders:
        np.testing.assert_allclose(
            Predictor.load(tmp_path, network).predict(CATALOGUE), tower(BATCH).detach(), atol=1e-6
        )
    with pytest.raises(sf.SparkfeatError, match="saved shape"):
        load_run(tmp_path, Tower(FeatureEmbedding(FITTED, dim=5, numeric="periodic").select(FILM)))
    with pytest.raises(sf.SparkfeatError, match="network="):
        load_run(tmp_path)
    with pytest.raises(sf.SparkfeatError, match=r"goes with fitted.select\(names\)"):
        save_run(tmp_path, tower, FITTED.select(USER))


@pytest.mark.parametrize("has_layers", [False, True])
def test_a_tower_of_standard_layers_needs_no_code(has_layers, tmp_path):
    tower = FeatureEmbedding(FITTED, dim={"seen": 2}, pooling="max", numeric="piecewise").select(USER)
    if has_layers:
        block = nn.Sequential(nn.BatchNorm1d(5, eps=0.5), nn.LeakyReLU(0.3), nn.Dropout(), nn.GELU("tanh"))
        tower = nn.Sequential(tower, nn.Linear(tower.output_dim, 5, bias=False), block, nn.LayerNorm(5, eps=0.1))
    save_run(tmp_path, tower.eval(), FITTED.select(USER))
    np.testing.assert_allclose(Predictor.load(tmp_path).predict(ROWS), tower(BATCH).detach(), atol=1e-6)


def test_a_tower_with_a_hook_is_not_built_again_without_it(tmp_path):
    tower = nn.Sequential(FeatureEmbedding(FITTED).select(FILM))
    tower.register_forward_hook(lambda module, inputs, output: 2 * output)
    save_run(tmp_path, tower, FITTED.select(FILM))
    with pytest.raises(sf.SparkfeatError, match="network="):
        load_run(tmp_path)


@pytest.mark.slow
def test_a_tower_with_frozen_rows_exports(tmp_path):
    tower = both_towers(FITTED)["film"]
    tower.embed.load_vectors("film", ["b"], [[1.0, 2.0, 3.0, 4.0]], freeze=True)
    predictor = Predictor(tower, FITTED.select(FILM))
    predictor.export_onnx(tmp_path / "tower.onnx")
    (vectors,) = onnxruntime.InferenceSession(tmp_path / "tower.onnx").run(None, predictor.fitted.encode(CATALOGUE))
    np.testing.assert_allclose(vectors, tower(BATCH).detach(), atol=1e-6)


def test_a_tower_grows_by_itself_to_the_same_features_of_an_update():
    updated = update(update(FITTED, {"film": ["d"]}, only=["film"]), {"genre": ["z"]}, only=["genre"])
    alone = FeatureEmbedding(FITTED.select(FILM))
    grown = alone.grow(updated.select(FILM))
    assert torch.equal(grown(updated.select(FILM).encode(CATALOGUE)), alone(FITTED.select(FILM).encode(CATALOGUE)))
    assert len(grown.table("film")) == 7
    for other in (updated.select(USER), updated):
        with pytest.raises(sf.SparkfeatError, match="do not descend"):
            alone.grow(other)
    with pytest.raises(sf.SparkfeatError, match="do not descend"):
        FeatureEmbedding(FITTED).grow(updated.select(FILM))


def test_growing_a_selection_tells_that_a_shared_table_is_now_its_own():
    updated = update(FITTED, {"film": ["d"]}, only=["film"])
    film = FeatureEmbedding(FITTED, numeric="linear").select(FILM)
    with pytest.warns(sf.SparkfeatWarning, match="no longer shares the table 'films'"):
        grown = film.grow(updated)
    assert torch.equal(grown(updated.encode(ROWS)), film(BATCH))
    FeatureEmbedding(updated.select(FILM), numeric="linear").load_state_dict(grown.state_dict())


def test_with_separate_tables_a_tower_has_only_its_own_parameters(tmp_path):
    embed = FeatureEmbedding(FITTED, dim=4, separate_tables=True)
    user, genre = embed.select(["user"]), embed.select(["genre", "film"])
    user.requires_grad_(False)
    assert [weight.requires_grad for weight in genre.parameters()] == [True, True]
    genre.load_vectors("film", ["a"], torch.ones(1, 4), freeze=True)
    for tensor in user.state_dict().values():
        tensor.mul_(not tensor.is_floating_point())
    assert not embed.table("user").any()

    updated = update(FITTED, {"film": ["d"]}, only=["film"])
    save_run(tmp_path, embed.grow(updated).select(["genre", "film"]), updated.select(["genre", "film"]))
    np.testing.assert_array_equal(Predictor.load(tmp_path).predict(CATALOGUE), genre(BATCH).detach())


def test_towers_can_be_built_on_the_meta_device():
    with torch.device("meta"):
        assert FeatureEmbedding(FITTED, dim=4).select(FILM).output_dim == 9
