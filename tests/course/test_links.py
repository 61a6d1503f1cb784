"""Every relative link in the notebooks and the Markdown pages leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import mistune
import pytest

from tests.support.helpers import ROOT
from tests.support.notebooks import NOTEBOOK_PATHS, read_sources

DIRECTORIES = ("docs", "tutorials", "weights", "tests")
PAGES = [*ROOT.glob("*.md"), *NOTEBOOK_PATHS]
PAGES += [page for directory in DIRECTORIES for page in (ROOT / directory).rglob("[!.]*.md")]
parse_markdown = mistune.create_markdown(renderer=None, plugins=["table", "math"])


def walk_nodes(tree):
    for node in tree:
        yield node
        yield from walk_nodes(node.get("children", ()))


def read_nodes(page):
    texts = read_sources(page, "markdown") if page.suffix == ".ipynb" else [page.read_text(encoding="utf-8")]
    return [node for text in texts for node in walk_nodes(parse_markdown(text))]


def iter_anchors(page):
    """The anchors that GitHub gives to a page's headings. A repeated one gets a number."""
    anchor_counts = Counter()
    for heading in (node for node in read_nodes(page) if node["type"] == "heading"):
        text = "".join(node.get("raw", "") for node in walk_nodes([heading]))
        anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        yield f"{anchor}-{anchor_counts[anchor]}" if anchor_counts[anchor] else anchor
        anchor_counts[anchor] += 1


def find_broken_links(page, root):
    """Jupyter serves only what is under the directory in which it started, so a link may not leave `root`."""
    for url in (node["attrs"]["url"] for node in read_nodes(page) if node["type"] in ("link", "image")):
        parts = urlsplit(url)
        target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
        target_exists = target.exists() and target.is_relative_to(root)
        has_anchor = not parts.fragment or (target_exists and unquote(parts.fragment) in iter_anchors(target))
        if not (parts.scheme or (target_exists and has_anchor)):
            yield url


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page_has_no_broken_link(page):
    assert list(find_broken_links(page, ROOT.resolve())) == []


def test_find_broken_links_reports_each_type_of_broken_link(tmp_path):
    root = tmp_path.resolve() / "root"
    root.mkdir()
    (tmp_path / "outside.md").touch()
    (root / "b.md").write_text("# The `cache`, again\n# Twice\n# Twice\n```\n# comment\n```\n")
    valid_links = "[a](b.md#the-cache-again) [a](b.md#twice-1) [a](#top) "
    valid_links += "[a](https://example.com) `[a](code.md)` $f[i](x)$"
    broken_urls = ["gone.md", "b.md#comment", "#bottom", "../outside.md"]
    rows = "".join(f"| [a]({url}) |\n" for url in broken_urls)
    (root / "a.md").write_text(f"# Top\n{valid_links}\n\n| links |\n|---|\n{rows}\n![a](gone.png)")
    assert list(find_broken_links(root / "a.md", root)) == [*broken_urls, "gone.png"]
