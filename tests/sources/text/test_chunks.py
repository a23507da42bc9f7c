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


@pytest.mark.parametrize("format_", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("options", [{}, {"encoding": "cp1252"}])
def test_a_byte_order_mark_gives_the_encoding(tmp_path, format_, encoding, options):
    (path := tmp_path / f"a.{format_}").write_bytes(("\ufeff" + late_rows(format_, "café")).encode(encoding))
    assert sf.fit(SHOP, path, **options).decode("shop", [4]).tolist() == ["café"]


@pytest.mark.parametrize(("encoding", "bytes_lost"), [("utf-8", 2), ("utf-16", 3)])
def test_a_last_character_that_is_cut_short_is_refused(tmp_path, encoding, bytes_lost):
    (path := tmp_path / "a.csv").write_bytes(late_rows("csv", "café").encode(encoding)[:-bytes_lost])
    with pytest.raises(sf.SparkfeatError, match="a.csv is not in the encoding"):
        sf.fit(SHOP, path)


def test_encodings_have_their_meaning_in_python(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"shop\n\x80\n")
    for encoding, shop in {"latin-1": "\x80", "cp1252": "€", "cp437": "Ç"}.items():
        assert sf.fit(SHOP, path, encoding=encoding).decode("shop", [3]).tolist() == [shop]


def test_a_later_file_has_the_encoding_of_the_fit_and_is_never_misread(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("shop\ncafé\n".encode("cp1252"))
    fitted = sf.fit(SHOP, path, encoding="cp1252")
    path.write_bytes(late_rows("csv", "cafè").encode("cp1252"))
    assert sf.update(fitted, path).decode("shop", [3, 5]).tolist() == ["café", "cafè"]
    path.write_bytes(late_rows("csv", "cafè").encode())
    with pytest.raises(sf.SparkfeatError, match="seems to be in UTF-8.*'cafÃ¨'. Set encoding='utf-8'"):
        sf.update(fitted, path)
    assert sf.update(fitted, path, encoding="utf-8").decode("shop", [3, 5]).tolist() == ["café", "cafè"]
