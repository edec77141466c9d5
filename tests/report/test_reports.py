import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
from markdown_it import MarkdownIt

from tests.helpers import FAST_GELU, TRANSFORMER, build, cli, save

HOSTILE = (
    "<script>alert(1)</script> [bold red]x[/] \x1b[2J\u202e | *a* `b` ![c](http://d) @e\n# f &amp; ]]> \x00"
)
ALL = ["--json=r.json", "--markdown=r.md", "--html=r.html", "--junit=r.xml"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def read(name):
    return Path(name).read_text("utf-8")


def test_names_from_a_model_stay_text_in_every_report():
    model = onnx.load(build(FAST_GELU))
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = HOSTILE
    result = cli(save(model), "--gelu=sigmoid", "--max-abs=0", "--trace", "--verbose", *ALL)
    assert result.exit_code == 1

    visible = HOSTILE.encode("unicode_escape").decode()
    assert visible in result.stdout
    assert not re.search("[\x1b\u202e\x00]", result.output)
    assert visible in ElementTree.parse("r.xml").find(".//failure").text
    for page in (Page(read("r.html")), Page(MarkdownIt("commonmark").enable("table").render(read("r.md")))):
        assert visible in page.text.replace("\u200b", "")
        assert not {"script", "img", "a", "em", "code"} & set(page.tags)


def test_a_hostile_name_in_an_error_stays_text():
    model = onnx.load(build("y = Relu(y)"))
    model.graph.node[0].name = HOSTILE
    assert "\x1b" not in cli(save(model)).stderr


@pytest.mark.parametrize(
    ("options", "exit_code", "counts"),
    [
        (["--max-abs=1", "--max-slowdown=100"], 0, ("5", "0", "0", "0")),
        (["--max-abs=1e-9", "--min-cosine=0"], 1, ("5", "1", "0", "0")),
        (["--range=input_ids=900:999"], 4, ("2", "0", "1", "0")),
        (["--no-verify"], 0, ("2", "0", "0", "1")),
    ],
)
def test_reports_are_written_whatever_the_verdict_with_a_junit_case_for_each_check(
    options, exit_code, counts
):
    result = cli(TRANSFORMER, "--gelu=erf", "-o", "out.onnx", *options, *ALL)
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert (result.exit_code, *map(suite.get, ("tests", "failures", "errors", "skipped"))) == (
        exit_code,
        *counts,
    )
    verdict = result.stdout.split()[0]
    assert read("r.md").startswith(f"## act-rewrite: {verdict}")
    assert f">{verdict}</h1>" in read("r.html")
    assert f'"verdict": "{verdict.lower()}"' in read("r.json")


def test_the_html_report_has_its_plots_and_needs_no_network():
    cli(TRANSFORMER, "--gelu=sigmoid", "--dry-run", "--trace", "--auto", "--time-budget=0.1", "--html=r.html")
    page = Page(read("r.html"))
    assert all(
        title in page.text
        for title in (
            "Candidates",
            "Error of tanh gelu to sigmoid",
            "observed inputs",
            "Drift after each site",
        )
    )
    assert page.tags.count("svg") == 4
    assert not {"src", "href"} & page.attributes
    assert not re.search(r"url\(|https?:|\bnan\b", read("r.html"))


def test_the_terminal_report_fits_one_screen_however_large_the_model():
    nodes = " ".join(f"y{n} = com.microsoft.FastGelu(x)" for n in range(200))
    model = build(nodes, f"(float[N] x) => ({', '.join(f'float[N] y{n}' for n in range(200))})")
    assert len(cli(model, "--gelu=sigmoid", "--max-abs=0").stdout.splitlines()) <= 25
    assert "y199" in cli(model, "--gelu=sigmoid", "--verbose").stdout
