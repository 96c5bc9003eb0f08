"""The defaults of other trainers that would train something else, for a script that leaves those options out."""

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_mpo.cli.arguments import split_arguments
from megatron_mpo.cli.porting.conversions import ON_PAIRS, ON_SFT, WITH_LORA
from megatron_mpo.cli.porting.rows import Condition
from megatron_mpo.config import Config
from megatron_mpo.config.section import flag


@dataclass(frozen=True)
class Default:
    """Another trainer's default, as a value of our option."""

    option: str
    value: object
    meaning: str
    when: Condition | None = None

    def __str__(self) -> str:
        return flag(self.option) if self.value is True else f"{flag(self.option)} {self.value}"

    def differs_in(self, cfg: Config) -> bool:
        section = cfg.section_of(self.option)
        is_given = section.given(self.option) or section.given(section.displaces.get(self.option, self.option))
        applies = not self.when or bool(self.when.holds(cfg))
        return applies and not is_given and getattr(section, self.option) != self.value


@dataclass(frozen=True)
class OtherTrainer:
    name: str
    flags: tuple[str, ...]  # by which its scripts are known
    defaults: tuple[Default, ...]


_WITHOUT_LORA = Condition("without LoRA", lambda cfg: not WITH_LORA.holds(cfg))
_REACHES_VISION = Condition(
    "unless LoRA leaves it alone anyway", lambda cfg: cfg.peft.lora_targets or not WITH_LORA.holds(cfg)
)
_WITH_WARMUP = Condition("where the recipe has one", lambda cfg: cfg.scheduler.lr_warmup_fraction)
_OF_BOTH = (
    Default("calculate_per_token_loss", True, "the loss is a mean over tokens", ON_SFT),
    Default("lr_warmup_iters", 0, "there is no warm-up", _WITH_WARMUP),
    Default("lora_dropout", 0.05, "LoRA's dropout", WITH_LORA),
)
TRAINERS = (
    OtherTrainer(
        "Megatron-SWIFT",
        ("--model", "--mcore_model", "--dataset", "--rlhf_type", "--tuner_type", "--train_type"),
        (
            Default("freeze_vision_model", True, "the vision encoder, if any, is frozen", _REACHES_VISION),
            Default("freeze_vision_projection", True, "the projector, if any, is frozen", _REACHES_VISION),
            Default("loss_turns", "last", "only a side's last turn is supervised", ON_PAIRS),
            *_OF_BOTH,
            Default("global_batch_size", 16, "the examples in a step"),
            Default("lr", 1e-5, "the learning rate", _WITHOUT_LORA),
            Default("lr", 1e-4, "the learning rate", WITH_LORA),
            Default("weight_decay", 0.1, "the weight decay"),
            Default("adam_beta2", 0.95, "the decay of Adam's second moment"),
        ),
    ),
    OtherTrainer(
        "TRL",
        ("--model_name_or_path", "--dataset_name"),
        (
            *_OF_BOTH,
            Default("epochs", 3, "the passes over the data"),
            Default("lr", 2e-5, "the learning rate", ON_SFT),
            Default("lr", 1e-6, "the learning rate", ON_PAIRS),
            Default("lr_decay_style", "linear", "the schedule"),
            Default("weight_decay", 0, "the weight decay"),
        ),
    ),
)


def differing_defaults(words: Sequence[str], cfg: Config) -> str | None:
    """If the command line is another trainer's, the flags that it lacks to train as that trainer would."""
    typed = {argument.flag for argument in split_arguments(words)}
    trainer = next((each for each in TRAINERS if any(name.replace("_", "-") in typed for name in each.flags)), None)
    if not (trainer and (differing := [each for each in trainer.defaults if each.differs_in(cfg)])):
        return None
    lines = (f"\n  {each!s:<28}{each.meaning}" for each in differing)
    return f"this command has flags of {trainer.name}, whose defaults differ. To train as it does, add:{''.join(lines)}"
