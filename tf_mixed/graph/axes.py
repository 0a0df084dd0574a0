"""Labels the axes of a product, as an einsum does, whatever its op."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_mixed.graph.call import Call

Labels = Sequence[Hashable]


class Axes(NamedTuple):
    """An operand's axis whose label the result lacks is summed over.

    The label None marks an axis that reaches the result, but not index by index, as the positions
    of an image do under a sliding window. Its entries must share one scale.
    """

    first: Labels
    second: Labels
    result: Labels

    def kept(self, operand: int) -> list[int]:
        """The axes of an operand along which each index can have a scale of its own."""
        labels = enumerate(self[operand])
        return [axis for axis, label in labels if label is not None and label in self.result]

    def summed(self, operand: int) -> list[int]:
        labels = enumerate(self[operand])
        return [axis for axis, label in labels if label is not None and label not in self.result]

    def in_result(self, chosen: Sequence[Sequence[int]]) -> list[int]:
        """The result's axes that come from some chosen axes of each operand."""
        labels = {self[operand][axis] for operand, axes in enumerate(chosen) for axis in axes}
        return [axis for axis, label in enumerate(self.result) if label in labels]


def of(call: Call) -> Axes | None:
    """None if a rank is unknown, or if this is more than a sum of products of pairs."""
    ranks = [operand.shape.rank for operand in call.operands]
    if None in ranks:
        return None
    if call.op_type == "Einsum":
        return _of_einsum(tf.compat.as_str(call.attributes["equation"]), ranks)
    return _of_matmul(call, ranks) if "MatMul" in call.op_type else _of_convolution(call, ranks)


def has_vector(call: Call, axes: Axes) -> bool:
    """Whether all of one operand is summed over."""
    return "Conv" not in call.op_type and any(
        all(operand.shape[axis] == 1 for axis in axes.kept(i))
        for i, operand in enumerate(call.operands)
    )


def last_or_channel_axis(call: Call, rank: int) -> int:
    """Where the features lie in the data of a product, or in its result."""
    is_first = tf.compat.as_str(call.attributes.get("data_format") or "").startswith("NC")
    return 1 if is_first else rank - 1


def terms(call: Call, axes: Axes) -> int | None:
    """How many terms each entry of the result sums at most, if the shapes tell."""
    first, second = (operand.shape for operand in call.operands)
    lengths = [second[axis] for axis in axes.summed(1)]
    if "Conv" not in call.op_type:
        of_first = dict(zip(axes.first, first, strict=True))
        labels = [axes.second[axis] for axis in axes.summed(1)]
        lengths = [of_first[a] if n is None else n for a, n in zip(labels, lengths, strict=True)]
    count: int | None = tf.TensorShape(lengths).num_elements()
    return count


def terms_when_run(call: Call) -> tf.Tensor:
    """As `terms`, from the shapes at run time. For what `of` cannot label, it is an upper bound."""
    if (axes := of(call)) is None:
        return tf.size(call.operands[1])
    shape = tf.shape(call.operands[1])
    return tf.reduce_prod([1, *(shape[axis] for axis in axes.summed(1))])


def _of_matmul(call: Call, ranks: list[int]) -> Axes:
    names = ("transpose_a", "transpose_b") if call.op_type == "MatMul" else ("adj_x", "adj_y")
    first, second = (
        [*range(2 - rank, 0), *(labels[::-1] if call.attributes[name] else labels)]
        for rank, labels, name in zip(ranks, ("ik", "kj"), names, strict=True)
    )
    return Axes(first, second, [*range(2 - max(ranks), 0), *"ij"])


def _of_einsum(equation: str, ranks: list[int]) -> Axes | None:
    def labels(subscripts: str, rank: int) -> list[Hashable]:
        before, dots, after = subscripts.partition("...")
        return [*before, *(range(len(before + after) - rank, 0) if dots else ()), *after]

    given, _, wanted = equation.partition("->")
    first, second = map(labels, given.split(","), ranks)
    broadcast = len({label for label in first + second if isinstance(label, int)})
    result = labels(wanted, len(wanted.replace("...", "")) + broadcast)
    has_diagonal = any(len(set(axes)) < len(axes) for axes in (first, second, result))
    sums_alone = (set(first) ^ set(second)) - set(result)
    return None if has_diagonal or sums_alone else Axes(first, second, result)


def _of_convolution(call: Call, ranks: list[int]) -> Axes | None:
    """A convolution and its two gradients relate the same three tensors.

    Those are the input, the kernel and the output. Each op takes two and gives the third.
    """
    if (rank := ranks[0]) != ranks[1]:
        return None
    is_channels_first = last_or_channel_axis(call, rank) == 1
    wanted = 0 if "BackpropInput" in call.op_type else 1 if "BackpropFilter" in call.op_type else 2
    inputs, kernel = (
        _described_shape(value, rank) if i == wanted else value.shape
        for i, value in enumerate(call.inputs[:2])
    )

    is_pointwise = (
        kernel[:-2].num_elements() == 1
        and set(call.attributes["strides"]) == {1}
        and not any(call.attributes.get("explicit_paddings") or ())
    )
    taps, in_positions, out_positions = (
        [(name, axis) for axis in range(rank - 2)] for name in ("tap", "in", "out")
    )
    positions: tuple[Labels, Labels] = (in_positions, out_positions)  # the kernel's gradient sums
    if is_pointwise:
        positions = (in_positions, in_positions)
    elif wanted != 1:
        positions = ([None] * (rank - 2),) * 2

    # The channels of the input, the kernel's two, and those of the output.
    channels: Labels = ("in", "in", "out", "out")
    if "Depthwise" in call.op_type and kernel[-1] == 1:
        channels = ("in", "in", None, "in")
    elif "Depthwise" in call.op_type:
        channels = (None, None, "multiplier", "out") if wanted == 0 else (None,) * 4
    elif kernel[-2] is None or kernel[-2] != inputs[1 if is_channels_first else -1]:
        channels = (None, "in" if wanted == 2 else None, "out", "out")  # there may be groups

    def image(positions: Labels, channel: Hashable) -> Labels:
        return ["n", channel, *positions] if is_channels_first else ["n", *positions, channel]

    of_input, of_output = image(positions[0], channels[0]), image(positions[1], channels[3])
    of_kernel = [*taps, *channels[1:3]]
    return (
        Axes(of_output, of_kernel, of_input),
        Axes(of_input, of_output, of_kernel),
        Axes(of_input, of_kernel, of_output),
    )[wanted]


def _described_shape(sizes: Any, rank: int) -> tf.TensorShape:
    """What is known of the shape that a vector of sizes holds."""
    sizes = tf.convert_to_tensor(sizes, dtype_hint=tf.int32)
    if tf.is_symbolic_tensor(sizes) and sizes.op.type in ("Shape", "ShapeN"):
        shape = sizes.op.inputs[sizes.value_index].shape
    else:
        values = tf.get_static_value(sizes, partial=True)
        shape = tf.TensorShape(None if values is None else list(values))
    return shape if shape.rank == rank else tf.TensorShape([None] * rank)
