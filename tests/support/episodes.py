"""Tools, environments and scripted turns for episodes, and transformers' log-probs of each turn in its own context."""

import asyncio
import base64
import contextlib
import io
import json
import random
import shutil
import threading
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from megatron_mpo.rollout.local import TransformersGenerator
from tests.support import oracle, rows

HERE = __name__
END = "<|im_end|>"


def picture(seed, size=(64, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def look(at: int) -> list:
    """Look.

    Args:
        at: Where.
    """
    if at < 0:
        raise ValueError("there is nothing there")
    return [{"type": "image", "image": picture(at, (32 * (1 + at % 3), 64))}, {"type": "text", "text": f"at {at}"}]


async def say(words: int) -> str:
    """Say.

    Args:
        words: How many.
    """
    await asyncio.sleep(0)
    return "red " * words


class Counter:
    """It writes what happens to it to the file that the example's `log` names."""

    def reset(self, start, log=None, **row):
        self.count, self.log, self.row, self.thread = start, log, row, threading.get_ident()
        self._note("reset")
        return f" From {start}."

    def add(self, amount: int) -> int:
        """Add.

        Args:
            amount: How much.
        """
        assert threading.get_ident() == self.thread
        self._note("add")
        threading.Event().wait(60 * (amount == 99))
        self.count += amount
        return self.count

    def get_reward(self):
        return self.count / 10

    def _note(self, event):
        if getattr(self, "log", None):
            with Path(self.log).open("a") as file:
                file.write(f"{event} {id(self)}\n")

    def __exit__(self, *_):
        self._note("exit")


def events(log, name):
    return [line.split()[1] for line in Path(log).read_text().splitlines() if line.startswith(name)]


def call(name, **arguments):
    """Spaced unlike the template's own, so that encoding the turn again would show."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, separators=(',', ': '))}\n</tool_call>"


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def turns_so_far(request):
    return sum(turn["role"] == "assistant" for turn in request.sample.prompt)


def looks_around(request):
    """A script: one to three looks, which the episodes of a group often have in common, and an answer."""
    rng, done = random.Random(request.seed), turns_so_far(request)
    if done == 0 or (done < 3 and rng.random() < 0.5):
        return call("look", at=rng.randrange(2))
    return rows.sentence(rng, 1, 4)


def checksum(text, row):
    return zlib.crc32(text.encode()) / 2**32


@contextlib.contextmanager
def scripted(script):
    """The built-in sampler runs its model as ever, but takes the text `script(request)` for each turn."""
    decode, waiting = TransformersGenerator._decode, {}

    def with_script(self, requests, *others):
        for request in requests:
            waiting[request.seed] = iter(
                self.preprocessor.chat.tokenizer.encode(script(request) + self.preprocessor.chat.tokenizer.eos_token)
            )
        return decode(self, requests, *others)

    def sample(self, logits, generator):
        token = torch.full((len(logits),), next(waiting[generator.initial_seed()]))
        return token, (logits / (self.sampling.temperature or 1)).log_softmax(1)[:, token[0]]

    with mock.patch.multiple(TransformersGenerator, _decode=with_script, _sample=sample):
        yield


def with_script(script, function, *arguments):
    """For a rank."""
    with scripted(script):
        return function(*arguments)


def as_uri(image):
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def images_in(messages):
    parts = (part for each in messages if isinstance(each["content"], list) for part in each["content"])
    uris = (part["image"] for part in parts if "image" in part)
    return [Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))) for uri in uris]


def served_context(processor, row, messages):
    """The text of a turn's context as a server would render it, and its images."""
    images = [*map(Image.open, row.get("images", ())), *images_in(messages)]
    turns = [{key: value for key, value in each.items() if key != "token_ids"} for each in row["prompt"] + messages]
    turns = turns if hasattr(processor, "image_processor") else list(map(oracle.as_text, turns))
    return processor.apply_chat_template(
        turns, tools=row.get("tools"), tokenize=False, add_generation_prompt=True
    ), images


def turn_logprobs(model, processor, text, images, tokens):
    """The log-probs of `tokens` after the context `text`, from a pass over that turn alone."""
    inputs = dict(processor(text=[text], **({"images": images} if images else {}), return_tensors="pt"))
    start, tokens = inputs["input_ids"].shape[1], torch.tensor([tokens])
    for name, more in {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "mm_token_type_ids": tokens * 0}.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], more], 1)
    return model(**inputs).logits[0, start - 1 : -1].log_softmax(-1).gather(1, tokens.T)[:, 0]


def with_template_for_calls(source, folder):
    """A copy of a model whose template writes the tools, and each call after its turn's text."""
    shutil.copytree(source, folder)
    template = (folder / "chat_template.jinja").read_text()
    prelude = """{%- if tools %}{{ tools | tojson }}{% endif %}{%- set all = namespace(turns=[]) %}
{%- for each in messages %}
{%- set parts = [{'type': 'text', 'text': each.content}] if each.content is string else each.content %}
{%- if each.tool_calls %}
{%- set parts = [{'type': 'text', 'text': '<tool_call>' ~ (each.tool_calls[0].function | tojson) ~ '</tool_call>'}] %}
{%- endif %}{%- set all.turns = all.turns + [{'role': each.role, 'content': parts}] %}
{%- endfor %}{%- set messages = all.turns -%}
"""
    (folder / "chat_template.jinja").write_text(prelude + template)
    (folder / "generation_config.json").write_text("{}")  # or a random model's default stop token may be in a call
    return folder
