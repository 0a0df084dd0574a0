"""The counts that `make counts` must not pass. XLA's fusions are easily upset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Count(NamedTuple):
    bytes: int
    kernels: int
    waits: int
    memory: int | None  # in temporary buffers, if the step is one program
    total: int | None = None  # with its weights, state and batch


class Limit(NamedTuple):
    """Ratios to the baseline's counts, on an H200."""

    model: str
    method: str
    baseline: str
    bytes: float | None = None
    kernels: float | None = None
    memory: float | None = None
    total: float | None = None
    cards: tuple[str, ...] = ("H200", "V100", "T4")


MORE_ON_OTHER_CARDS = 0.05  # bytes and kernels, over stock. Float32's are a limit on every card.
LIMITS = (
    Limit("transformer", "autocast", "stock", 1.00, 1.20, 0.75),
    Limit("transformer", "autocast+measuring", "stock", 1.32),
    *(
        Limit(model, method, "stock", most, 1.20)
        for model, most in (("gated", 1.00), ("bottleneck", 1.15), ("residual", 1.15))
        for method in ("autocast", "autocast-wrapped")
    ),
    Limit("residual-predict", "autocast", "float32", 1.00),
    Limit("transformer-predict", "autocast", "float32", 1.00),
    Limit("resnet50", "autocast", "stock", 1.15, 1.20, 1.15),
    Limit("frozen", "autocast", "stock", 1.10, 1.75, 1.03),
    Limit("convnet", "autocast", "stock", 0.75, 1.30, 0.83),
    Limit("lora", "autocast", "float32", 1.00),
    Limit("lora", "autocast", "stock", memory=1.12),
    Limit("generate", "autocast", "float32", 1.00, 1.10),
    Limit("lora", "autocast-float16", "float16", 1.20, total=1.10),
    Limit("generate", "autocast-float16", "float16", 1.20, total=1.10),
    *(
        Limit("long", method, "float16+remat", 1.00, 1.30, 1.00, cards=("V100", "T4"))
        for method in ("autocast+recompute", "autocast+remat")
    ),
    Limit("residual-plain-fit", "autocast", "float32", 1.00, 1.00),
    Limit("residual-plain-tape", "autocast", "float32", 1.00, 1.00),
    Limit("transformer-plain-fit", "autocast", "float32", 1.00, 1.00),
    Limit("transformer-plain-tape", "autocast", "float32", 1.00, 1.50),
    Limit("residual", "per-layer", "stock", 1.03, 1.20),
    Limit("gated", "per-layer", "stock", 1.05, 1.15),
)


# Bytes of total memory, on the cards that have 16 GB.
MOST_MEMORY = {("8B", "autocast+recompute"): 14e9, ("8B", "autocast+float32"): 14e9}


def passed(model: str, card: str, counts: Mapping[str, Count]) -> list[str]:
    found = [
        f"{model}, {method}, {card}: {count.total / 1e9:.2f} GB, and the limit is {most / 1e9:.0f}."
        for method, count in counts.items()
        if card != "H200" and (most := MOST_MEMORY.get((model, method))) and count.total > most
    ]
    for limit in LIMITS:
        is_counted = {limit.method, limit.baseline} <= counts.keys()
        if not (limit.model == model and card in limit.cards and is_counted):
            continue
        if card != "H200" and limit.baseline == "stock" and limit.bytes:
            # Stock needs less memory on those cards, so there the limit is stock's own.
            memory = limit.memory and max(limit.memory, 1.01)
            kernels = limit.kernels and limit.kernels + MORE_ON_OTHER_CARDS
            limit = limit._replace(bytes=limit.bytes + MORE_ON_OTHER_CARDS, kernels=kernels)
            limit = limit._replace(memory=memory)
        for field in ("bytes", "kernels", "memory", "total"):
            own, base = (getattr(counts[name], field) for name in (limit.method, limit.baseline))
            if (most := getattr(limit, field)) and own > most * base:
                found.append(
                    f"{model}, {limit.method}, {card}: {own / base:.3f} times {limit.baseline}'s "
                    f"{field}, and the limit is {most:.2f}."
                )
    return found
