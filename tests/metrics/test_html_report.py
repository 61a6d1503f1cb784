"""The HTML report."""

import html
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

import mfc_np
from mfc_np import MfcError
from mfc_np.evaluation import evaluate
from tests.support.evaluation_cases import LabelDetector


class ReportPage(HTMLParser):
    """Evaluates a model, and parses the report's tags, links and text."""

    def __init__(self, model, dataset, directory, **options):
        super().__init__()
        self.metrics = evaluate(model, dataset, report=directory, **options)
        self.source = (directory / "index.html").read_text(encoding="utf-8")
        self.tags, self.links, self.text = [], [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "report"


def test_the_report_is_one_self_contained_file(label_detector, scenes, directory):
    label_detector.training = {"losses": [3, 2, 1.5], "steps": 30}
    page = ReportPage(label_detector, scenes, directory, conf=0.05)
    assert [path.name for path in directory.iterdir()] == ["index.html"]
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert page.tags.count("img") == 2 + 1 + 2 * 6  # the classes, the loss, and two thumbnails for each image


def test_names_are_escaped(scenes, directory):
    names = ('"><script>x</script>', r"$\frac{$ {{ 红细胞 }}")
    path = scenes.samples[0].path.rename(scenes.samples[0].path.with_name("a&amp;'b.png"))
    scenes = replace(scenes, classes=names, samples=[replace(scenes.samples[0], path=path), scenes.samples[1]])
    page = ReportPage(LabelDetector(names), scenes, directory, conf=0.05)
    assert "script" not in page.tags
    assert all(text in page.text for text in (*names, "a&amp;'b.png"))


def test_the_report_names_its_data_set(label_detector, scenes, directory):
    assert "scenes, all images: 6 images" in ReportPage(label_detector, scenes, directory, conf=0.2).text


def test_the_report_has_no_absolute_path(label_detector, scenes, directory, tmp_path):
    assert str(tmp_path) not in ReportPage(label_detector, scenes, directory, conf=0.05).source


def test_a_deleted_image_loses_only_its_thumbnails(label_detector, scenes, directory):
    scenes.samples[1].path.unlink()
    page = ReportPage(label_detector, scenes, directory, conf=0.05)
    assert (page.text.count("no longer be read"), page.tags.count("img")) == (1, 2 + 2 * 5)


def test_every_column_is_defined(label_detector, scenes, directory):
    source = ReportPage(label_detector, scenes, directory, conf=0.2).source
    header = re.search(r"<tr>.*?</tr>", source)[0]
    _, *columns = re.findall(r"<th [^>]*>(.*?)</th>", header)
    assert {"count", "true_count", "count_mae"} < set(columns) <= set(re.findall(r"<dt>(.*?)</dt>", source))


def test_a_pooled_threshold_is_marked(label_detector, scenes, directory):
    page = ReportPage(label_detector, scenes, directory, conf=0.2)
    assert page.source.count("<td>*0.20</td>") == 2 and "* A pooled threshold" in page.text


def test_the_reports_code_stores_a_threshold(label_detector, scenes, directory, model_file, monkeypatch):
    code = html.unescape(
        re.search(r"<pre.*?>(.*?)</pre>", ReportPage(label_detector, scenes, directory).source, re.S)[1]
    )
    monkeypatch.chdir(directory.parent)
    model = mfc_np.load(model_file)
    model.classes = ("red", "blue", *model.classes[2:])
    mfc_np.save(model, "model.h5")
    exec(code.replace("my_data", "scenes"), {})
    assert mfc_np.load("tuned.h5").thresholds["red"] == 0.3


def test_a_report_overwrites_an_earlier_report(label_detector, scenes, directory):
    ReportPage(label_detector, scenes, directory, conf=0.05)
    assert "No image has an error" in ReportPage(label_detector, scenes, directory, conf=0.2).text


@pytest.mark.parametrize("name", ["", "index.html"])
def test_another_index_html_is_refused_before_any_detection(label_detector, scenes, tmp_path, name):
    (tmp_path / "index.html").write_text("my site")
    with pytest.raises(MfcError, match=r"index\.html"):
        evaluate(label_detector, scenes, report=tmp_path / name)
    assert ((tmp_path / "index.html").read_text(), label_detector.calling_threads) == ("my site", [])
