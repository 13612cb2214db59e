import re

import pytest

from tests.support.tools import ROOT
from utilities.formats.chat import ChatParameters
from utilities.formats.lmi import LmiParameters
from utilities.formats.parameters import Parameters
from utilities.settings import Settings


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("options.md", list(Settings.model_fields)),
        ("requests.md", [*LmiParameters.model_fields, *ChatParameters.SYNONYMS]),
        ("openai.md", [*ChatParameters.model_fields.keys() - Parameters.model_fields.keys(), "echo"]),
    ],
)
def test_every_name_is_documented(page, names):
    assert set(names) <= set(re.findall(r"`(?:option\.)?(\w+)`", (ROOT / "docs" / page).read_text()))


def test_the_manual_lists_no_option_that_does_not_exist():
    table = (ROOT / "docs/options.md").read_text().partition("## Environment")[0]
    names = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| ([^|]+)", table, re.MULTILINE)))
    assert set(names) <= set(Settings.model_fields)


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)], page
