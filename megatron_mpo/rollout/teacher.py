"""A teacher on a vLLM server, which gives its log-probs of the tokens that it is sent."""

import dataclasses
import functools
import itertools
import multiprocessing
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
import torch
from pydantic import Field

from megatron_mpo.config import Config
from megatron_mpo.config.section import is_url
from megatron_mpo.data.batching.prefix_tree import LossItem, PrefixNode, nodes_of
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.chat.spans import joined, text_span
from megatron_mpo.data.media.processor import expand_prompt
from megatron_mpo.errors import UserError
from megatron_mpo.records import EncodedSample, TeacherScores
from megatron_mpo.rollout.client import Client, Reply, RequestFailed, Server, TokenIds
from megatron_mpo.rollout.server import TOKEN_ROUTE, as_png
from megatron_mpo.rollout.vllm import REPLACED, stored_label

KEY_VARIABLE = "MEGATRON_MPO_TEACHER_API_KEY"
UNFIT_LOGPROB = -20.0  # stands for the teacher's of a token that it cannot be sent, and reads as token 0


class _Candidate(Reply):
    logprob: float = Field(le=1e-3, allow_inf_nan=False)


class _Scored(Reply):
    prompt_logprobs: list[dict[int, _Candidate] | None]  # entry i is for token i, and the first is None


class _Tokenized(Reply):
    tokens: TokenIds


def served_teachers(cfg: Config, preprocessor: Preprocessor) -> dict[str, "ServedTeacher"]:
    teachers = cfg.checkpoint.teachers.items()
    return {name: ServedTeacher(location, cfg, preprocessor) for name, location in teachers if is_url(location)}


class ServedTeacher:
    def __init__(self, url: str, cfg: Config, preprocessor: Preprocessor) -> None:
        options, self._preprocessor = cfg.generation, preprocessor
        self._client = Client(Server.of_other_model(url, options, option="A teacher's URL", key_variable=KEY_VARIABLE))
        self._image_url = functools.lru_cache(2 * options.concurrency)(functools.partial(as_png, preprocessor.media))
        self._patience = cfg.train.ranks_timeout.total_seconds() / 2  # so that the ranks that wait can still save
        self._layout = functools.lru_cache(2 * options.concurrency)(preprocessor.media.layout)
        self._tokens = len(preprocessor.chat.tokenizer)
        self._vocab = preprocessor.media.config.get_text_config().vocab_size

    @property
    def identity(self) -> str:
        """Where its weights came from. Finding it also checks that the server can teach this student."""
        model, url, tokenizer = self._client.sole_model, self._client.server.url, self._preprocessor.chat.tokenizer
        if (stored_label(self._client) or "").startswith(REPLACED):
            raise UserError(f"A training run has replaced the weights of {url}. Give the teacher its own server.")
        probe = tokenizer.decode(np.linspace(0, self._tokens - 1, 100, dtype=int).tolist())
        body = {"model": model.id, "prompt": probe, "add_special_tokens": False}
        theirs = self._client.call("/tokenize", body, read=_Tokenized.read, retries=2).tokens
        if theirs != tokenizer.encode(probe, add_special_tokens=False):
            raise UserError(
                f"The teacher at {url} has another vocabulary than the student. They must share a tokenizer."
            )
        return model.origin

    def __call__(self, micro_batches: Sequence[Sequence[LossItem]], top_k: int) -> list[TeacherScores]:
        """One request for each distinct branch, which gives the scores of all the nodes on its path."""
        branches = list(dict.fromkeys(x for item in itertools.chain(*micro_batches) for x in item.branches))
        with ThreadPool(self._client.server.concurrency) as pool:
            try:
                replies = pool.map_async(functools.partial(self._ask, top_k=top_k), branches, 1).get(self._patience)
            except multiprocessing.TimeoutError:
                self._client.close()
                raise UserError(
                    f"The teacher at {self._client.server.url} has not scored a step within {self._patience:g} s, "
                    "which is half of --distributed-timeout-minutes."
                ) from None
        by_node = {node: rows for reply in replies for node, rows in reply.items()}
        tables = (
            np.concatenate([np.zeros((0, 1 + 2 * top_k)), *(by_node[x] for x in nodes_of(items) if x.own_labels)])
            for items in micro_batches
        )
        return [
            TeacherScores(each[:, 0].float(), each[:, 1 : 1 + top_k].long(), each[:, 1 + top_k :].float())
            for each in map(torch.from_numpy, tables)
        ]

    def _ask(self, branch: PrefixNode, top_k: int) -> dict[PrefixNode, np.ndarray]:
        """For each supervised node, a row for each label: its log-prob, the top-k ids, and their log-probs."""
        assert branch.labels is not None
        media, parts = self._preprocessor.media, [node.seen(for_teacher=True) for node in branch.path]
        whole = functools.reduce(joined, [*parts, text_span(branch.labels[-1:])])
        is_unfit = self._is_unfit(whole.prompt)
        is_unfit[whole.frame_indices] = False
        whole = dataclasses.replace(whole, prompt=np.where(is_unfit, 0, whole.prompt))
        tokens = expand_prompt(whole, media).tokens.tolist()

        def read(content: bytes) -> list[dict[int, _Candidate]]:
            entries = _Scored.read(content).prompt_logprobs[1:]
            if len(entries) != len(tokens) - 1 or not all(
                x in (each or ()) for x, each in zip(tokens[1:], entries, strict=True)
            ):
                raise UserError(
                    f"The teacher at {self._client.server.url} reads a sequence as other tokens than training does. "
                    "Give it the student's min_pixels and max_pixels in --mm-processor-kwargs."
                )
            return entries  # type: ignore[return-value]

        entries, rows, start = self._post(whole, top_k, read), {}, 0
        for node, part in zip(branch.path, parts, strict=True):
            span = range(start, start := start + len(expand_prompt(part, media).tokens))
            if node.own_labels:
                rows[node] = np.array([self._row(entries[n], tokens[n + 1], top_k) for n in span])
                rows[node][self._is_unfit(np.asarray(node.labels)), 0] = UNFIT_LOGPROB
        return rows

    def _is_unfit(self, tokens: np.ndarray) -> np.ndarray:
        """A student can sample a row of padding or an image token, which a server would refuse."""
        return (tokens >= self._tokens) | np.isin(tokens, self._preprocessor.media.feature_ids)

    def _row(self, entry: dict[int, _Candidate], label: int, top_k: int) -> list[float]:
        ranked = sorted(entry, key=lambda token: -entry[token].logprob)[:top_k]
        ids = [token for token in ranked if token < self._vocab]
        lacking = top_k - len(ids)
        return [entry[label].logprob, *ids, *[0] * lacking, *(entry[each].logprob for each in ids), *[np.nan] * lacking]

    def _post(self, whole: EncodedSample, top_k: int, read: Any) -> list[dict[int, _Candidate]]:
        if not all(each.kind == "image" and (x := self._layout(each)).text == x.placeholder for each in whole.media):
            raise UserError("A served teacher takes no video, and no image that is cut into tiles. Give its folder.")
        images = [{"type": "image_url", "url": self._image_url(*x)} for x in zip(whole.media, whole.grids, strict=True)]
        body = {"model": self._client.sole_model.id, "token_ids": whole.prompt.tolist(), "content_parts": images}
        body["sampling_params"] = {"max_tokens": 1, "prompt_logprobs": top_k}
        try:
            return self._client.call(TOKEN_ROUTE, body, read=read, retries=self._client.server.retries)
        except RequestFailed as error:
            advice = " A teacher needs a vLLM that was started with --enable-scale-out." if error.status == 404 else ""
            raise UserError(f"The teacher failed: {error}{advice}") from None
