"""The tables of products, and of the ops that XLA fuses."""


def with_value(value: tuple[int, ...], names: str) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(names.split(), value)


# Sums of products, with the positions of their two operands. Each is linear in either operand.
PRODUCTS = {
    **with_value(
        (0, 1), "BatchMatMulV2 BatchMatMulV3 Conv2D Conv3D DepthwiseConv2dNative Einsum MatMul"
    ),
    **with_value(
        (1, 2), "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput"
    ),
    **with_value(
        (0, 2), "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter"
    ),
}
# Ops that hold a product which we cannot scale, with the arguments that are multiplied.
OPAQUE_PRODUCTS = {
    **dict.fromkeys(("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"), ("input", "params")),
    **dict.fromkeys(("BlockLSTM", "BlockLSTMV2", "LSTMBlockCell"), ("x", "w")),
    **dict.fromkeys(("Conv", "FusedPadConv2D", "FusedResizeAndPadConv2D"), ("input", "filter")),
    **dict.fromkeys(("XlaConv", "XlaConvV2", "XlaDot", "XlaDotV2"), ("lhs", "rhs")),
    **dict.fromkeys(("SparseMatMul", "SparseMatrixMatMul", "SparseMatrixSparseMatMul"), ("a", "b")),
    "BatchMatMul": ("x", "y"),
    "GRUBlockCell": ("x", "w_ru"),
    "SparseTensorDenseMatMul": ("a_values", "b"),
}

# These only rearrange a tensor's entries, and keep all of them.
LAYOUT = frozenset(
    """DepthToSpace EnsureShape ExpandDims Identity Reshape SpaceToDepth Squeeze StopGradient
    Transpose""".split()
)
# XLA computes these inside the kernel that reads their result, and need not store that.
FUSIBLE = LAYOUT | frozenset(
    """Abs Add AddN AddV2 BiasAdd BroadcastTo Cast Const Elu EluGrad Equal Erf Erfc Exp Fill Greater
    GreaterEqual LeakyRelu LeakyReluGrad Less LessEqual Maximum Minimum Mul Neg OnesLike Pad Pow
    RealDiv Reciprocal Relu Relu6 Relu6Grad ReluGrad Rsqrt Select SelectV2 Sigmoid SigmoidGrad Slice
    Softplus Sqrt Square SquaredDifference StridedSlice StridedSliceGrad Sub Tanh TanhGrad Tile
    ZerosLike""".split()
)
# These read the shape of a tensor, and none of its entries.
SHAPE_OPS = frozenset({"Rank", "Shape", "ShapeN", "Size"})

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
LOOPS = frozenset({"While", "StatelessWhile"})
# A block is an op that holds graphs of its own, its bodies.
BLOCKS = CALLS | LOOPS | {"If", "StatelessIf", "Case", "StatelessCase"}
