"""Lossless speculative decoding: a draft model proposes a block of tokens, and the target model verifies them.

A block starts at its *anchor*, the last token generated so far, and has one *slot* for each draft token.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_mpo.rollout.hf_model import Continuation

if TYPE_CHECKING:  # it imports Megatron, which must be prepared first
    from megatron_mpo.models.draft.model import Draft

GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Decoding:
    """The sampling settings and the stopping rule of one response."""

    max_tokens: int
    stops: frozenset[int]
    generator: torch.Generator  # on the models' device
    temperature: float = 1.0

    def distribution(self, logits: Tensor) -> Tensor:
        if self.temperature < GREEDY_BELOW:
            return F.one_hot(logits.argmax(-1), logits.shape[-1]).float()
        return (logits.float() / self.temperature).softmax(-1)

    def draw(self, weights: Tensor) -> Tensor:
        """Sample one token from each distribution."""
        return weights.multinomial(1, generator=self.generator).squeeze(-1)

    def final_length(self, tokens: list[int]) -> int | None:
        """The response's length if it ends within `tokens`, at a stop token or the limit, and otherwise None."""
        ends = [index + 1 for index, token in enumerate(tokens) if token in self.stops][:1]
        return min([*ends, self.max_tokens]) if ends or len(tokens) >= self.max_tokens else None


@dataclass(frozen=True)
class DraftStep:
    """The token counts of one round of proposal and verification."""

    submitted: int  # draft tokens sent to the target
    accepted: int
    generated: int  # the accepted draft tokens and the target's own token, up to the end of the response


@dataclass(frozen=True)
class Drafter:
    """Proposes draft tokens. A block is cut at the first slot whose confidence is below `threshold`."""

    draft: "Draft"
    embedding: Tensor
    head: Tensor
    threshold: float = 0.0

    def extend(self, context: list[Tensor], aux_states: list[Tensor], count: int) -> list[Tensor]:
        """Extend the draft's KV cache, `context`, from the first `count` tokens of the auxiliary hidden states."""
        start = context[0].shape[1] if context else 0
        features = torch.cat([state[0, :count, None].to(self.head.device) for state in aux_states], dim=2)
        new = self.draft.read(features, torch.arange(start, start + count, device=features.device))
        return [torch.cat(pair, dim=1) for pair in zip(context, new, strict=True)] if context else new

    def propose(self, context: list[Tensor], anchor: int, decoding: Decoding) -> tuple[Tensor, Tensor]:
        """Propose a block. Returns the draft tokens, and the distributions that they were sampled from."""
        shape, device, length = self.draft.shape, self.head.device, context[0].shape[1]
        tokens = torch.tensor([anchor, *[shape.mask_token] * (shape.slots - 1)], device=device)
        attend = self.draft.attention(torch.tensor([0]), torch.tensor([length]), context=length, device=device)
        positions = torch.arange(length, length + shape.slots, device=device)
        hidden = self.draft.backbone(self.embedding[tokens, None], context, positions, attend)
        logits, chain, distributions = F.linear(hidden[0], self.head).float(), tokens[:1], []
        for slot in range(shape.slots):
            heads = self.draft.heads(hidden[:, : slot + 1], chain[None])
            # Whether a token is submitted must not depend on its value, so check before sampling it.
            if self.threshold and heads.confidence is not None and heads.confidence[0, slot].sigmoid() < self.threshold:
                break
            if heads.markov is not None and self.draft.markov:
                logits[slot] += F.linear(heads.markov[0, slot], self.draft.markov.weight)
            distributions.append(decoding.distribution(logits[slot]))
            chain = torch.cat([chain, decoding.draw(distributions[-1])[None]])
        return chain[1:], torch.stack(distributions) if distributions else logits[:0]


def decode_without_draft(model: Any, inputs: dict[str, Tensor], decoding: Decoding) -> list[int]:
    target = Continuation(model, inputs)
    tokens = [int(decoding.draw(decoding.distribution(target.first_logits)))]
    while decoding.final_length(tokens) is None:
        logits, _ = target.append(torch.tensor([tokens[-1:]]))
        tokens.append(int(decoding.draw(decoding.distribution(logits[0, 0]))))
    return tokens


@torch.no_grad()
def speculate(
    model: Any, drafter: Drafter, inputs: dict[str, Tensor], decoding: Decoding
) -> tuple[list[int], list[DraftStep]]:
    """Decode one response speculatively. Returns its tokens, and the counts of each round.

    Before each round, the target's and the draft's KV caches hold all but the last token.
    """
    target = Continuation(model, inputs, aux_layers=drafter.draft.shape.target_layer_ids)
    context = drafter.extend([], target.prompt_aux_states, target.length)
    tokens, rounds = [int(decoding.draw(decoding.distribution(target.first_logits)))], []
    while decoding.final_length(tokens) is None:
        proposals, q = drafter.propose(context, tokens[-1], decoding)
        logits, aux_states = target.append(torch.cat([proposals.new_tensor(tokens[-1:]), proposals])[None])
        accepted, next_token = _verify(proposals, q, decoding.distribution(logits[0]), decoding)
        target.rewind(len(proposals) - accepted)
        context = drafter.extend(context, aux_states, accepted + 1)
        extended = [*tokens, *proposals[:accepted].tolist(), next_token]
        extended = extended[: decoding.final_length(extended)]
        rounds.append(DraftStep(len(proposals), accepted, len(extended) - len(tokens)))
        tokens = extended
    return tokens, rounds


def _verify(proposals: Tensor, q: Tensor, p: Tensor, decoding: Decoding) -> tuple[int, int]:
    """Rejection sampling: returns how many draft tokens are accepted, and the token that follows them.

    `q` holds the draft's distributions and `p` the target's. The resulting tokens are distributed as `p`.
    """
    slots = torch.arange(len(proposals), device=proposals.device)
    uniform = torch.rand(len(proposals), generator=decoding.generator, device=proposals.device)
    accepted = int((uniform * q[slots, proposals] < p[slots, proposals]).cumprod(0).sum())
    weights = p[accepted]
    if accepted < len(proposals) and (residual := (weights - q[accepted]).clamp(min=0)).sum() > 0:
        weights = residual
    return accepted, int(decoding.draw(weights))
