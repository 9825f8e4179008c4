"""The report, in headless Chromium."""

import json
import random
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from grpokit.cli.main import main
from grpokit.evaluation.accuracy import summarise_answers
from grpokit.runs.charts import chart
from grpokit.runs.progress import ProgressView
from grpokit.storage.folder import RunFolder

HOSTILE = "</pre><script>document.title='hacked'</script><img src=x onerror=\"document.title='hacked'\">\x1b[2J"


def write_run(path, steps=30, problems=60, text=HOSTILE):
    """A finished run that gets better, with half of its completions cut off."""
    rng, folder = random.Random(0), RunFolder(path)
    path.mkdir()
    folder.write("run.json", {"format_version": 1, "state": "finished", "chosen": {"backend": "transformers"}})
    names = "reward accuracy format_rate signal_rate entropy kl loss learning_rate rewards/mine/mean time/rollout"
    fixed = {"step_time": 3, "completions/clipped_ratio": 0.6, "completions/mean_length": 20}
    rows = [{"step": s, **{n: rng.uniform(0.5, 0.6) for n in names.split()}, **fixed} for s in range(1, steps + 1)]
    folder.append("metrics.jsonl", rows)
    samples = (
        {"step": s, "group": g, "prompt": [{"role": "user", "content": f"Q{s}.{g} {text}"}], "completion": text}
        | {"answer": "1", "correct": bool(g * row), "reward": g * row, "advantage": 0.5, "rewards": {"mine": None}}
        for s in range(1, steps + 1)
        for g in range(2)
        for row in range(4)
    )
    folder.append("samples.jsonl", samples)
    for when, every in (("before", 6), ("after", 2)):
        results = [
            {"question": f"P{n}. {text}", "answer": str(n), "completion": text, "formatted": True, "cut_off": False}
            | {"correct": n % every == 0, "lenient_correct": n % every == 0, "length": 9, "columns": {HOSTILE: n % 2}}
            for n in range(problems)
        ]
        results = [result | {"value": result["correct"], "weight": 1} for result in results]
        summary = {"format_version": 2, "measure": "accuracy", "n": problems} | summarise_answers(results)
        folder.write(f"eval_{when}.json", summary | {"problems": results})
    return path


@pytest.fixture(scope="module")
def browser(program):
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=flags)


@pytest.fixture
def show(browser):
    """Open a report. It must ask for no other file, and log no error."""
    page, faults = browser.new_page(), []
    page.on("request", lambda request: request.url.endswith(".html") or faults.append(request.url))
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    yield lambda *runs: (main(["report", *map(str, runs)]), page.goto((runs[0] / "report.html").as_uri()), page)[-1]
    page.close()
    assert not faults


def test_the_verdict_comes_first_and_every_part_is_there(show, tmp_path):
    page = show(write_run(tmp_path / "run"))
    assert page.locator("h1 + div").inner_text().startswith("Better: the model now gets 50.0% of 60 held-out")
    titles = set(page.locator("figure:has(polyline) figcaption").all_inner_texts())
    assert {"mine mean of 3", "KL mean of 3", "Entropy mean of 3", "Loss mean of 3", "Learning rate"} < titles
    assert "Raise max_completion_length" in page.locator(".alarm").inner_text()
    assert page.locator("progress").count() == 2
    page.set_viewport_size({"width": 360, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach(item => item.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_filters(show, tmp_path):
    page = show(write_run(tmp_path / "run"))
    page.select_option("#problems select", "gained")
    assert page.locator("#problems details:visible").count() == 20
    page.select_option("#groups select", "signal")
    page.fill("#groups input", "q17.")
    group = page.locator("#groups details:visible")
    group.locator("summary").click()
    assert "step 17 · 3/4 right" in group.inner_text()
    assert "reward 3 · advantage +0.50" in group.inner_text()


def test_a_hostile_completion_stays_text_there_and_in_the_terminal(show, tmp_path, capsys):
    page = show(write_run(tmp_path / "run"))
    assert (page.title(), page.locator("script").count(), page.locator("img").count()) == ("run · grpokit", 1, 0)
    assert set(page.locator("pre").all_text_contents()) == {HOSTILE.replace("\x1b", "\\x1b")}
    ProgressView(0, 9).advance(1, RunFolder(tmp_path / "run").read_lines("samples.jsonl"))
    shown = capsys.readouterr().err
    assert ("\\x1b[2J" in shown, "\x1b" in shown) == (True, False)


def test_runs_are_overlaid_and_a_crashed_one_has_no_verdict(show, tmp_path):
    crashed = write_run(tmp_path / "crashed", steps=5)
    (crashed / "eval_after.json").unlink()
    (crashed / "run.json").write_text(json.dumps({"format_version": 1, "state": "running"}))
    for log in ("metrics.jsonl", "samples.jsonl"):
        with (crashed / log).open("a") as file:
            file.write('{"step": 6, "rew')
    page = show(crashed, write_run(tmp_path / "whole"))
    first, second = page.locator(".verdict").all_inner_texts()
    assert ("crashed No verdict" in first, "whole Better" in second) == (True, True)
    assert page.locator("figure").first.locator("polyline").count() == 2


def test_a_damaged_evaluation_costs_only_the_verdict(show, tmp_path):
    (write_run(tmp_path / "run") / "eval_before.json").write_text("{")
    assert (
        show(tmp_path / "run").locator(".verdict").inner_text().startswith("No verdict: eval_before.json is not JSON")
    )


def test_a_long_run_with_long_texts_has_a_small_report(tmp_path):
    run = write_run(tmp_path / "run", steps=200, problems=400, text="<&é> " * 400)
    shutil.copy(write_run(tmp_path / "long", steps=10_000, text="") / "metrics.jsonl", run)
    main(["report", str(run)])
    assert 1e6 < (run / "report.html").stat().st_size < 10e6


def test_a_folder_that_is_no_run_is_refused(refusal, tmp_path):
    assert "Name a run's output_dir" in refusal(main, ["report", str(tmp_path)])


def test_a_stopped_run_on_labels_shows_its_stages_each_label_and_the_confusions(show, tmp_path):
    run = write_run(tmp_path / "run")
    (run / "run.json").write_text(json.dumps({"format_version": 1, "state": "interrupted"}))
    (run / "eval_after.json").rename(run / "eval_warm_start.json")
    for file in run.glob("eval_*.json"):
        scores = json.loads(file.read_text())
        for n, result in enumerate(scores["problems"]):
            gold = ["even", "odd"][n % 2]
            result |= {
                "answer_kind": "label",
                "answer": gold,
                "prediction": gold if result["correct"] else HOSTILE[:40],
            }
        file.write_text(json.dumps(scores))
    page = show(run)
    assert "grpokit finish" in page.locator(".verdict").inner_text()
    rows = [row.split("\t") for row in page.locator("#labels .list tr").all_inner_texts()]
    assert rows == [
        ["label", "rows", "before", "after the warm start"],
        ["odd", "30", "0%", "0%"],
        ["even", "30", "33%", "100%"],
    ]
    assert page.locator("#confusions td").all_text_contents() == ["odd", HOSTILE[:40], "30"]


@given(st.lists(st.sampled_from([0, 1e-5, 0.5, 0.97, 0.99999, 1]) | st.floats(0, 1), min_size=1, max_size=50))
def test_the_axis_of_a_share_stays_between_none_and_all(values):
    drawn = chart(
        "", "share", [[{"step": n, "share": value} for n, value in enumerate(values, 1)]], ".0%", is_noisy=True
    )
    assert all(0 <= float(label.rstrip("%")) <= 100 for _, label in drawn.y_ticks)
