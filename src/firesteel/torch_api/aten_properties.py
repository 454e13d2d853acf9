"""Properties of ATen operators that their schemas and tags do not state.

Each property is a set of names as `operators.name_of` gives them: `add_` for `aten.add_.Tensor`. An operator that a
set leaves out is treated conservatively. A test checks that each name exists in ATen.
"""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What an operator computes

FILLED_FACTORIES = _names("full ones scalar_tensor zeros")  # every element is one given number
FACTORIES = FILLED_FACTORIES | _names("arange empty empty_strided")  # they take no tensor
UNINITIALIZED = _names("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
COMPARISONS = _names("eq ne lt le gt ge")
DIVISIONS = _names("div floor_divide fmod remainder")  # on integers, they raise for a divisor of zero
FILLS = _names("fill index_fill masked_fill")  # they write one number into a tensor
COPIES = _names("_to_copy copy index_put where")  # they convert elements, and do no arithmetic on them
ASSEMBLING = _names("cat constant_pad_nd select_scatter slice_scatter")  # they join whole blocks into one tensor
RESHAPES = _names("_to_copy alias clone detach expand permute squeeze unsqueeze view")  # they keep every element
# These only move the elements of their first operand.
DATA_MOVEMENT = _names(
    "clone copy embedding gather index index_copy index_put index_select select_scatter slice_scatter"
)

# Aliasing and mutation

# The views whose geometry functionalization can follow.
VIEWS = _names("""
    _conj _neg_view _reshape_alias alias detach diagonal expand permute select slice squeeze t transpose unfold
    unsqueeze view view_as_complex view_as_real""")
IN_PLACE_VIEWS = _names("as_strided_ squeeze_ t_ transpose_ unsqueeze_")
UNDECLARED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes")  # their schemas show no aliasing
# These write arguments that their schemas do not mark as written.
MISLEADING_SCHEMA = _names("""
    batch_norm_gather_stats batch_norm_gather_stats_with_counts batch_norm_update_stats miopen_batch_norm
    record_stream""")
# On the CPU, `_foreach_<name>` is a loop over the tensor method of the same name.
FOREACH_LOOPS = _names("""
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow reciprocal round rsqrt sigmoid sign sin sinh
    sqrt sub tan tanh trunc zero""")

# Failure

# Once their sizes have been checked, no data makes these raise.
INFALLIBLE = FACTORIES | _names("""
    _adaptive_avg_pool2d _log_softmax _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _safe_softmax _scaled_dot_product_flash_attention_for_cpu _softmax addmm all amax amin any argmax argmin
    as_strided_scatter avg_pool2d baddbmm bmm cat constant_pad_nd convolution cumsum diagonal_scatter empty_like
    fill flip full_like linalg_vector_norm max max_pool2d_with_indices mean min mm mv native_batch_norm
    native_group_norm native_layer_norm new_empty new_empty_strided new_full new_ones new_zeros ones_like prod repeat
    roll select_scatter slice_scatter sort stack sum sym_size topk tril triu var var_mean zero zeros_like""")
INFALLIBLE_UPDATES = _names("copy_ masked_fill_ tril_ triu_")

# Autograd

# Autograd saves the `self` of these, but no derivative of any order reads more of it than its layout.
SAVES_ONLY_LAYOUT = _names("""
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d gather
    max_pool2d_with_indices max_pool3d_with_indices nll_loss2d_forward nll_loss_forward reflection_pad1d
    reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d take""")
# Their gradient reads their result unless that has a zero. On fakes it does not, so a hook on the result would miss
# what a second derivative brings.
DATA_CHOOSES_GRADIENT = _names("_linalg_det cumprod cumprod_ prod")

# Numerics

# These round nothing, so every correct implementation gives the same bits from the same operands.
BIT_EXACT = _names("""
    _local_scalar_dense _to_copy _unsafe_view abs amax amin argmax argmin cat ceil clamp clamp_max clamp_min clone
    constant_pad_nd copy copysign embedding eq fill flip floor full full_like gather ge gt hardtanh index index_select
    isinf isnan le lift_fresh lt masked_fill max max_pool2d_with_indices maximum min minimum ne neg new_full new_ones
    new_zeros nonzero ones ones_like relu repeat roll round scalar_tensor select_scatter sign signbit slice_scatter sort
    stack threshold_backward topk tril triu trunc where zero zeros zeros_like""")
# The last digits of a large operand decide the whole result.
PRECISION_SENSITIVE = _names("ceil cos floor round sin trunc")
# The CPU has kernels of these for every float type. Others, such as linear algebra and FFTs, may lack the 16-bit ones.
ALL_FLOAT_TYPES = _names("""
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _log_softmax _log_softmax_backward_data
    _native_batch_norm_legit_no_training _safe_softmax _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward _softmax _softmax_backward_data addmm addmv amax amin
    avg_pool2d avg_pool2d_backward baddbmm bmm cat constant_pad_nd convolution convolution_backward
    cumsum flip full max_pool2d_with_indices mean mm mv native_group_norm native_layer_norm native_layer_norm_backward
    ones scalar_tensor stack sum upsample_bilinear2d upsample_nearest2d var var_mean zeros""")

# CUDA

FUSED_ATTENTION = _names("""
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward""")
# A vendor's library has kernels of these that no decomposition would beat.
VENDOR_TUNED = FUSED_ATTENTION | _names("convolution convolution_backward cudnn_batch_norm cudnn_batch_norm_backward")
# The integers that these return beside their tensors are sizes, so they do not wait for the device.
RETURNS_SIZES = _names("""
    _cudnn_attention_forward _efficient_attention_forward _scaled_dot_product_cudnn_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_fused_attention_overrideable""")
# Unless they are being captured, these dereference `philox_seed` and `philox_offset` on the host.
READS_SEED_ON_HOST = _names("_efficient_attention_backward _scaled_dot_product_efficient_attention_backward")
# These never synchronize with the host, so a CUDA graph can capture them.
CUDA_CAPTURABLE = FUSED_ATTENTION | _names("""
    mm addmm bmm baddbmm mv addmv dot _int_mm _scaled_mm convolution convolution_backward
    _to_copy _unsafe_view cat clone complex constant_pad_nd copy flip polar repeat roll stack tril triu
    arange empty empty_like empty_strided eye fill full full_like ones ones_like zeros zeros_like
    cumprod cumsum logcumsumexp sort topk
    _adaptive_avg_pool2d_backward avg_pool2d_backward embedding_dense_backward max_pool2d_with_indices_backward
    upsample_bilinear2d_backward upsample_nearest2d_backward""")
# torch gives a captured random operator a fresh offset into the stream on each replay.
CUDA_CAPTURABLE |= _names("bernoulli exponential native_dropout rand rand_like randint randn randn_like uniform")
