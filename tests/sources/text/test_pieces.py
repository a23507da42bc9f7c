"""Every byte of a file must decode."""

import pytest

import sparkfeat as sf

SHOP = [sf.Categorical("shop")]
FORMS = {"csv": ("shop\n", "{}\n"), "json": ("", '{{"shop": "{}"}}\n')}


def late_rows(format_, *shops):
    """These shops, after more than 256 KiB of another."""
    header, row = FORMS[format_]
    return header + row.format("x" * 1000) * 300 + "".join(map(row.format, shops))


@pytest.mark.parametrize("format_", FORMS)
@pytest.mark.parametrize("options", [{}, {"encoding": "utf-8"}, {"encoding": "utf-8", "bad_rows": "skip"}])
def test_late_bytes_of_another_encoding_are_refused(tmp_path, format_, options):
    (path := tmp_path / f"a.{format_}").write_bytes(late_rows(format_, "café", "cafè").encode("cp1252"))
    with pytest.raises(sf.SparkfeatError, match=rf"a.{format_} is not in the encoding utf-8: .*caf\\xe9.*cp1252"):
        sf.fit(SHOP, path, **options)


def test_the_right_encoding_keeps_the_values_apart(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(late_rows("csv", "café", "cafè").encode("cp1252"))
    assert sf.fit(SHOP, path, encoding="cp1252").decode("shop", [4, 5]).tolist() == ["cafè", "café"]


def test_a_stored_replacement_character_is_read_once_the_encoding_is_named(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("shop\ncaf\ufffd\n".encode())
    with pytest.raises(sf.SparkfeatError, match="lost before it was saved.*encoding='utf-8'"):
        sf.fit(SHOP, path)
    assert sf.fit(SHOP, path, encoding="utf-8").decode("shop", [3]).tolist() == ["caf\ufffd"]
