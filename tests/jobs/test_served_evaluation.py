"""eval with --server, on a double of vLLM, and with several samples."""

import json
import statistics

import pytest

from megatron_mpo.cli import main
from megatron_mpo.jobs.report.results import read_results
from megatron_mpo.jobs.report.verdict import weights_of
from tests.support import online, rows
from tests.support.ranks import on_ranks
from tests.support.vllm_double import Double


def evaluated(model, data, output, *flags, ranks=1):
    words = ["eval", "--pretrained-checkpoint", model, "--valid-data-path", data, "--on-policy", "--output", output]
    on_ranks(ranks, main, list(map(str, [*words, "--max-new-tokens", 4, *flags])))
    return rows.read_jsonl(output / "examples.jsonl")


def test_a_server_gives_the_greedy_answers_of_the_ranks_and_several_samples_are_averaged(checkpoint, tmp_path):
    model, data = checkpoint("qwen3"), online.prompts(tmp_path, [0] * 4, answer=["1"] * 4)
    rewards = "--rewards", "tests.support.online:length", "answer"
    local = evaluated(model, data, tmp_path / "local", *rewards)
    with Double(model) as server:
        served = evaluated(model, data, tmp_path / "served", *rewards, "--server", server.url, ranks=2)
        several = evaluated(model, data, tmp_path / "n", *rewards, "--server", server.url, "-n", 3, "--temperature", 1)
        server.card["root"] = "other weights"
        with pytest.raises(AssertionError, match="the served model"):
            evaluated(model, data, tmp_path / "served", *rewards, "--server", server.url)
    assert [each["generated/text"] for each in served] == [each["generated/text"] for each in local]
    assert f"from {model}," in weights_of(read_results(tmp_path / "served", "eval"))
    for line in several:
        assert len({each["text"] for each in line["generated/samples"]}) == 3
        assert line["generated/reward"] == pytest.approx(
            statistics.fmean(x["reward"] for x in line["generated/samples"])
        )
    assert "generated/pass" in json.loads((tmp_path / "n/metrics.json").read_text())["intervals"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval --on-policy --rewards answer -n 2", "one response several times"),
        ("eval --server http://127.0.0.1:1/v1 --loss-types simpo", "eval generates only with --rewards"),
        ("eval-draft --server http://127.0.0.1:1/v1", "one --server with a --baseline-server"),
        ("eval-draft --draft d --concurrency-levels 2", "--concurrency-levels has no effect without --server"),
    ],
)
def test_what_would_mislead_is_refused(words, message, checkpoint, tmp_path):
    data = "--data-path" if "eval-draft" in words else "--valid-data-path", online.prompts(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main([*words.split(), *map(str, ("--pretrained-checkpoint", checkpoint(), *data, "--output", tmp_path / "o"))])
