"""The content of `report --html`, as Python's HTML parser reads it. tests/browser opens it in browsers."""

import base64
import io
import json
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from megatron_mpo.cli import main
from tests.support import reports, rows
from tests.support.reports import CLOSING, MARKUP


class Tree(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = ElementTree.TreeBuilder()
        self.handle_data, self.handle_endtag = self.builder.data, self.builder.end

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, {name: value or "" for name, value in attributes})
        if tag in ("meta", "img", "input"):
            self.builder.end(tag)


def page(*folders):
    main(["report", "--html", *map(str, folders)])
    (tree := Tree()).feed((folders[0] / "report.html").read_text(encoding="utf-8"))
    return tree.builder.close()


def text(element):
    return "".join(element.itertext()).strip()


def table(root, section):
    return [list(map(text, row)) for row in root.find(f".//section[@id='{section}']//table").iter("tr")]


def results(root):
    """The rows of each source."""
    sources = root.findall(".//section[@id='sources']/details")
    return {text(each[0]): [list(map(text, row)) for row in each.iter("tr")] for each in sources}


def cards(root):
    """Each worst example's line, and its texts without the template's special tokens, and its pictures' colours."""
    found = {}
    for card in root.findall(".//section[@id='worst']//li"):
        texts = [
            (each.text or "") + "".join((x.text if x.tag == "span" else "") + (x.tail or "") for x in each)
            for each in card.findall(".//div[@class='text']")
        ]
        files = (io.BytesIO(base64.b64decode(each.get("src").partition(",")[2])) for each in card.iter("img"))
        line = int(card.find(".//bdi[@class='origin']").text.rpartition(":")[2])
        found[line] = texts, [Image.open(file).getpixel((9, 9)) for file in files]
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return [reports.write_run(folder / name, steps=5000, lr=lr) for name, lr in ((MARKUP, 0.1), ("other", 0.2))]


@pytest.fixture(scope="module")
def original(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    return folder, reports.evaluate_pairs(folder, checkpoint())


@pytest.fixture
def evaluated(original, tmp_path):
    """A copy of the evaluation and its data, with the paths in run_config.yaml corrected."""
    shutil.copytree(original[0], tmp_path, dirs_exist_ok=True)
    config = tmp_path / "eval/run_config.yaml"
    config.write_text(config.read_text().replace(str(original[0]), str(tmp_path)))
    lines = sorted(rows.read_jsonl(tmp_path / "eval/examples.jsonl"), key=lambda each: each["rewards/margins"])
    return tmp_path / "eval", original[1], [each["line"] for each in lines[:6]]


def test_users_text_stays_text_and_nothing_is_fetched(runs, evaluated):
    root = page(*runs, evaluated[0])
    attributes = [(each.tag, name, value) for each in root.iter() for name, value in each.attrib.items()]
    assert len(root.findall(".//script")) == 1 and not [name for _, name, _ in attributes if name.startswith("on")]
    assert all(value.startswith(("#", "data:image/jpeg")) for _, name, value in attributes if name in ("src", "href"))
    assert CLOSING in [text(each) for each in root.iter("figcaption")]
    assert f"{runs[0].parent.name}/{MARKUP}, training" in map(text, root.iter("bdi"))
    assert MARKUP in text(root.find(".//title")) and CLOSING in text(root.find(".//section[@id='options']"))
    skipped = text(root.find(".//section[@id='skipped']"))
    assert f"{MARKUP} (25)" in skipped and f"{MARKUP}:19: {CLOSING}" in skipped and "and 5 more" in skipped


def test_a_long_curve_is_thinned_and_keeps_its_spikes(runs):
    charts = {text(each[0]): each for each in page(runs[0]).iter("figure")}
    norms, losses = (charts[name] for name in ("grad_norm (log scale)", "loss"))
    values = [json.loads(each.find(".//li").get("data-readings"))["values"].split(";") for each in (norms, losses)]
    assert (len(values[0]), values[0][3089], values[1][1499], values[1][6]) == (5000, "777", "0.0123", "not finite")
    x, y = np.array([point.split(",") for point in norms.find(".//polyline").get("points").split()], float).T
    assert len(x) <= 402 and x[y.argmin()] == 61.8
    assert "1 not finite, first at step 7" in text(charts["loss"])


def test_the_tables_have_the_options_that_differ_and_the_last_results_of_each_source(runs):
    root = page(*runs)
    assert table(root, "options") == [["Option", MARKUP, "other"], ["optimizer.lr", "0.1", "0.2"]]
    assert results(root) == {
        source: [
            ["loss", "Model"],
            [MARKUP, loss],
            ["other", loss],
            ["loss/sft", "Model"],
            [MARKUP, sft],
            ["other", sft],
        ]
        for source, loss, sft in (("All sources", "1", "0.25"), (reports.SOURCE, "0.125", "0.03125"))
    }


def test_the_wrong_pairs_come_worst_first_with_their_own_picture_and_answers(evaluated):
    folder, pairs, wrong = evaluated
    root = page(folder)
    found = cards(root)
    assert list(found) == wrong and "6 of 12 pairs give the rejected" in text(root)
    for line, ((prompt, chosen, rejected), (colour,)) in found.items():
        pair = pairs[line - 1]
        assert pair["question"].removeprefix("<image>\n") in prompt
        assert (chosen, rejected) == (pair["chosen"] + "\n", pair["rejected"] + "\n")
        assert colour == pytest.approx(reports.COLOURS[(line - 1) // 2], abs=3)
    # The 12 pairs have 6 prompts, so the interval is Wilson's for 3 of 6.
    assert table(root, "sources")[:2] == [["rewards/accuracies", "Model"], ["eval", "0.5 (0.1876 to 0.8124)"]]


@pytest.mark.parametrize("change", ["text", "picture", "order", "data moved", "no checksums", "model moved"])
def test_an_example_that_is_not_as_it_was_evaluated_is_never_shown(change, evaluated, capsys):
    folder, pairs, wrong = evaluated
    data, hidden, reason = folder.parent / MARKUP / "pairs.jsonl", wrong, "moved or changed"
    if change == "text":
        rows.write_jsonl(data, [each | {"chosen": "a"} if n == wrong[2] else each for n, each in enumerate(pairs, 1)])
        hidden = [wrong[2]]
    elif change == "picture":
        Image.new("RGB", (64, 64), "white").save(data.parent / pairs[wrong[1] - 1]["image"])
        hidden = [wrong[1]]
    elif change == "order":
        rows.write_jsonl(data, pairs[1:])
    elif change == "data moved":
        data.rename(folder.parent / "elsewhere.jsonl")
    elif change == "no checksums":
        path, reason = folder / "examples.jsonl", "no checksums"
        path.write_text(path.read_text().replace('"checksum"', '"other"'))
    else:
        path, reason = folder / "run_config.yaml", "tokenizer cannot be read"
        path.write_text(path.read_text().replace("pretrained_checkpoint: /", "pretrained_checkpoint: /moved/"))
    root = page(folder)
    assert [line for line, (texts, pictures) in cards(root).items() if not (texts or pictures)] == hidden
    for said in (text(root.find(".//p[@class='warning']")), capsys.readouterr().out):
        assert f"{len(hidden)} of these 6 examples" in said and reason in said


def test_generated_responses_rank_by_reward_and_accuracy_has_its_interval(evaluated):
    folder, _, _ = evaluated
    lines = [
        {key: each[key] for key in ("file", "line", "checksum")} for each in rows.read_jsonl(folder / "examples.jsonl")
    ]
    generated = [each | {"generated/reward": -each["line"], "generated/text": f"{CLOSING}\ud800"} for each in lines]
    (folder / "examples.jsonl").write_text("".join(json.dumps(each) + "\n" for each in generated))
    part = {"examples": 12, "metrics": {"generated/accuracy": 0.5}, "intervals": {"generated/accuracy": [0.25, 0.75]}}
    (folder / "metrics.json").write_text(json.dumps({"format_version": 1, **part, "sources": {MARKUP: part}}))
    root = page(folder)
    assert [(line, texts[-1]) for line, (texts, _) in cards(root).items()] == [
        (line, f"{CLOSING}\\ud800") for line in range(12, 1, -1)
    ]
    assert results(root)[MARKUP][1] == ["eval", "0.5 (0.25 to 0.75)"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.json", None, "has not finished"),
        ("metrics.json", '{"format_version": 2}', "format version 2"),
        ("examples.jsonl", '{"loss": 1}\n', r"examples\.jsonl:1 is damaged"),
    ],
)
def test_an_evaluation_that_cannot_be_read_is_refused(name, content, message, evaluated):
    (path := evaluated[0] / name).unlink()
    if content:
        path.write_text(content)
    with pytest.raises(SystemExit, match=message):
        page(evaluated[0])
