"""The docs say what the product does."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from act_rewrite import targets
from act_rewrite.cli import flags
from tests import language
from tests.helpers import FUSED, ROOT, TRANSFORMER, cli, found

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def blocks(text, syntax):
    return re.findall(rf"```{syntax}\n(.*?)```", text, re.DOTALL)


def test_the_table_of_forms_is_current():
    assert page("forms.md").endswith(cli("forms", "--markdown", "-").stdout)


def test_every_option_is_in_the_reference():
    options = (option for group in flags.REWRITE.values() for option in group)
    assert not [
        name
        for each in options
        for name in (*each.opts, *each.secondary_opts)
        if f"`{name}" not in page("cli.md")
    ]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (path.parent / (file or path.name)).read_text("utf-8"), re.M)
        assert anchor in ("", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings))


@pytest.fixture
def a_users_repository():
    shutil.copy(TRANSFORMER, "model.onnx")
    np.savez("samples.npz", input_ids=np.arange(64).reshape(2, 32), attention_mask=np.ones((2, 32)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "files"), [(0, ["summary.md", "report.html"]), (1, ["report.xml", "report.html"])]
)
def test_the_ci_recipes_run(recipe, files, a_users_repository):
    Path("pyproject.toml").write_text(blocks(page("ci.md"), "toml")[0])
    (command,) = re.findall(r"(?:run:|-) (act-rewrite .*)", blocks(page("ci.md"), "yaml")[recipe])
    environment = os.environ | {
        "GITHUB_STEP_SUMMARY": "summary.md",
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
    }
    subprocess.run(command, shell=True, check=True, env=environment)
    assert all(Path(each).stat().st_size for each in [*files, "deploy.onnx"])


def recipe_for(title):
    """Its arguments."""
    return blocks(page("ci.md").split(f"## {title}")[1], "sh")[0].removeprefix("act-rewrite ")


def test_the_recipes_for_text_run():
    language.write("sentences.txt", *language.sentences(24))
    language.tokenizer("minilm/tokenizer.json")
    language.text_model("minilm/onnx/model.onnx")
    language.export("flan-t5")
    for title in ("An embedding model", "An encoder-decoder export"):
        assert cli(*shlex.split(recipe_for(title)), "--no-latency").exit_code == 0
    assert (Path("deploy.onnx").exists(), Path("deploy/tokenizer.json").exists()) == (True, True)


def test_the_examples_of_samples_and_a_score_run():
    Path("mine.py").write_text(blocks(page("inputs.md"), "python")[0] + blocks(page("tasks.md"), "python")[0])
    options = ["--inputs=mine.py", "--score=mine.py", "--max-score-drop=1e-3", "--no-latency", "--dry-run"]
    assert "3 samples from mine.py" in cli(TRANSFORMER, *options).stdout


def test_the_example_of_a_target_works():
    Path("board.toml").write_text(blocks(page("targets.md"), "toml")[0])
    assert cli(FUSED, "--target", "board.toml", "--no-latency").exit_code == 0


def test_every_target_is_described():
    assert not [name for name in targets.names() if f"| `{name}` |" not in page("targets.md")]


def test_the_python_example_runs(a_users_repository, capsys):
    exec(blocks(page("python.md"), "python")[0], {})
    assert capsys.readouterr().out.startswith("pass")


@pytest.mark.slow
def test_adding_a_form_as_the_docs_show_touches_one_file():
    shutil.copytree(ROOT / "act_rewrite", "act_rewrite")
    source, first = Path("act_rewrite/catalog/gelu.py"), 'Form("op", Gelu,'
    source.write_text(
        source.read_text().replace(first, blocks(page("development.md"), "python")[0].strip() + first)
    )

    def run(*arguments):
        command = [sys.executable, "-m", "act_rewrite", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    assert "softsign" in run("forms", "gelu")
    assert "2 sites rewritten" in run(TRANSFORMER, "--gelu=softsign", "--no-latency", "-o", "out.onnx")
    assert "unchanged" in run("out.onnx", "--gelu=softsign", "--no-verify")
    assert "gelu" not in found("out.onnx")
