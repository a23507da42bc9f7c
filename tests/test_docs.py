import re
import tomllib

import pytest

import sparkfeat as sf
from tests.helpers import ROOT, run_python
from tests.pages import OTHER_PAGES, PAGES, blocks, run_block, run_page


@pytest.mark.parametrize("page", [page for page in OTHER_PAGES if blocks(page)], ids=lambda page: page.stem)
def test_the_code_runs(page, spark, folder):
    assert run_page(page, spark, folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / name).read_text(errors="replace")
        headings = [one.lower().replace(" ", "-") for one in re.findall(r"^#+ (.+)", text, re.MULTILINE)]
        assert anchor in ["", *headings], (name, anchor)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_a_new_process_finds_an_outside_kind_by_its_entry_point(spark, tmp_path):
    from sparkfeat.spark import FeatureEncoder

    page = ROOT / "docs" / "adding-a-kind.md"
    (_, module), _, (_, project) = blocks(page)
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
