"""What a column's name says about its numbers. Only English names say anything."""

import re

_KEYS = {"id", "ids", "key", "keys", "code", "codes", "zip", "sku", "skus", "uuid", "guid", "uid", "idx", "hash"}
_THINGS = frozenset(
    """
    account ad advertiser agent airport app article author branch brand campaign carrier category channel city class
    client cluster company country county customer department dept device district driver film flight genre group
    household item language location market member merchant model movie office postcode product province publisher
    region route school sector segment seller session shop site state station status store supplier team tenant
    track type user vendor warehouse zone
    """.split()  # noqa: SIM905
)
_SERIALS = {"number", "num", "no", "nr", "nbr"}
_AMOUNTS = frozenset(
    """
    age amount amt area avg balance children cnt cost count depth distance duration height income length max mean min
    n num number people per population price qty quantity rank revenue salary score size sum total volume weight width
    year
    """.split()  # noqa: SIM905
)
_CLASSES = {"label", "labels", "classes", "species", "categories", "stars"}
_TIMES = {"time", "timestamp", "ts", "date", "datetime", "epoch", "unix", "at", "created", "updated", "when"}
_PROSE = {"title", "review", "text", "description", "comment", "query", "body", "message", "summary", "headline"}

_WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+")


def names_a_key(column: str) -> bool:
    """Such as `user_id`, `movieId` and `zipcode`."""
    last = _words(column)[-1]
    stem = re.sub("(id|key|code)$", "", last)
    return last in _KEYS or (stem != last and stem in _THINGS | _KEYS)


def names_a_code(column: str) -> bool:
    """A key, or such as `zone` and `store_number`, but not `price_per_item`."""
    words = _words(column)
    if len(words) > 1 and words[-1] in _SERIALS:
        words.pop()
    return names_a_key(column) or (words[-1] in _THINGS and _AMOUNTS.isdisjoint(words[:-1]))


def names_an_amount(column: str) -> bool:
    """Such as `age` and `num_orders`, or a plural such as `clicks`."""
    words = _words(column)
    is_plural = re.fullmatch("[a-z]{2,}[^sui]s", words[-1])
    return bool(is_plural) or words[0] in _AMOUNTS or words[-1] in _AMOUNTS - _SERIALS


def names_classes(column: str) -> bool:
    return _words(column)[-1] in _CLASSES or names_a_code(column)


def names_a_time(column: str) -> bool:
    return not _TIMES.isdisjoint(_words(column))


def names_prose(column: str) -> bool:
    return _words(column)[-1].removesuffix("s") in _PROSE


def _words(column: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(column)] or [""]
