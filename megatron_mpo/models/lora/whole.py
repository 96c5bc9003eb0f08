"""The weights that train whole beside a LoRA adapter, and are saved with it: PEFT's `modules_to_save`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Self

from megatron_mpo.checkpoint.rules import Rules
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.weights import HEAD

_MEGATRON_NAMES = {"word_embeddings": "embed_tokens", "output_layer": "lm_head"}


@dataclass(frozen=True)
class WholeWeights:
    rules: Rules = field(default_factory=dict)  # a part of the model's weight table
    tied: dict[str, str] = field(default_factory=dict)  # a tied weight's stored name, to that of its other module

    @classmethod
    def of(cls, arch: Architecture, rules: Rules) -> Self:
        """All the weights that can train whole: those of the model, but for its routers and experts."""
        stored = rules["embedding.weight"].sources[0].name
        tied = {stored: f"{arch.prefix}.embed_tokens.weight" if stored == HEAD else HEAD} if arch.tied else {}
        return cls({name: each for name, each in rules.items() if not {"router", "experts"} & {*name.split(".")}}, tied)

    @property
    def tensors(self) -> dict[str, str]:
        """Each tensor's name in an adapter, with its name in the base model."""
        own = {source.name: source.name for rule in self.rules.values() for source in rule.sources}
        return own | {other: name for name, other in self.tied.items()}

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(name.rpartition(".")[0] for name in self.tensors))

    def among(self, tensors: Collection[str]) -> Self:
        """The weights that hold any of `tensors`."""
        stored = {name for own, name in self.tensors.items() if own in tensors}
        rules = {name: rule for name, rule in self.rules.items() if any(each.name in stored for each in rule.sources)}
        return type(self)(rules, {name: other for name, other in self.tied.items() if name in stored})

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
