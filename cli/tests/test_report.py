import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from transformers import TrainerCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from trainboost_cli.report.charts import line_chart

HOSTILE = "</pre><script>alert(1)</script><img src=x>\x1b[2J\u202e"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    def lines(self):
        return [attributes["points"].split() for tag, attributes in self.tags if tag == "polyline"]


def test_the_report_has_the_run_and_users_text_stays_text(cli, model, monkeypatch):
    reported = []

    class Tracker(TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            reported.extend([logs["loss"]] if "loss" in logs else [])

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "tensorboard", Tracker)
    Path("rows.jsonl").write_text((json.dumps({"question": HOSTILE, "answer": "a", HOSTILE: 1}) + "\n") * 5)
    flags = ["--max_steps", 3, "--logging_steps", 1, "--eval_fraction", 0.2, "--report_to", "tensorboard"]
    flags += ["--sample_prompt", HOSTILE, "--run_name", HOSTILE, "--hub_token", "hf_secret"]
    status, out, _ = cli("train", "--model", model, "--data", "rows.jsonl", "--output", "run", *flags)
    html = Path("run/report.html").read_text()
    page = Page(html)
    assert status == 0
    for shown in (out, page.text):
        assert "<script>alert(1)</script><img src=x>\\x1b[2J" in shown
        assert not {"\x1b", "\u202e"} & set(shown)
    assert not any(tag in ("script", "img", "link") or {"src", "href"} & found.keys() for tag, found in page.tags)
    assert "hf_secret" not in html
    assert [len(line) for line in page.lines()] == [3, 2, 3, 3, 3]
    for text in ("lm_head: 1 module, ran", "trainboost-fused-ops", "transformers", "max_steps", "4, and 1 held out"):
        assert text in page.text
    losses = [float(line.split(",")[1]) for line in Path("run/steps.csv").read_text().splitlines()[1:]]
    assert losses == pytest.approx(reported, rel=1e-4)


@pytest.mark.parametrize("values", [[0.0], [2.5] * 3, [1, float("nan"), 1e9], list(range(50_000))], ids=len)
def test_any_curve_stays_inside_its_chart(values):
    (line,) = Page(line_chart("Loss", {"loss": list(enumerate(values, 1))}, from_zero=False)).lines()
    assert 1 <= len(line) <= 200
    assert all(0 < float(x) < 420 and 0 < float(y) < 240 for x, y in (point.split(",") for point in line))
