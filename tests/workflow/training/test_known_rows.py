"""A warm start tells the rows that the earlier run had from those that only look like them."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.fitted.embeddings import former_ids, records_of
from sparkfeat.sources.open import open_source
from sparkfeat.workflow.training.known_rows import RowHashes, choose_rows
from sparkfeat.workflow.training.splits import Split

LABEL = sf.Label("sold", task="binary")


def choice_for(features, before, now, holdout=0.0):
    def encoded(rows, fitted):
        return Split.of(open_source(rows, fitted, fitted._input_columns, {}), fitted).source

    fitted = sf.fit(features, before)
    refitted = sf.refit(fitted, now)
    former = former_ids(refitted, records_of(fitted))
    return choose_rows(RowHashes.of(encoded(before, fitted)), former, encoded(now, refitted), None, holdout)


def known(values, min_count):
    counts = values.value_counts()
    return set(counts.index[counts >= min_count])


@settings(max_examples=5, deadline=None, derandomize=True)
@given(seed=st.integers(0, 99), stride=st.integers(100, 400))
def test_old_rows_are_found_in_any_order_whatever_the_refit_has_changed(seed, stride):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"item": np.arange(800) // 9 + random.integers(30, size=800), "price": random.random(800)})
    rows["tags"] = [random.integers(200, size=size).tolist() for size in random.integers(3, size=800)]
    rows["sold"] = random.integers(2, size=800)
    features = [
        sf.TargetEncoded("item", target="sold", name="rate"),
        sf.Categorical("item", min_count=5),
        sf.Sequence(sf.Categorical("tags", min_count=2)),
        sf.Numeric("price"),
        LABEL,
    ]
    now = rows[stride : stride + 400].sample(frac=1, random_state=seed)
    skipped = now.index[choice_for(features, rows[:400], now).skipped]
    new_items = known(now["item"], 5) - known(rows["item"][:400], 5)
    new_tags = known(now["tags"].explode(), 2) - known(rows["tags"][:400].explode(), 2)
    learnt = now.index[(now.index < 400) & ~now["item"].isin(new_items) & now["tags"].map(new_tags.isdisjoint)]
    assert set(skipped) <= set(learnt)
    assert len(skipped) == len(learnt) - len(learnt) // 5


def test_a_row_whose_label_was_corrected_is_trained_on_again():
    rows = pd.DataFrame({"price": np.arange(500.0), "sold": np.arange(500) % 2})
    now = rows[100:].copy()
    now.loc[100:149, "sold"] = 1 - now["sold"]
    skipped = now.index[choice_for([sf.Numeric("price"), LABEL], rows[:300], now).skipped]
    assert set(skipped) < set(range(150, 300))
    assert len(skipped) == 150 - 150 // 5


def test_new_rows_that_look_like_old_ones_are_not_skipped():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"shop": random.integers(3_000, size=4_000), "sold": random.random(4_000) < 0.1})
    assert not len(choice_for([sf.Categorical("shop"), LABEL], rows[:2_000], rows[2_000:]).skipped)


def test_rows_with_common_inputs_can_all_be_held_out():
    rows = pd.DataFrame({"shop": np.arange(600) % 3, "sold": np.arange(600) % 2})
    choice = choice_for([sf.Categorical("shop"), LABEL], rows, rows, holdout=0.2)
    assert (len(choice.held_out), len(choice.skipped)) == (120, 0)
