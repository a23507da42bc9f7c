import re
import shlex
import tomllib
from pathlib import Path

import pytest

import sparkfeat as sf
from sparkfeat.workflow.cli import main
from tests.helpers import ROOT, run_python
from tests.pages import PAGES, blocks, run_block

PETASTORM_CACHE = "petastorm.spark.converter.parentCacheDirUrl"


@pytest.fixture
def folder(spark, tmp_path, monkeypatch):
    """An empty working directory, for Python and for the JVM, which resolves relative paths by itself."""
    hadoop = spark._jvm.org.apache.hadoop.fs
    files = hadoop.FileSystem.getLocal(spark._jsc.hadoopConfiguration())
    before, cache = files.getWorkingDirectory(), spark.conf.get(PETASTORM_CACHE)
    files.setWorkingDirectory(hadoop.Path(str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    files.setWorkingDirectory(before)
    spark.conf.set(PETASTORM_CACHE, cache)


def run_commands(text):
    """Runs the quick commands. Those that start a JVM, ranks or an install have their own tests."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in text.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "sparkfeat":
            assert main(arguments) == 0, line
        elif program == "make":
            assert arguments[0] in targets, line
        elif program != "pip":
            assert any(one.endswith(".py") and (ROOT / one).is_file() for one in arguments), line


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_the_code_runs(page, spark, folder):
    namespace = {"__name__": "__main__", "spark": spark}
    for language, text in blocks(page):
        if language == "python":
            run_block(text, page, namespace, folder)
        elif language == "yaml":
            Path(text.split()[1]).write_text(text)
        elif language == "sh":
            run_commands(text)
        else:
            assert tomllib.loads(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / name).read_text()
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
