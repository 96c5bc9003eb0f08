"""The weights that train whole beside a LoRA adapter, and are saved with it: PEFT's `modules_to_save`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Self

from megatron_mpo.checkpoint.rules import WeightMappings
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.weights import HEAD

_MEGATRON_NAMES = {"word_embeddings": "embed_tokens", "output_layer": "lm_head"}


@dataclass(frozen=True)
class WholeWeights:
    """Tensors are named as PEFT names them: as in transformers' model, however the base model stores them."""

    rules: WeightMappings = field(default_factory=dict)  # a part of the model's weight table
    tied: dict[str, str] = field(default_factory=dict)  # a tied weight's name in `rules`, to that of its other module
    tensors: dict[str, str] = field(default_factory=dict)  # each name, to that of the base model's tensor for it
    name_of: Callable[[str], str] = str  # any tensor of the base model

    @classmethod
    def of(cls, arch: Architecture, rules: WeightMappings) -> Self:
        """All the weights that can train whole: those of the model, but for its routers and experts."""
        rules = {name: rule for name, rule in rules.items() if not {"router", "experts"} & {*name.split(".")}}
        tensors = arch.stored_names(source.name for rule in rules.values() for source in rule.sources)
        names = {stored: name for name, stored in tensors.items()}
        embedding = names[rules["embedding.weight"].sources[0].name]
        tied = {embedding: f"{arch.prefix}.embed_tokens.weight" if embedding == HEAD else HEAD} if arch.tied else {}
        tensors |= {other: tensors[name] for name, other in tied.items()}
        return cls({name: rule.renamed(names) for name, rule in rules.items()}, tied, tensors, arch.name_in_memory)

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(name.rpartition(".")[0] for name in self.tensors))

    def among(self, tensors: Collection[str]) -> Self:
        """The weights that hold any of `tensors`."""
        tied = {name: other for name, other in self.tied.items() if name in tensors or other in tensors}
        wanted = {*tensors, *tied}
        rules = {name: rule for name, rule in self.rules.items() if any(each.name in wanted for each in rule.sources)}
        names = [*(source.name for rule in rules.values() for source in rule.sources), *tied.values()]
        return type(self)(rules, tied, {name: self.tensors[name] for name in names}, self.name_of)

    def choose(self, targets: Sequence[str], trains: Callable[[str], bool]) -> Self:
        """The weights inside the modules that `targets` name, each by the end of its name in transformers."""
        unfrozen = self.among({rule.sources[0].name for name, rule in self.rules.items() if trains(name)})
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
