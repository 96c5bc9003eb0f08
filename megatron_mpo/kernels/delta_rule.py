"""The gated delta rule (arXiv:2412.06464) over a packed micro-batch of prefix trees.

Each value head has a state S [key size, value size]. A token decays it by exp(g), adds beta k (v - S'k)' to it, and
reads S'q. Queries and keys are first made unit vectors, and the queries are divided by the root of their size.
"""

import importlib.util
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor

from megatron_mpo.errors import UserError
from megatron_mpo.kernels import cpp, delta_net_cpp
from megatron_mpo.kernels.forks import CHUNK, RecurrentLayout, VarlenSeqs
from megatron_mpo.kernels.norm import rms_norm
from megatron_mpo.versions import check_versions

UNIT_EPSILON = 1e-6  # added to a query's or a key's sum of squares
_FORGOTTEN = -30.0  # a log decay below this counts as a decay to 0, since subnormal numbers are slow on a CPU

Scan = Callable[[Sequence[Tensor], VarlenSeqs, Tensor | None], tuple[Tensor, Tensor]]
"""From the five inputs and each run's initial state (by default zeros), to the outputs and each run's final state."""


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, forks: RecurrentLayout
) -> Tensor:
    """The outputs [tokens, value heads, value size]. A branch starts from the final state of its trunk.

    `query` and `key` are [tokens, key heads, key size], and each head serves a group of consecutive value heads.
    `g` and `beta` are [tokens, value heads] in float32.
    """
    scan: Scan = _fla_scan if uses_fla(value.device, value.dtype) else float32_scan
    inputs = query, key, value, g, beta
    if not forks.branches:
        return scan(inputs, forks.trunk_runs, None)[0]
    by_run = [each.split(forks.lengths) for each in inputs]
    outputs: dict[int, Tensor] = {}

    def final_states(numbers: list[int], runs: VarlenSeqs, initial: Tensor | None) -> dict[int, Tensor]:
        out, final = scan([torch.cat([each[run] for run in numbers]) for each in by_run], runs, initial)
        outputs.update(zip(numbers, out.split(runs.lengths), strict=True))
        return dict(zip(numbers, final.unbind(), strict=True))

    states = final_states(forks.trunks, forks.trunk_runs, None)
    final_states(list(forks.branches), forks.branch_runs, torch.stack([states[run] for run in forks.branches.values()]))
    return torch.cat([outputs[run] for run in sorted(outputs)])


def kernel_name(device: torch.device, dtype: torch.dtype) -> str:
    return "flash-linear-attention" if uses_fla(device, dtype) else "C++" if cpp.supports(device) else "torch"


def uses_fla(device: torch.device, dtype: torch.dtype) -> bool:
    """Not in float32, which flash-linear-attention would multiply in TF32."""
    return device.type == "cuda" and dtype != torch.float32


def check_fla(device: torch.device) -> None:
    """Refuse a machine on which flash-linear-attention is absent, or is known to compute wrong gradients."""
    import triton

    check_versions(["fla-core"])
    try:
        importlib.import_module("fla.ops.gated_delta_rule")
    except ImportError as error:
        raise UserError(
            f"A gated delta net on a GPU needs flash-linear-attention ({error}). Install the package's fla extra."
        ) from None
    is_faulty = Version("3.4") <= Version(triton.__version__) < Version("3.7.1")
    if is_faulty and torch.cuda.get_device_capability(device)[0] == 9 and importlib.util.find_spec("tilelang") is None:
        raise UserError(
            f"Triton {triton.__version__} computes wrong gradients for a gated delta net on a Hopper GPU. "
            "Install Triton 3.7.1 or later, or tilelang."
        )


def _fla_scan(inputs: Sequence[Tensor], runs: VarlenSeqs, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, final = chunk_gated_delta_rule(
        *(each[None] for each in inputs),
        initial_state=initial,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=runs.cu_seqlens,
        cu_seqlens_cpu=runs.cu_seqlens_cpu,
        chunk_indices=runs.chunk_indices,  # its own would reach the device by a blocking copy
        chunk_size=CHUNK,
    )
    return out.squeeze(0), final


def float32_scan(inputs: Sequence[Tensor], runs: VarlenSeqs, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """The same scan in float32, in C++ or else in torch."""
    query, key, value, g, beta = (each.float() for each in inputs)
    size = key.shape[2]
    query, key = (
        rms_norm(each, each.new_full((size,), length * size**-0.5), UNIT_EPSILON / size)
        for each, length in ((query, size**-0.5), (key, 1.0))
    )
    if initial is None:
        initial = value.new_zeros(len(runs.lengths), value.shape[1], size, value.shape[2])
    if cpp.supports(value.device):
        out, final = delta_net_cpp.DeltaRule.apply(runs.cu_seqlens_cpu, query, key, value, g, beta, initial)
    else:
        out, final = _chunked_scan(runs, query, key, value, g, beta, initial)
    return out.to(inputs[2].dtype), final


def _chunked_scan(
    runs: VarlenSeqs, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """GEMMs within each chunk, and a loop over each run's chunks."""
    group = value.shape[1] // key.shape[1]
    query, key = (each[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for each in (query, key))
    by_run = (each.split(runs.lengths) for each in (query, key, value, g[..., None], beta[..., None]))
    outputs, finals = zip(*map(_scan_run, initial.unbind(), *by_run), strict=True)
    return torch.cat(outputs), torch.stack(finals)


def _scan_run(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    tokens = len(inputs[0])
    chunk = min(CHUNK, tokens)
    # [chunks, heads, chunk, size]. Padding has g = 0 and beta = 0, so it leaves the state alone.
    query, key, value, g, beta = (
        F.pad(each, (0, 0, 0, 0, 0, -tokens % chunk)).unflatten(0, (-1, chunk)).transpose(1, 2).contiguous()
        for each in inputs
    )
    since_start = g.cumsum(2)
    between = _decay(since_start - since_start.mT).tril()
    # A token's update depends on the earlier ones in its chunk. The decays factor out of that triangular system.
    solved = torch.linalg.solve_triangular(
        beta * (key @ key.mT), beta.squeeze(3).diag_embed(), upper=False, unitriangular=True
    )
    parts = query, key, value, solved * between, (query @ key.mT) * between
    decays = _decay(since_start), _decay(since_start[:, :, -1:] - since_start)
    outputs = []
    for q, k, v, to_updates, scores, from_start, to_end in zip(*map(torch.unbind, (*parts, *decays)), strict=True):
        updates = to_updates @ torch.addcmul(v, from_start, k @ state, value=-1)
        outputs.append(torch.baddbmm(from_start * (q @ state), scores, updates).transpose(0, 1))
        state = torch.baddbmm(from_start[:, -1:] * state, k.mT, to_end * updates)
    return torch.cat(outputs)[:tokens], state


def _decay(log: Tensor) -> Tensor:
    """exp(`log`), for entries up to 0. Those above are for the caller to mask."""
    return log.clamp(_FORGOTTEN, -_FORGOTTEN).exp() * (log > _FORGOTTEN)
