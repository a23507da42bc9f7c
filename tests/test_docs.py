import ast
import inspect
import pkgutil
import re
import tomllib

import pytest

import sparkfeat as sf
from docs import make_reference
from tests.examples import OTHER_MODULES
from tests.helpers import ROOT, run_python
from tests.pages import API_PAGES, DOCS, OTHER_PAGES, PAGES, blocks, run_block, run_page


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in OTHER_PAGES if blocks(page)], ids=lambda page: page.stem)
def test_the_code_runs(page, spark, folder):
    assert run_page(page, spark, folder)


def without_code(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)]+)\)", without_code(page)):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", without_code(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.is_file(), file
        assert not anchor or anchors(file).count(anchor) == 1, (file, anchor)


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {file for page in (index, DOCS / "api" / "README.md") for file, _ in links(page)}
    assert listed == {page.resolve() for page in DOCS.rglob("*.md") if page != index}


def test_the_pages_that_the_package_names_exist():
    for path in (ROOT / "sparkfeat").rglob("*.py"):
        for name in re.findall(r"docs/[\w/-]+\.md", path.read_text()):
            assert (ROOT / name).is_file(), (path, name)


def test_the_table_of_formats_has_the_version_that_each_is_written_in():
    source = "".join(path.read_text() for path in (ROOT / "sparkfeat").rglob("*.py"))
    written = re.findall(r'Format\("(sparkfeat\.[\w-]+)", (\d+)\)', source)
    page = (DOCS / "reference" / "formats.md").read_text()
    documented = re.findall(r"^\| `(sparkfeat\.[\w-]+)` \| (\d+) \|", page, re.MULTILINE)
    assert documented
    assert sorted(documented) == sorted(written)


@pytest.mark.parametrize("name", ["architecture.md", "development.md"])
def test_the_files_that_contributors_are_sent_to_exist(name):
    folders = [ROOT / name for name in ("", "sparkfeat", "sparkfeat/workflow", "sparkfeat/workflow/training")]
    for path in re.findall(r"`([\w/]+\.py)`", without_code(DOCS / name)):
        assert any((folder / path).is_file() for folder in folders), path


def test_the_reference_is_up_to_date():
    is_current = {page.name: page.read_text() for page in API_PAGES} == make_reference.render()
    assert is_current, "docs/api is stale. Run `make docs`."


def test_the_reference_has_every_exported_name():
    headings = re.findall(r"^## (.+)", "".join(page.read_text() for page in API_PAGES), re.MULTILINE)
    for path in (ROOT / "sparkfeat").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        public_module = "sparkfeat" if module == "sparkfeat.features" else module
        for names in re.findall(r"^__all__ = (\[.*?\])", path.read_text(), re.MULTILINE | re.DOTALL):
            assert [name for name in ast.literal_eval(names) if f"{public_module}.{name}" not in headings] == []


@pytest.mark.parametrize("module", OTHER_MODULES)
def test_the_reference_has_the_defaults_that_python_sees(module):
    for public in make_reference.entries(module):
        for entry in [public, *public.members]:
            if not entry.signature or not entry.name.startswith(module):
                continue
            parameters = inspect.signature(pkgutil.resolve_name(entry.name)).parameters.values()
            expected = [f"{found.name}={found.default!r}" for found in parameters if found.default is not found.empty]
            written = re.findall(r"\w+=(?:\(.*?\)|[^,)]+)", entry.signature)
            assert sorted(written) == sorted(expected), entry.name


def test_a_new_process_finds_an_outside_kind_by_its_entry_point(spark, tmp_path):
    from sparkfeat.spark import FeatureEncoder

    page = DOCS / "architecture.md"
    (_, module), _, (_, project), *_ = blocks(page)
    run_block(module, page, namespace := {"__name__": "__main__"}, tmp_path)
    df = spark.createDataFrame([(1.0,), (9.0,)], "amount double")
    fitted = FeatureEncoder([namespace["Magnitude"]("amount", base=2), sf.Numeric("amount", name="n")]).fit(df).fitted
    fitted.save(tmp_path / "features")

    ((group, entries),) = tomllib.loads(project)["project"]["entry-points"].items()
    (tmp_path / "magnitude.py").write_text(module)
    (installed := tmp_path / "magnitude-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: magnitude\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()))
    code = """
        import sparkfeat as sf
        sys.path.append(sys.argv[1])
        print(sf.FittedFeatures.load(sys.argv[1] + "/features").encode({"amount": [1, 5, 99]})["x_cat"].tolist())
    """
    assert run_python(code, tmp_path, without=["pyspark"]) == "[[2], [4], [5]]"
