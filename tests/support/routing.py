"""Watch the routers of a transformers model, or force their choices."""

import contextlib
import functools

import torch


def routers(model):
    layers = enumerate(model.get_decoder().layers)
    return {number: layer.mlp.gate for number, layer in layers if hasattr(layer.mlp, "experts")}


@contextlib.contextmanager
def _hooked(model, hook):
    with contextlib.ExitStack() as hooks:
        for number, router in routers(model).items():
            hooks.enter_context(router.register_forward_hook(functools.partial(hook, number)))
        yield


@contextlib.contextmanager
def recording(model):
    """Yields each MoE layer's choices [tokens, top k] in the latest pass, by its number."""
    chosen = {}
    with _hooked(model, lambda number, _, __, output: chosen.update({number: output[2]})):
        yield chosen


def forced(model, experts):
    """`experts` is [tokens, MoE layers, top k]. The weights follow from the live logits, by the model's own rule."""
    places = {number: place for place, number in enumerate(routers(model))}

    def force(number, router, _, output):
        logits, choices = output[0], torch.as_tensor(experts[:, places[number]]).long()
        gain = getattr(router, "routed_scaling_factor", None)
        weights = (logits.softmax(1) if gain is None else logits.sigmoid()).gather(1, choices)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(1, keepdim=True)
        return logits, weights * (gain or 1), choices

    return _hooked(model, force)
