"""The float32 entries that leave an op in PyTorch, and why. An entry that stops doing so fails the suite."""

from fnmatch import fnmatchcase

FALLBACKS = {
    "Draws from PyTorch's generator, so that seeds match": """
        bernoulli cauchy exponential geometric log_normal multinomial normal* rand* uniform nn.functional.alpha_dropout
        nn.functional.dropout* nn.functional.feature_alpha_dropout.with_train nn.functional.multi_head_attention_forward
        nn.functional.rrelu nn.functional.scaled_dot_product_attention nn.functional.fractional_max_pool*
    """,
    "Has a complex32, sparse or uint64 tensor": "chalf to_sparse hash_tensor",
    "Factorises or inverts a matrix": """
        cholesky* geqrf logdet lu* ormqr *_lowrank pinverse qr svd triangular_solve matrix_exp linalg.cholesky*
        linalg.cond linalg.det linalg.eig* linalg.householder_product linalg.inv* linalg.ldl* linalg.lu*
        linalg.matrix_norm linalg.matrix_power linalg.matrix_rank* linalg.norm* linalg.pinv* linalg.qr linalg.slogdet
        linalg.solve linalg.solve_ex linalg.svd* linalg.tensorinv linalg.tensorsolve norm.nuc
        linalg.matrix_sqrth linalg.polar
    """,
    "Is a special function": """
        digamma erfc erfinv frexp i0 igamma* lgamma mvlgamma* nextafter polygamma* signal.windows.kaiser special.airy_ai
        special.*bessel* special.*polynomial* special.erfcx special.i[01]* special.log_ndtr special.ndtri
        special.polygamma* special.zeta
    """,
    "Writes to an input's storage, which Dynamo does not guard": "as_strided_scatter",
    "Has no lowering": """
        histogram* unique* _segment_reduce* nn.functional.embedding nn.functional.embedding_bag
        nn.functional.linear_cross_entropy.chunked* nn.functional.interpolate.inter-area
    """,
}

UNTRACEABLE = {
    "allclose", "corrcoef", "cov", "equal", "linalg.lstsq", "linalg.lstsq.grad_oriented", "nn.functional.ctc_loss",
    "nn.functional.gaussian_nll_loss", "resize_", "resize_as_", "sparse.mm.reduce", "sparse.sampled_addmm",
    "jiterator_unary", "jiterator_binary", "jiterator_binary_return_by_ref", "jiterator_2inputs_2outputs",
    "jiterator_4inputs_with_extra_args",
}  # fmt: skip
"""torch cannot trace any of their samples, or run them on a CPU, so no backend meets them."""


def reason_for_fallback(name):
    return next((why for why, names in FALLBACKS.items() if any(fnmatchcase(name, n) for n in names.split())), None)


def surprise(name, outcome):
    """How an outcome of all the entry's samples contradicts these lists, or None."""
    if (name in UNTRACEABLE) == bool(outcome.samples):
        return "it was traced" if outcome.samples else "no sample was traced"
    if outcome.samples and bool(reason_for_fallback(name)) != bool(outcome.fallbacks):
        return f"it falls back: {outcome.fallbacks}" if outcome.fallbacks else "it no longer falls back"
    return None
