"""Present a package's exports as its own, with the arguments that they share explained."""

import inspect
import re
import sys
from collections.abc import Callable

_ARGUMENTS = dict(
    X="`(n, p)`, a `Design` from `factor`, or a `Kernel`.",
    y="The targets, `(n,)` or `(n, q)`.",
    mean="E[y | x] at the rows of `X`, `(n,)` or `(n, q)`.",
    lam="λ ≥ 0 in ‖y − Xb‖²/n + λ‖Γb‖². An array is a grid, whose axes lead the result.",
    lams="The grid of λ ≥ 0, `(L,)`.",
    per_target="Whether the last axis of `lam` goes with the targets, rather than being a grid.",
    intercept='`"fit"`; `"drop"`, to centre but predict without one; or `"none"`.',
    weights="`(n,)`. They count rows, so n becomes their sum. A row of weight zero is absent.",
    tikhonov="Γ, a diagonal `(p,)` or a matrix `(k, p)`, which may be singular. By default I.",
    noise_var="The variance of the training noise: a scalar, one per target, or one per row.",
    test="The `Moments` to test on. In a sweep by default the model's, or a function of it.",
    folds="A number of contiguous blocks, a label per row, or `(train, test)` indices or masks.",
    key="A JAX random key.",
    model="The population to draw from: see `jaxridge.models`.",
    n="The number of training rows.",
    ns="Several numbers of rows, for an axis after the draws. Each is the first n of a draw's.",
    ps="The model sizes. Size p is the first p columns.",
    draws="A count, or a range of draw numbers. Draw i depends only on `key` and i.",
    batch_size="How many draws a device computes side by side. By default chosen from the shapes.",
    mesh="The devices to split the draws over. An eager call uses all local ones by default.",
    progress="Whether to show a progress bar. By default, only in a terminal or notebook.",
    ax="The axes to draw on. By default those of a new figure.",
)


def publish(package: str) -> None:
    module = sys.modules[package]
    for thing in (getattr(module, name) for name in module.__all__):
        if inspect.isfunction(thing):
            thing.__doc__ = _with_arguments(thing)
        if callable(thing):
            # Its methods too, or doctest would take them for another module's and skip them.
            members = (getattr(x, "__func__", x) for x in vars(thing).values())
            for owned in (
                thing,
                *(x for x in members if callable(x) and ">>>" in (x.__doc__ or "")),
            ):
                owned.__module__ = package


def _with_arguments(function: Callable) -> str:
    """The docstring, whose `Args:` now list every parameter in order."""
    text, _, example = (inspect.getdoc(function) or "").partition("\n\n>>> ")
    text, _, listed = text.partition("\n\nArgs:\n")
    own = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", listed, re.M))
    known = _ARGUMENTS | own
    lines = [f"    {x}: {known[x]}" for x in inspect.signature(function).parameters if x in known]
    return "\n\n".join([text, "\n".join(["Args:", *lines]), f">>> {example}"])
