"""Run the vision encoder on each tensor- and context-parallel rank's share of the media, and join the results."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from megatron_mpo.models.vision.encoder import VisionEncoder, VisionSpec, trains
from megatron_mpo.records import MediaShare
from megatron_mpo.uploads import upload


def image_features(encoder: VisionEncoder, spec: VisionSpec, media: MediaShare | None, token_span: slice) -> Tensor:
    """[tokens, 1 + injections, hidden] for `token_span` of a micro-batch's image tokens.

    The first feature replaces the token's embedding, and each injection is added to a later layer, as in DeepStack.
    Every tensor- and context-parallel rank calls this, whether or not it has any media.
    """
    if media and media.grids:
        features = encoder(media)
    elif trains(encoder):
        features = encoder.no_features()
    else:
        features = torch.zeros(0, 1 + spec.injections, spec.output_size, dtype=encoder.dtype, device=encoder.device)
    if media is None:
        return features
    tensor, context = parallel_state.get_tensor_model_parallel_group(), parallel_state.get_context_parallel_group()
    if tensor.size() == context.size() == 1:
        return features
    features = nn.functional.pad(features, (0, 0, 0, 0, 0, media.padded_tokens - len(features)))
    # Every tensor-parallel rank gets the same gradient, so the backward pass here only takes this rank's part of it.
    features = gather_from_sequence_parallel_region(features, tensor_parallel_output_grad=False, group=tensor)
    # Each context-parallel rank uses other tokens, so here the backward pass sums.
    features = gather_from_sequence_parallel_region(features, tensor_parallel_output_grad=True, group=context)
    return features.index_select(0, upload(media.feature_indices[token_span], features.device))


def sum_encoder_gradients(stages: Iterable[nn.Module]) -> None:
    """Sum the vision encoder's gradients over the tensor-parallel ranks. DDP covers the context and data ranks."""
    group = parallel_state.get_tensor_model_parallel_group()
    if group.size() == 1:
        return
    encoders = (module for stage in stages for module in stage.modules() if isinstance(module, VisionEncoder))
    for parameter in (each for encoder in encoders for each in encoder.parameters() if each.requires_grad):
        dist.all_reduce(vars(parameter)["main_grad"], group=group)
