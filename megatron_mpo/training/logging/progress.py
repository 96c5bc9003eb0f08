"""The progress bar of training, and the line that sums up a step or an evaluation."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator, Mapping

from rich import progress
from rich.table import Column

from megatron_mpo.console import Console


@contextlib.contextmanager
def training_progress(
    console: Console, *, start: int, total: int, interval: int
) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """Yields a function that shows a step's metrics. Where the output is a file, it prints each `interval` steps."""
    began = time.monotonic()
    text = progress.TextColumn("{task.description}", markup=False, table_column=Column(ratio=4))
    with console.bar(progress.BarColumn(None, table_column=Column(ratio=1)), text, expand=True) as bar:
        task = bar.add_task("", total=total, completed=start)

        def show(step: int, values: Mapping[str, float]) -> None:
            left = datetime.timedelta(seconds=round((time.monotonic() - began) / (step - start) * (total - step)))
            speed = f"{values['tokens_per_second']:,.0f} tokens/s"
            if "mfu" in values:
                speed += f"  MFU {values['mfu']:.0%}"
            line = f"step {step}/{total}  {_brief(values)}  {speed}  {left} left"
            bar.update(task, completed=step, description=line)
            if not console.is_terminal and (step % interval == 0 or step == total):
                console.say(line)

        yield show


def describe_evaluation(step: int, values: Mapping[str, float]) -> str:
    likelier = f"  chosen likelier {values['logps/accuracies']:.0%}" if "logps/accuracies" in values else ""
    return f"held out, after step {step}:  {_brief(values)}{likelier}"


def _brief(values: Mapping[str, float]) -> str:
    """The loss, its terms and the accuracies."""
    terms = {name.removeprefix("loss/"): value for name, value in values.items() if name.startswith("loss/")}
    generated = {name: values[key] for name in ("reward", "accuracy") if (key := f"generated/{name}") in values}
    parts = [f"loss {values['loss']:.4f}"] if "loss" in values else [] if generated else ["no examples"]
    if len(terms) > 1:
        parts.append("(" + ", ".join(f"{name} {value:.3f}" for name, value in terms.items()) + ")")
    if "rewards/accuracies" in values:
        parts.append(f" reward accuracy {values['rewards/accuracies']:.0%}")
    if "reward" in values:
        parts.append(f" reward {values['reward']:.3f}")
    if "accuracy" in generated:
        parts.append(f" generated accuracy {generated['accuracy']:.1%}")
    elif generated:
        parts.append(f" generated reward {generated['reward']:.3f}")
    if "accept_rate" in values:
        parts.append(f" accept rate {values['accept_rate']:.0%}")
    return " ".join(parts).strip()
