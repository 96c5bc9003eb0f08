"""What a LoRA run trains, under the names that transformers and PEFT have for it.

A *site* is a linear layer that gets a pair of low-rank matrices. Other modules may train whole.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from megatron_mpo.checkpoint.peft import EXPERT_STACKS
from megatron_mpo.checkpoint.weight_mapping import Chunk, StoredTensor, WeightMapping, WeightMappings
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.weights import DECODER_LINEAR, HEAD

_STACKS = dict(zip(("linear_fc1", "linear_fc2"), EXPERT_STACKS, strict=True))
_PART_ALIASES = {"tower": "vision"}
ALL_LINEAR = "all-linear"  # PEFT's target for every layer
# Attention reads these weights without calling their layers: in vLLM 0.32 for DeepSeek, and in our MLA plug-in.
_ABSORBED_IN_VLLM = (".kv_b_proj", ".kv_down_proj", ".kv_up_proj")
_MEGATRON_NAMES = {"word_embeddings": "embed_tokens", "output_layer": "lm_head"}


@dataclass(frozen=True)
class Site:
    """One pair of LoRA matrices. B A is added to the site's source tensors, stacked along their rows."""

    name: str  # of transformers' module, or of its stack of experts
    parameter: str  # the weight table's name for the weight that holds the sources
    sources: tuple[StoredTensor, ...]
    expert: tuple[int, int] | None  # the expert's index, and the number of experts
    vllm_adapts: tuple[str, ...]  # as in `Architecture`

    @property
    def part(self) -> str:
        if self.parameter.startswith("vision."):
            return "vision"
        return "experts" if self.expert else "decoder"

    @property
    def is_in_vllm(self) -> bool:
        """Whether vLLM can apply an adapter here. For the vision encoder that takes a flag."""
        return self.part in self.vllm_adapts and not self.name.endswith(_ABSORBED_IN_VLLM)

    def rules(self, rank: int) -> tuple[WeightMapping, WeightMapping]:
        """The mappings of A and B, which are small enough for each rank to hold whole."""
        shapes = {"A": (rank, self.sources[0].shape[1]), "B": (sum(each.shape[0] for each in self.sources), rank)}
        a, b = (
            WeightMapping((StoredTensor(f"{self.name}.lora_{x}.weight", shapes[x], expert=self.expert),))
            for x in shapes
        )
        return a, b

    def add_to(self, name: str, stored: Tensor, adapter: Mapping[str, Tensor], scale: float) -> None:
        """Add this site's part of `adapter` to the float32 copy of the stored tensor `name`."""
        a, b = (adapter[f"{self.name}.lora_{x}.weight"][self.expert[0] if self.expert else ...] for x in "AB")
        chunk = self.update_of(name, a, b, scale)
        stored[chunk.box] += chunk.data

    def update_of(self, name: str, a: Tensor, b: Tensor, scale: float) -> Chunk:
        """What its matrices add to the stored tensor `name`."""
        changes = (scale * b.float() @ a.float()).split([each.shape[0] for each in self.sources])
        (chunk,) = (x.chunk((0, 0), rows) for x, rows in zip(self.sources, changes, strict=True) if x.name == name)
        return chunk


def all_sites(arch: Architecture, rules: WeightMappings) -> Iterator[Site]:
    """A site for every linear layer except the routers, the output layer and the patch embedding."""
    experts = arch.experts.count if arch.experts else 0
    vision_weights = arch.vision.linear_weights if arch.vision else frozenset()
    for parameter, mapping in rules.items():
        if arch.generic:
            if parameter in arch.generic.linear_weights:
                name = arch.name_in_memory(mapping.sources[0].name).removesuffix(".weight")
                yield Site(name, parameter, mapping.sources, None, arch.vllm_adapts)
        elif found := re.fullmatch(r".*\.experts\.(\d+)\.(linear_fc\d)\.weight", parameter):
            mlp = arch.name_in_memory(mapping.sources[0].name).partition(".experts.")[0]
            name = f"{mlp}.experts.{_STACKS[found[2]]}"
            yield Site(name, parameter, mapping.sources, (int(found[1]), experts), arch.vllm_adapts)
        elif parameter.removeprefix("vision.") in vision_weights or DECODER_LINEAR.fullmatch(parameter):
            for source in mapping.sources:
                name = arch.name_in_memory(source.name).removesuffix(".weight")
                yield Site(name, parameter, (source,), None, arch.vllm_adapts)


def choose_sites(sites: Iterable[Site], targets: Sequence[str] | None) -> list[Site]:
    """Select the sites that `targets` name: a part of the model, as in PEFT a name's suffix, or a Megatron layer.

    The default is those that vLLM applies with no flag, or all of them where it would apply none.
    """
    sites = list(sites)
    if targets is None:
        return [site for site in sites if site.is_in_vllm and site.part != "vision"] or sites
    # As in PEFT, naming both gate_proj and up_proj selects the experts' fused gate_up_proj.
    fused = {"gate_proj", "up_proj"}
    aliases = dict.fromkeys(fused, "gate_up_proj") if fused <= set(targets) else {}

    def has_name(site: Site, target: str) -> bool:
        names_its_part = _PART_ALIASES.get(target, target) in (site.part, ALL_LINEAR)
        return names_its_part or f".{site.name}".endswith((f".{target}", f".{aliases.get(target)}"))

    # Qwen3-VL's vision encoder has a linear_fc1 and a linear_fc2 in transformers too. Alone, those names are its own.
    takes_megatron_names = any(
        target.startswith("linear_") and not any(has_name(site, target) for site in sites) for target in targets
    )

    def matches(site: Site, target: str) -> bool:
        is_in_layer = site.part != "vision" and site.parameter.endswith(f".{target}.weight")
        return has_name(site, target) or (takes_megatron_names and is_in_layer)

    for target in targets:
        if not any(matches(site, target) for site in sites):
            names = sorted(
                {site.name.rpartition(".")[2] for site in sites} | {site.part for site in sites} | {ALL_LINEAR}
            )
            raise UserError(f"--lora-targets {target} matches no trainable layer. Choose from: {', '.join(names)}.")
    return [site for site in sites if any(matches(site, target) for target in targets)]


@dataclass(frozen=True)
class WholeWeights:
    """The weights that train whole beside an adapter, and are saved with it: PEFT's `modules_to_save`.

    Tensors are named as PEFT names them: as in transformers' model, however the base model stores them.
    """

    rules: WeightMappings = field(default_factory=dict)  # a part of the model's weight table
    tied: dict[str, str] = field(default_factory=dict)  # a tied weight's name in `rules`, to that of its other module
    tensors: dict[str, str] = field(default_factory=dict)  # each name, to that of the base model's tensor for it
    name_of: Callable[[str], str] = str  # any tensor of the base model

    @classmethod
    def of(cls, arch: Architecture, rules: WeightMappings) -> Self:
        """All the weights that can train whole: those of the model, but for its routers and experts."""
        rules = {name: mapping for name, mapping in rules.items() if not {"router", "experts"} & {*name.split(".")}}
        tensors = arch.stored_names(source.name for mapping in rules.values() for source in mapping.sources)
        names = {stored: name for name, stored in tensors.items()}
        embedding = names[rules["embedding.weight"].sources[0].name]
        tied = {embedding: f"{arch.prefix}.embed_tokens.weight" if embedding == HEAD else HEAD} if arch.tied else {}
        tensors |= {other: tensors[name] for name, other in tied.items()}
        return cls(
            {name: mapping.renamed(names) for name, mapping in rules.items()}, tied, tensors, arch.name_in_memory
        )

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(name.rpartition(".")[0] for name in self.tensors))

    def among(self, tensors: Collection[str]) -> Self:
        """The weights that hold any of `tensors`."""
        tied = {name: other for name, other in self.tied.items() if name in tensors or other in tensors}
        wanted = {*tensors, *tied}
        rules = {
            name: mapping
            for name, mapping in self.rules.items()
            if any(each.name in wanted for each in mapping.sources)
        }
        names = [*(source.name for mapping in rules.values() for source in mapping.sources), *tied.values()]
        return type(self)(rules, tied, {name: self.tensors[name] for name in names}, self.name_of)

    def choose(self, targets: Sequence[str], trains: Callable[[str], bool]) -> Self:
        """The weights inside the modules that `targets` name, each by the end of its name in transformers."""
        unfrozen = self.among({mapping.sources[0].name for name, mapping in self.rules.items() if trains(name)})
        named: set[str] = set()
        for target in targets:
            inside = [name for name in unfrozen.tensors if f".{_MEGATRON_NAMES.get(target, target)}." in f".{name}"]
            if not inside:
                names = sorted({module.rpartition(".")[2] for module in unfrozen.modules})
                raise UserError(
                    f"--modules-to-save {target} matches no trainable module. Choose from these, or the modules that "
                    f"hold them: {', '.join(name for name in names if not name.isdigit())}."
                )
            named.update(inside)
        chosen = self.among(named)
        if others := chosen.tensors.keys() - named - {*self.tied, *self.tied.values()}:
            raise UserError(
                f"--modules-to-save leaves out {min(others)}, which Megatron fuses with a layer that it names. Add it."
            )
        return chosen
