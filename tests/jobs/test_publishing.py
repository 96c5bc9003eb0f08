"""An export's model card, its merge, and its upload to a stand-in for the Hub on loopback."""

import base64
import json
import re

import huggingface_hub
import peft
import pytest
import torch

from benchmarks import loopback
from megatron_mpo.cli import main
from tests.support import oracle, rows, runs
from tests.support.ranks import on_ranks

SYSTEM = "Be brief, `always` | <b>"


class Hub(loopback.Handler):
    def do_POST(self):
        server, body = self.server, self.read_body()
        path, status = self.path.partition("?")[0], 200
        reply = {"id": "me/model", "private": server.private, "url": f"{server.origin}/me/model"}
        if self.headers["Authorization"] != "Bearer right":
            status, reply = 401, {"error": "Invalid credentials"}
        elif path == "/api/repos/create" and server.private is None:
            server.private = (asked := json.loads(body)).get("private") or asked.get("visibility") == "private"
        elif "/tree/" in path:
            reply = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in server.files]
        elif "/preupload/" in path:
            reply = {"files": [x | {"uploadMode": "regular", "shouldIgnore": False} for x in json.loads(body)["files"]]}
        elif "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del server.files[line["value"]["path"]]
            reply = {"commitUrl": f"{server.origin}/me/model/commit/1", "commitOid": "1"}
        self.reply(status, reply)

    do_GET = do_POST


@pytest.fixture
def hub():
    with loopback.Server(Hub) as server:
        server.files, server.private = {}, None
        yield server


def with_hub(url, token, words):
    """On a rank. Returns the error, if any."""
    huggingface_hub.constants.ENDPOINT, huggingface_hub.constants.HF_HUB_OFFLINE = url, False
    huggingface_hub.utils._headers.get_token = lambda: token
    try:
        return main(list(map(str, words)))
    except SystemExit as error:
        return str(error)


def training(checkpoint, folder, *more):
    data, valid = (
        rows.write_jsonl(folder / f"{x}.jsonl", rows.pairs(folder, (1, 0), seed=n)) for n, x in enumerate("ab")
    )
    words = ["train", "--pretrained-checkpoint", checkpoint(), "--data-path", data, "--valid-data-path", valid]
    words += ["--global-batch-size", 2, "--train-iters", 2, "--lr", 0.01, "--lora-rank", 2, "--system-prompt", SYSTEM]
    (folder / "mine.py").write_text("pay = lambda text, row: 1")
    words += ["--rewards", f"{folder}/mine.py:pay", "--max-new-tokens", 2]
    return [*words, "--save", folder / "run", "--export-hf", folder / "export", "--push-to-hub", "me/model", *more]


def test_a_run_uploads_its_export_with_a_card_and_no_path(hub, checkpoint, tmp_path):
    hub.files |= {"model-00009-of-00009.safetensors": b"earlier", "notes.txt": b"mine"}
    hub.files |= dict.fromkeys(("chat_template.json", "adapter/chat_template.json"), b"earlier")
    assert on_ranks(1, with_hub, hub.origin, "right", training(checkpoint, tmp_path)) == [None]
    export = tmp_path / "export"
    own = {str(path.relative_to(export)): path.read_bytes() for path in export.rglob("*") if path.is_file()}
    assert hub.private and hub.files.keys() == {*own, "notes.txt"}
    assert [name for name in own if own[name] != hub.files[name]] == ["adapter/adapter_config.json"]
    assert not [name for name, each in hub.files.items() if str(tmp_path.parent).encode() in each]
    card, (held_out,) = huggingface_hub.ModelCard.load(export / "README.md"), runs.evaluations_of(tmp_path / "run")
    assert card.data.library_name == "transformers" and (export / "system_prompt.txt").read_text() == SYSTEM
    facts = f"`{checkpoint().name}`", "`a.jsonl`", "`--lr` | `0.01`", f"`loss` | `{held_out['eval/loss']:.4g}`"
    assert all(each in card.text for each in (*facts, "vllm serve MODEL", "system_prompt=MODEL/system_prompt.txt"))

    merging = ["convert-checkpoint", "merge", "--lora-adapter", export / "adapter", "--hf-path", tmp_path / "merged"]
    on_ranks(1, main, [*map(str, merging), "--merge-in-fp32"])
    by_peft = peft.PeftModel.from_pretrained(oracle.load_model(checkpoint()), export / "adapter").merge_and_unload()
    torch.testing.assert_close(oracle.load_model(tmp_path / "merged").state_dict(), by_peft.state_dict())
    assert (tmp_path / "merged/README.md").read_text() == (export / "README.md").read_text()

    hub.files, hub.private = {}, False
    for name in (".hidden/key", "evals/run_config.yaml", "evals/config.json", "log.txt"):
        (export / name).parent.mkdir(exist_ok=True)
        (export / name).touch()
    again = ["convert-checkpoint", "upload", "--hf-path", export, "--push-to-hub", "me/model", "--no-hub-private-repo"]
    assert on_ranks(1, with_hub, hub.origin, "right", again) == [None] and hub.files.keys() == own.keys()


@pytest.mark.parametrize(("token", "message"), [("wrong", "me/model failed: .*401"), ("right", "me/model is public")])
def test_a_repository_that_will_not_do_is_refused_before_the_first_step(token, message, hub, checkpoint, tmp_path):
    hub.private = False
    (error,) = on_ranks(1, with_hub, hub.origin, token, training(checkpoint, tmp_path))
    assert re.search(message, error) and not hub.files and not (tmp_path / "run/metrics.jsonl").exists()
