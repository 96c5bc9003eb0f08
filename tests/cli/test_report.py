import re
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from megatron_mpo import train
from megatron_mpo.cli import main
from megatron_mpo.files import locked
from megatron_mpo.jobs.report.picture import draw
from megatron_mpo.jobs.report.results import read_curves
from tests.support import rows, runs
from tests.support.ranks import on_ranks


def write_run(folder, scale):
    folder.mkdir()
    lines = [{"step": n, "loss": scale / n, "loss/sft": 1.0, "loss/sigmoid": None, "grad_norm": n} for n in (1, 2, 4)]
    path = rows.write_jsonl(folder / "metrics.jsonl", [*lines, {"eval/step": 4, "eval/loss": 0.3}])
    path.write_text(path.read_text() + '{"step": 5, "lo')
    return folder


def test_each_run_has_its_values_in_each_panel(tmp_path):
    folders = [write_run(tmp_path / name, scale) for name, scale in (("one", 1), ("two", 2))]
    figure = draw({folder.name: read_curves(folder) for folder in folders})
    assert [axes.get_title() for axes in figure.axes] == ["Loss", "Loss terms", "Gradient norm"]
    drawn = {tuple(map(tuple, line.get_xydata().tolist())) for line in figure.axes[0].lines}
    assert drawn == {((1, 1), (2, 0.5), (4, 0.25)), ((1, 2), (2, 1), (4, 0.5)), ((4, 0.3),)}
    main(["report", *map(str, folders)])
    assert (tmp_path / "one/report.png").read_bytes().startswith(b"\x89PNG")


def test_an_online_runs_metrics_are_drawn(tmp_path):
    step = {"step": 1, "reward": 0.1, "rewards/answer/mean": 0.2, "entropy": 0.3, "sampling/staleness": 0.4}
    held_out = {"eval/step": 1, "eval/generated/accuracy": 0.5, "eval/sources/a/generated/accuracy": 0.6}
    figure = draw({"run": read_curves(rows.write_jsonl(tmp_path / "metrics.jsonl", [step, held_out]))})
    drawn = {axes.get_title(): {line.get_ydata()[0] for line in axes.lines} for axes in figure.axes}
    assert drawn == {"Rewards": {0.1, 0.2}, "Accuracy": {0.5}, "Entropy": {0.3}, "Sampling": {0.4}}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("losses", [(1e308, -1e308, 1.0), (1e-308, 1e-308, 1e308, 1e99), (5e-324, 0, 3e-323)], ids=str)
def test_a_run_with_extreme_values_is_reported(losses, tmp_path):
    rows.write_jsonl(tmp_path / "metrics.jsonl", [{"step": n + 1, "loss": each} for n, each in enumerate(losses)])
    for name in ("curves.svg", "page.html"):
        main(["report", str(tmp_path), "--output", str(tmp_path / name)])
    count, page = sum(abs(each) == 1e308 for each in losses), (tmp_path / "page.html").read_text()
    assert re.findall(r"(\d) beyond ±1e\+100", page) == [str(count)] * bool(count) and "nan," not in page


def test_a_report_that_another_job_is_writing_is_refused(tmp_path):
    output = write_run(tmp_path / "run", 1) / "report.html"
    with locked(output), ThreadPoolExecutor() as pool, pytest.raises(SystemExit, match="is writing"):
        pool.submit(main, ["report", "--html", str(output.parent)]).result()
    assert not output.exists()


def test_a_runs_name_is_not_drawn_as_mathematics(tmp_path):
    curves = read_curves(write_run(tmp_path / "run", 1))
    (legend,) = draw({"lr$1e-6$": curves, "other": curves}).legends
    assert (legend.get_texts()[0].get_text(), legend.get_texts()[0].get_parse_math()) == ("lr$1e-6$", False)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot be read"), ("", "no steps yet"), ("[]\n", ":1 is not")]
)
def test_a_folder_that_is_no_run_is_refused(content, message, tmp_path):
    if content is not None:
        (tmp_path / "metrics.jsonl").write_text(content)
    with pytest.raises(SystemExit, match=message):
        main(["report", str(tmp_path)])


def _with_wandb(cfg):
    """Train twice with a mock of wandb. The second run resumes the first."""
    wandb = sys.modules["wandb"] = types.ModuleType("wandb")
    wandb.__spec__, wandb.init = mock.Mock(), mock.Mock()
    train(cfg)
    train(cfg)
    return [call.kwargs["id"] for call in wandb.init.call_args_list], [
        call.args[0] for call in wandb.init.return_value.log.call_args_list
    ]


def test_wandb_gets_every_step_as_one_run(checkpoint, tmp_path):
    data, run = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0])), tmp_path / "run"
    cfg = runs.config(checkpoint("qwen3"), data, train_iters=2, exit_interval=1, save=run, load=run, wandb_project="p")
    ids, logged = on_ranks(1, _with_wandb, cfg)[0]
    assert ids == [ids[0]] * 2 and logged == runs.steps_of(run)
