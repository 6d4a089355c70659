"""Finds llama.cpp's fastest setting for a workload."""

import math
from dataclasses import replace

from llama_runner import Model, Runner, Setting
from report import note
from workloads import Workload


def time_briefly(model: Model, workload: Workload, threads: int) -> float:
    runner = Runner(Setting(model), workload.shortened(), threads)
    seconds = min(runner.run(), runner.run())
    runner.close()
    note(f"  llama.cpp {model.name}, shortened: {seconds:.2f} s")
    return seconds


def trial(runner: Runner, limit_seconds: float) -> float:
    seconds = runner.run(limit_seconds)
    note(f"  llama.cpp {runner.setting}: {'slower' if math.isinf(seconds) else f'{seconds:.2f} s'}")
    return seconds


def fastest(models: list[Model], workload: Workload, threads: int) -> Runner:
    """The weights' type matters only to the products, so a shortened workload settles it. The
    other factors matter to attention, and get the whole."""
    model = min(models, key=lambda model: time_briefly(model, workload, threads))
    best = Runner(Setting(model), workload, threads)
    if not model.attends:
        return best
    best_seconds = trial(best, math.inf)
    others = [replace(best.setting, flash=False)]
    if len(workload.prompts) > 1:
        others += [replace(setting, unified=True) for setting in (best.setting, *others)]
    for setting in others:
        other = Runner(setting, workload, threads)
        if (seconds := trial(other, best_seconds)) < best_seconds:
            best, other, best_seconds = other, best, seconds
        other.close()
    return best
