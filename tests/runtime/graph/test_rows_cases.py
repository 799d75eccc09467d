"""Graphs for test_rows.py, whose `Constants` explains names such as v0_1 and w4x4."""

N = "s = Shape(x) n = Gather(s, i0) n1 = Unsqueeze(n, v0) "
MATRIX, TOKENS, IMAGE = "float[N,4] x", "float[N,S,4] x", "float[N,2,8,8] x"
GRID = (
    N
    + """l = Gather(s, i1) r = Range(i0, n, i1) row = Unsqueeze(r, v1) p = Range(i0, l, i1) at = Unsqueeze(p, v0)
    flat = Reshape(x, vm1_4) rows = Unsqueeze(row, v2) zeros = ArgMax<axis=1>(x) best = Slice(zeros, v0, v1, v2) """
)
APART = {
    "own row by flat index": (TOKENS, GRID + "start = Mul(row, l) to = Add(at, start) y = Gather(flat, to)"),
    "fused rotary embedding": (
        "float[N,2,4] x, int64[N,2] at",
        "y = com.microsoft.RotaryEmbedding<num_heads=1>(x, at, w8x2, w8x2)",
    ),
    "quantised lookup": (
        "int64[N,S] x",
        """e = com.microsoft.GatherBlockQuantized<block_size=16, bits=4>(q8x8, x, w8x1)
        r = Reshape(e, vm1_16) s = Shape(e) y = Reshape(r, s)""",
    ),
    "own row by coordinates": (TOKENS, GRID + "to = Concat<axis=-1>(rows, best) y = GatherND(x, to)"),
    "row numbers used for a shape": (TOKENS, GRID + "m = Max(row, at) t = Shape(m) y = Expand(at, t)"),
    "mean pooling and L2 norm": (
        TOKENS + ", int64[N,S] mask",
        """u = Unsqueeze(mask, vm1) s = Shape(x) m = Expand(u, s) c = Cast<to=1>(m) p = Mul(x, c)
        t = ReduceSum<keepdims=0>(p, v1)
        k = ReduceSum<keepdims=0>(c, v1) d = Div(t, k) l = ReduceL2<axes=[1]>(d) y = Div(d, l)""",
    ),
    "class token": (
        TOKENS,
        N
        + """t = Concat<axis=0>(n1, vm1_m1) ts = Shape(t) ones = ConstantOfShape<value=int64[1]{1}>(ts)
        neg = Mul(ones, im1) e = Equal(t, neg) to = Where(e, ones, t)
        c = Expand(w1x1x4, to) j = Concat<axis=1>(c, x) y = Gather<axis=1>(j, i0)""",
    ),
    "tokens merged and split": (
        TOKENS,
        "s = Shape(x) a = Reshape(x, vm1_4) b = Gemm(a, w4x4, w4) y = Reshape(b, s)",
    ),
    "heads merged and split": (
        TOKENS,
        N
        + """l = Gather(s, v1) a = Reshape(x, v0_0_2_2) b = Transpose<perm=[0,2,1,3]>(a) nh = Mul(n1, v2)
        t = Concat<axis=0>(nh, vm1, v2) c = Reshape(b, t) k = Transpose<perm=[0,2,1]>(c) d = MatMul(c, k) e = Softmax(d)
        back = Concat<axis=0>(n1, v2, l, l) y = Reshape(e, back)""",
    ),
    "sequence first, as in torch's attention": (
        TOKENS,
        """a = Transpose<perm=[1,0,2]>(x) s = Shape(a) b = Reshape(a, vm1_4) c = Gemm(b, w4x4) d = Reshape(c, s)
        y = Transpose<perm=[1,0,2]>(d)""",
    ),
    "positions from a range": (
        TOKENS,
        "s = Shape(x) l = Gather(s, i1) r = Range(i0, l, i1) p = Gather(w9x4, r) y = Add(x, p)",
    ),
    "positions from a running count": ("int64[N,S] x", "c = CumSum(x, i1) y = Gather(w20x4, c)"),
    "convolutions viewed flat": (
        IMAGE,
        """a = Conv(x, w3x2x3x3) b = BatchNormalization(a, w3, w3, w3, f1_1_1)
        c = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(b) d = Reshape(c, vm1_27) y = MatMul(d, w27x2)""",
    ),
    "resize by scales": (IMAGE, 'y = Resize<mode="linear">(x, , f1_1_2_2)'),
    "resize to sizes": (IMAGE, "s = Shape<end=2>(x) t = Concat<axis=0>(s, v5_5) y = Resize(x, , , t)"),
    "pad, slice and split": (
        MATRIX,
        "a = Pad(x, v0_1_0_1) b = Slice(a, v0_1, v9223372036854775807_5) c, d = Split<axis=1>(b) y = Mul(c, d)",
    ),
    "static QDQ": (MATRIX, "a = QuantizeLinear(x, scale, zero) y = DequantizeLinear(a, scale, zero)"),
    "QLinear": (
        IMAGE,
        """a = QuantizeLinear(x, scale, zero) b = QLinearConv(a, scale, zero, q2x2x1x1, scale, zero, half, zero)
        c = com.microsoft.QLinearAdd(a, scale, zero, b, half, zero, half, zero)
        d = com.microsoft.QLinearGlobalAveragePool(c, half, zero, half, zero) e = Flatten(d)
        y = QLinearMatMul(e, half, zero, q2x3, scale, zero, half, zero)""",
    ),
    "LSTM with a zero state": (
        TOKENS,
        N
        + """t = Concat<axis=0>(v1, n1, v2) h0 = ConstantOfShape(t) a = Transpose<perm=[1,0,2]>(x)
        all, h = LSTM<hidden_size=2>(a, w1x8x4, w1x8x2, , , h0, h0) y = Squeeze(h, v0)""",
    ),
    "GRU": (
        TOKENS,
        "a = Transpose<perm=[1,0,2]>(x) b = GRU<hidden_size=2>(a, w1x6x4, w1x6x2) y = Transpose<perm=[2,0,1,3]>(b)",
    ),
    "einsum": (TOKENS, 'a = Einsum<equation="bqd,bkd->bqk">(x, x) y = Einsum<equation="...k,kj">(a, w4x3)'),
    "top k gathered": (MATRIX, "v, i = TopK(x, v2) y = GatherElements<axis=1>(x, i)"),
    "gather within a row": (TOKENS + ", int64[N,1] at", "y = GatherND<batch_dims=1>(x, at)"),
    "fused transformer": (
        "int32[N,S] x, int32[N,S] mask",
        """e, k = com.microsoft.EmbedLayerNormalization(x, x, w9x4, w8x4, w5x4, w4, w4, mask)
        a = com.microsoft.Attention<num_heads=2>(e, w4x12, w12, k)
        b = com.microsoft.SkipLayerNormalization(a, e, w4, w4)
        c = com.microsoft.MultiHeadAttention<num_heads=2>(b, b, e) y = com.microsoft.BiasGelu(c, w4)""",
    ),
    "scikit-learn pipeline": (
        MATRIX,
        """a = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x) b = ai.onnx.ml.Normalizer<norm="L2">(a)
        y = ai.onnx.ml.LinearRegressor<coefficients=[1.0,2.0,3.0,4.0], intercepts=[0.5]>(b)""",
    ),
    "labels looked up": (
        MATRIX,
        "a = ArgMax<axis=1>(x) b = ai.onnx.ml.ArrayFeatureExtractor(v5_6_7_8, a) y = Reshape(b, vm1)",
    ),
    "branch on another axis": (
        TOKENS,
        """s = Shape(x) l = Gather(s, i1) c = Greater(l, i2)
        y = If(c) <then_branch = t () => (float[N,S,4] a) { a = Relu(x) },
                   else_branch = e () => (float[N,S,4] b) { b = Neg(x) }>""",
    ),
    "mixing that reaches no output": (MATRIX, "unused = ReduceMean(x) y = Relu(x)"),
    "standard attention": (TOKENS, "y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, w4x4)", 23),
}
MIXED = {
    "flat index with another stride": ("Gather", TOKENS, GRID + "a = Mul(row, i2) b = Add(a, at) y = Gather(flat, b)"),
    "flat index past its row": (
        "Gather",
        TOKENS,
        GRID + "a = Mul(row, l) b = Add(a, at) c = Add(b, i1) y = Gather(flat, c)",
    ),
    "flat index from data": ("Gather", TOKENS, GRID + "a = Mul(rows, l) b = Add(a, best) y = Gather(flat, b)"),
    "previous row": ("Gather", TOKENS, GRID + "a = Add(r, im1) y = Gather(x, a)"),
    "row number as second coordinate": ("GatherND", TOKENS, GRID + "a = Concat<axis=2>(best, rows) y = GatherND(x, a)"),
    "row number as both coordinates": ("GatherND", TOKENS, GRID + "a = Concat<axis=2>(rows, rows) y = GatherND(x, a)"),
    "row number expanded to two coordinates": ("GatherND", TOKENS, GRID + "a = Expand(row, v1_2) y = GatherND(x, a)"),
    "row number as a table index": ("Range", TOKENS, GRID + "y = Gather(w9x4, r)"),
    "mean": ("ReduceMean", MATRIX, "m = ReduceMean<axes=[0]>(x) y = Sub(x, m)"),
    "maximum of everything": ("ReduceMax", MATRIX, "m = ReduceMax(x) y = Div(x, m)"),
    "softmax": ("Softmax", MATRIX, "y = Softmax<axis=0>(x)"),
    "old softmax flattens": (
        "Softmax",
        MATRIX,
        "a = Transpose(x) b = Softmax<axis=0>(a) y = Transpose(b)",
        12,
    ),
    "layer norm": ("LayerNormalization", MATRIX, "y = LayerNormalization<axis=0>(x, w4)"),
    "sort": ("TopK", MATRIX, "y, i = TopK<axis=0>(x, v1)"),
    "dynamic quantisation": ("DynamicQuantizeLinear", MATRIX, "y, s, z = DynamicQuantizeLinear(x)"),
    "fused quantisation": ("DynamicQuantizeMatMul", MATRIX, "y = com.microsoft.DynamicQuantizeMatMul(x, q4x2, scale)"),
    "a scale for each row": ("QuantizeLinear", MATRIX, "y = QuantizeLinear<axis=0>(x, f1_2)"),
    "noise": ("RandomNormalLike", MATRIX, "r = RandomNormalLike(x) y = Add(x, r)"),
    "shared noise": ("RandomUniform", MATRIX, "r = RandomUniform<shape=[4]>() y = Add(x, r)"),
    "training dropout": ("Dropout", MATRIX, "y = Dropout(x, half, yes)"),
    "training batch norm": ("BatchNorm", MATRIX, "y, m, v = BatchNormalization<training_mode=1>(x, w4, w4, w4, w4)"),
    "divided by the count": ("Div", MATRIX, N + "c = Cast<to=1>(n) y = Div(x, c)"),
    "count as a table index": ("Gather", MATRIX, N + "c = Gather(w9x4, n) y = Add(x, c)"),
    "count as a slice bound": ("Slice", MATRIX, N + "y = Slice(x, v0, n1, v1)"),
    "count as a width": ("Expand", "float[N,1] x", N + "t = Concat<axis=0>(v1, n1) y = Expand(x, t)"),
    "row numbers": ("Range", "int64[N] x", N + "r = Range(i0, n, i1) y = Add(x, r)"),
    "slice": ("Slice", MATRIX, "y = Slice(x, v0, v2, v0)"),
    "reversal": ("Slice", MATRIX, "y = Slice(x, vm1, vm999, v0, vm1)"),
    "first row": ("Gather", MATRIX, "a = Gather(x, i0) y = Add(x, a)"),
    "indices that reach any row": ("Gather", MATRIX + ", int64[N] at", "y = Gather(x, at)"),
    "flat indices": ("Gather", MATRIX + ", int64[N] at", "a = Reshape(x, vm1) y = Gather(a, at)"),
    "elements of any row": ("GatherElements", MATRIX + ", int64[N,4] at", "y = GatherElements(x, at)"),
    "table read by position": ("GatherElements", "int64[N,4] x", "y = GatherElements<axis=1>(w9x4, x)"),
    "coordinates of any row": ("GatherND", MATRIX + ", int64[N,1] at", "y = GatherND(x, at)"),
    "running sum": ("CumSum", MATRIX, "y = CumSum(x, i0)"),
    "shift": ("Pad", MATRIX, "y = Pad(x, v1_0_m1_0)"),
    "tile": ("Tile", MATRIX, "y = Tile(x, v2_1)"),
    "concat": ("Concat", MATRIX, "y = Concat<axis=0>(x, x)"),
    "triangle": ("Trilu", MATRIX, "y = Trilu(x)"),
    "interleaving": ("Reshape", MATRIX, "a = Reshape(x, v4_m1) y = Transpose(a)"),
    "transposed and viewed back": ("Reshape", MATRIX, "s = Shape(x) a = Transpose(x) y = Reshape(a, s)"),
    "width that may not divide": ("Reshape", "float[N,S] x", "y = Reshape(x, vm1_4)"),
    "batch baked into a view": ("Reshape", MATRIX, "y = Reshape(x, v1_4)"),
    "similarities": ("MatMul", MATRIX, "t = Transpose(x) y = MatMul(x, t)"),
    "covariance": ("Gemm", MATRIX, "c = Gemm<transA=1>(x, x) y = MatMul(x, c)"),
    "einsum": ("Einsum", MATRIX, 'y = Einsum<equation="ad,bd->a">(x, x)'),
    "vector against column": ("Add", "float[N] x", "c = Unsqueeze(x, v1) y = Add(x, c)"),
    "constant with rows": ("Add", MATRIX, "y = Add(x, w2x4)"),
    "one name for two axes": ("Add", "float[N,N] x", "t = Transpose(x) y = Add(x, t)"),
    "squeeze without axes": ("Squeeze", "float[N,1,4] x", "y = Squeeze(x)"),
    "pooling indices": ("MaxPool", IMAGE, "p, y = MaxPool<kernel_shape=[2,2]>(x)"),
    "rows as channels": ("Conv", IMAGE, "a = Transpose<perm=[1,0,2,3]>(x) y = Conv(a, w2x2x1x1)"),
    "rows as time": ("GRU", TOKENS, "y = GRU<hidden_size=2>(x, w1x6x4, w1x6x2)"),
    "resized batch": ("Resize", IMAGE, "y = Resize(x, , f2_1_1_1)"),
    "interpolated matrix": ("Resize", MATRIX, 'y = Resize<mode="linear">(x, , f1_2)'),
    "vector as one sample": ("Normalizer", "float[N] x", "y = ai.onnx.ml.Normalizer(x)"),
    "shape from data": ("NonZero", MATRIX, "a = NonZero(x) y = Transpose(a)"),
    "unknown operator": ("Mystery", MATRIX, "y = com.microsoft.Mystery(x)"),
    "malformed node": ("Concat", MATRIX, "y = Concat(x, x)"),
    "branch on the count": (
        "If",
        MATRIX,
        N
        + """c = Equal(n, i1)
        y = If(c) <then_branch = t () => (a) { a = Relu(x) }, else_branch = e () => (b) { b = Neg(x) }>""",
    ),
    "mixing inside a branch": (
        "Softmax",
        MATRIX,
        "y = If(yes) <then_branch = t () => (a) { a = Softmax<axis=0>(x) }, else_branch = e () => (b) { b = Neg(x) }>",
    ),
}
