"""Names and types foreign columns, and says which of them a request may leave out.

A column that is not named here may change the result, so a request must give it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernel_meta import limits
from kernel_meta.columns import Column, ColumnType, Value, format_value
from kernel_meta.errors import InputError
from kernel_meta.importers.trees import check_limit
from kernel_meta.names import check_column_name


class Roles(NamedTuple):
    tuning: str
    """This pattern matches the columns that change only speed or follow from others."""
    defaults: Mapping[str, Value]
    """These are for features that are off unless they are asked for."""
    dtypes: str
    """This pattern matches the columns that hold element types."""


ATTENTION = Roles(
    tuning=(
        r"tile_size_(q|kv)|step_(q|kv)|head_dim_per_cta_v|kernel_type|tile_scheduler|m_tile_size"
        r"|multi_ctas_kv_mode|groups_(tokens_)?heads_q|max_num_heads_q_per_kv_in_cta"
        r"|reuse_smem_k_for_v|2_cta_mma|unroll_step|flash_attention|warp_specialization|tiled"
    ),
    defaults={
        **{f"num_elts_per_sage_attn_blk_{tensor}": 0 for tensor in "qkpv"},
        **{f"sage_block_size_{tensor}": 0 for tensor in "qkv"},
        "sparse_attn": 0,
        "sparse_mla": False,
        "skips_softmax_when_possible": False,
        "enable_skip_softmax": False,
        "fp16_softmax": False,
        "enable_attn_logit_softcapping": False,
        "enable_qk_tanh_scale": False,
        "interleaved": False,
        "reserved1": False,
        "reserved2": False,
        "reserved_param": False,
    },
    dtypes=r"(\w+_)?data_type(_\w+)?",
)

GEMM = Roles(
    tuning=(
        r"(valid_)?[mnk]|(mma_)?tile_[mnk]|mma_([mnk]|kind)|dtype_mma_[ab]|tile_scheduler"
        r"|(fallback_)?cluster_dim_[xyz]|clc_fast_drain|cta_swizzle_type|sched_host_task"
        r"|epilogue_(tile_n|ldtm_dps|ldtm_bits)|enables_((delayed_)?early_exit|global_ptx_knobs)"
        r"|num_(stages|regs|warps|slices)(_\w+)?|num_(epilogue_warps|batches|tokens)"
        r"|(split|slice)_k|grid_(trigger|wait)_\w+|hoist_\w+|prefetch_b|patch_f2fp"
        r"|fuse_(load_sf_task|utccp_with_utcmma)|sf_block_size_[abc]|route_sfs_impl"
        r"|use_(custom_mma_schedule|flexible_cluster_dims|hoist_try_wait_for_custom_mma_schedule"
        r"|max_tmem_overlap|tma_store|tma_oob_opt|two_tma_load_warps|two_mma_warps"
        r"|unroll_loop2x_for_mma|customized_mma3x_nv_fp4)"
    ),
    defaults={
        "all_reduce_algo": 0,
        "mock_all_reduce": 0,
        "world_size": 1,
        "output_debug_tensors": 0,
        "dtype_acc": "fp32",
        "bias_type": 0,
        "bias_dtype": "fp32",
        "fused_bias_shuffle_mode": 0,
        "eltwise_act_type": 0,
        "fused_act": 0,
        "route_impl": 0,
        "sparsity_a": 0,
        "sf_reshape_factor": 1,
        "use_deep_seek_fp8": 0,
        "use_per_token_sf_a": 0,
        "use_per_token_sf_b": 0,
        "batch_stride_in_tokens": -1,
        "is_uniform_num_tokens_per_batch": 0,
    },
    dtypes=r"(\w+_)?dtype(_\w+)?",
)

AITER = Roles(
    tuning=r"tile_?[mnk]|ts(_qo|_kv)?|sub_gu_[mn]|tg_num_per_cu|pf",
    defaults={},
    dtypes=r"dtype|(q|kv)_type",
)


def column_name(written: str) -> str:
    """`mHeadDimQk` is `head_dim_qk`, and `subGU_m` is `sub_gu_m`."""
    bare = re.sub(r"^m(?=[A-Z0-9])", "", written.strip())
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[ -]+", "_", bare)
    return words.lower()


def column_names(written: Sequence[str], where: str) -> list[str]:
    check_limit(where, len(written), limits.COLUMNS, "columns")
    names = [column_name(name) for name in written]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{where} has the column {name!r} twice")
    return names


def parse_cell(text: str) -> Value:
    """Anything but an integer or a boolean stays as written."""
    if re.fullmatch(r"[+-]?(0|[1-9][0-9]{0,17})", text):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def declare_column(
    name: str, cells: Sequence[Value], roles: Roles, where: str
) -> tuple[Column, Sequence[Value]]:
    """Returns the column for these cells, and the cells as it holds them."""
    try:
        check_column_name(name)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    kinds = set(map(type, cells))
    type_: ColumnType = "bool" if kinds == {bool} else "str" if str in kinds else "int"
    if re.fullmatch(roles.dtypes, name) and type_ == "str":
        type_ = "dtype"
    column = Column(name, type_, tuning=bool(re.fullmatch(roles.tuning, name)))
    if name in roles.defaults:
        default = roles.defaults[name]
        # A column of another type than we know it by may no longer mean what it did.
        if isinstance(default, str) == (str in kinds):
            column = column._replace(default=column.coerce(default))
    if str in kinds:
        cells = [format_value(cell) for cell in cells]
    held = {cell: column.coerce(cell) for cell in set(cells)}
    return column, [held[cell] for cell in cells]
