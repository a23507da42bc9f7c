"""How often a user's held-out film is among the best that they have not seen."""

import numpy as np
import pandas as pd

TOP = 20

_USERS_AT_ONCE = 256


def recall(test: pd.DataFrame, user_vectors: np.ndarray, films: pd.Series, film_vectors: np.ndarray) -> float:
    """`test` has the columns movieId and seen. `films` has the movieId of each of `film_vectors`."""
    catalogue = pd.Index(films)
    hits = 0
    for start in range(0, len(test), _USERS_AT_ONCE):
        rows = slice(start, start + _USERS_AT_ONCE)
        scores = user_vectors[rows] @ film_vectors.T  # [users, films]
        for own_scores, film, seen in zip(scores, test["movieId"].iloc[rows], test["seen"].iloc[rows], strict=True):
            places = catalogue.get_indexer([] if seen is None else seen)
            own_scores[places[places >= 0]] = -np.inf
            best = np.argpartition(-own_scores, min(TOP, len(catalogue)) - 1)[:TOP]
            hits += film in catalogue[best]
    return hits / len(test)
