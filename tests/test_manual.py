"""The manual lists every option and parameter, and what it quotes or links to exists."""

import ast
import re

import pytest

from tests.support.tools import ROOT
from utilities.formats.anthropic import MessagesParameters
from utilities.formats.chat import ChatParameters
from utilities.formats.lmi import LmiParameters
from utilities.formats.parameters import Parameters
from utilities.formats.pooling.classification import PipelineClassification, VllmMessages
from utilities.formats.pooling.embeddings import OpenAiEmbeddings
from utilities.formats.pooling.rerank import Rerank
from utilities.formats.responses import ResponsesParameters
from utilities.settings import Settings
from utilities.text.reasoning import REASONING_FORMATS
from utilities.text.tools.formats import TOOL_FORMATS


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("options.md", list(Settings.model_fields)),
        ("requests.md", [*LmiParameters.model_fields, *ChatParameters.SYNONYMS]),
        ("openai.md", [*ChatParameters.model_fields.keys() - Parameters.model_fields.keys(), "echo"]),
        ("openai.md", [*ResponsesParameters.model_fields.keys() - Parameters.model_fields.keys()]),
        ("agents.md", [*MessagesParameters.model_fields.keys() - Parameters.model_fields.keys()]),
        ("agents.md", [name for each in (*TOOL_FORMATS, *REASONING_FORMATS) for name in each.parser_names]),
        ("embeddings.md", [*(OpenAiEmbeddings.model_fields | Rerank.model_fields).keys() - {"model"}]),
        ("embeddings.md", [*VllmMessages.model_fields.keys() - {"model"}]),
        ("embeddings.md", [*PipelineClassification.model_fields.keys() - {"model", "is_batch", "is_object"}]),
    ],
)
def test_every_name_is_documented(page, names):
    assert set(names) <= set(re.findall(r"`(?:option\.)?(\w+)`", (ROOT / "docs" / page).read_text()))


def test_the_manual_lists_no_option_that_does_not_exist():
    table = (ROOT / "docs/options.md").read_text().partition("## Environment")[0]
    names = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| ([^|]+)", table, re.MULTILINE)))
    assert set(names) <= set(Settings.model_fields)


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_manuals_links_lead_somewhere():
    patterns = ("*.md", "docs/*.md", "benchmarks/*.md", "tests/*.md", "lib/extra_dependencies/*.md")
    for page in [page for pattern in patterns for page in ROOT.glob(pattern)]:
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert anchor in ["", *anchors_in(target)], page


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}) |" not in readme] == []


@pytest.fixture(scope="module")
def source_nodes():
    files = [ROOT / "model.py", *ROOT.glob("handlers/**/*.py"), *ROOT.glob("utilities/**/*.py")]
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


def test_troubleshooting_quotes_real_messages(source_nodes):
    strings = "\n".join(str(node.value) for node in source_nodes if isinstance(node, ast.Constant))
    messages = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    fixed_parts = [part.strip(" .,") for message in messages for part in message.split("...")]
    assert messages
    assert [part for part in fixed_parts if part not in strings] == []


def test_the_glossary_names_real_classes(source_nodes):
    classes = {node.name for node in source_nodes if isinstance(node, ast.ClassDef)}
    section = (ROOT / "docs/glossary.md").read_text().partition("## Names in the code")[2]
    names = set(re.findall(r"`(\w+)`", section))
    assert names
    assert names - classes == set()
