import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_meta import expression
from kernel_meta.arch import Device, parse_device, parse_target, runnable_targets
from kernel_meta.columns import Column
from kernel_meta.errors import AmbiguousRequest, KernelNotFound, RequestError
from kernel_meta.resolve.resolver import Resolver
from tests.support.tables import COLUMNS, grid_rows, make_row, make_table


def resolve(rows, arch="sm_90", driver=None, columns=COLUMNS, **request):
    table = make_table(rows, columns=columns)
    request = {"dtype": "bf16", "head_dim": 128, **request}
    request = {name: value for name, value in request.items() if value is not None}
    return table.row(Resolver(table).resolve(Device(arch, driver), request))


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("sm_75", []),
        ("sm_80", ["sm_80", "compute_80"]),
        ("sm_89", ["sm_86", "sm_80", "compute_80"]),
        ("sm_90", ["sm_90a", "sm_90", "compute_90a", "compute_80"]),
        ("sm_100", ["sm_100a", "sm_100f", "sm_100", "compute_80"]),
        ("sm_103", ["sm_103a", "sm_100f", "sm_100", "compute_80"]),
        ("sm_107", ["sm_100f", "sm_100", "compute_80"]),
        ("sm_120", ["compute_80"]),
        ("gfx942", ["gfx942"]),
        ("gfx942-mi308", ["gfx942-mi308", "gfx942"]),
    ],
)
def test_targets_that_a_device_runs_most_specific_first(device, expected):
    targets = "compute_80 compute_90a sm_80 sm_86 sm_90 sm_90a sm_100 sm_100f sm_100a sm_103a"
    targets += " gfx942 gfx942-mi308 gfx950"
    assert runnable_targets(targets.split(), Device(device)) == expected


@pytest.mark.parametrize("spelling", ["SM90", "sm_90", "90", "9.0", 90, 9.0, (9, 0), " sm_90a "])
def test_spellings_of_a_device(spelling):
    assert parse_device(spelling) == Device("sm_90")


@pytest.mark.parametrize("name", ["", "hopper", "9", "sm_90x", "sm_1000"])
def test_unknown_architecture(name):
    with pytest.raises(RequestError, match="not an architecture"):
        parse_target(name)


@pytest.mark.parametrize("dtype", ["bf16", "BF16", "bfloat16", "torch.bfloat16", torch.bfloat16])
def test_spellings_of_values(dtype):
    row = resolve(grid_rows(), dtype=dtype, head_dim="64", causal="True")
    assert (row.arch, row.values["dtype"], row.values["causal"]) == ("sm_90a", "bf16", True)


def test_default_stands_in_and_is_never_swapped_for_what_exists():
    assert resolve(grid_rows()).values["causal"] is False
    with pytest.raises(KernelNotFound, match="causal is true, not false"):
        resolve([make_row(causal=True)])


def test_a_result_column_must_be_given_even_if_one_entry_fits():
    with pytest.raises(AmbiguousRequest, match=r"add dtype \(bf16\)") as caught:
        resolve([make_row()], dtype=None)
    assert caught.value.columns == ("dtype",)


def test_a_default_may_follow_another_column():
    columns = (*COLUMNS, Column("kv_dtype", "dtype", default_from="dtype"))
    rows = [make_row(kv_dtype="bf16"), make_row(kv_dtype="e4m3")]
    assert resolve(rows, columns=columns).values["kv_dtype"] == "bf16"
    assert resolve(rows, columns=columns, kv_dtype="e4m3").values["kv_dtype"] == "e4m3"


def test_a_guard_may_use_any_column():
    guard = "q_len <= (4 if dtype == 'bf16' else 8)"
    rows = [make_row(guard=guard), make_row(guard=guard, dtype="fp16")]
    assert resolve(rows, dtype="fp16", q_len=8).values["dtype"] == "fp16"
    with pytest.raises(KernelNotFound):
        resolve(rows, q_len=8)


def test_tile_follows_guards_then_preference():
    rows = [make_row(tile=16, guard="q_len <= tile"), make_row(tile=64), make_row(tile=128)]
    assert resolve(rows, q_len=16).values["tile"] == 16
    assert resolve(rows, q_len=17).values["tile"] == 128
    assert resolve(rows).values["tile"] == 128
    assert resolve(rows, q_len=1, tile=64).values["tile"] == 64
    with pytest.raises(KernelNotFound, match="needs q_len <= 16, but q_len=17"):
        resolve(rows, q_len=17, tile=16)


def test_unranked_tiles_are_ambiguous():
    with pytest.raises(AmbiguousRequest, match=r"fits 2 entries; add tile \(8, 32\)"):
        resolve([make_row(tile=8), make_row(tile=32)])


def test_overlapping_guards_are_ambiguous():
    rows = [make_row(guard="q_len <= 8"), make_row(guard="q_len >= 8")]
    with pytest.raises(AmbiguousRequest, match="add q_len"):
        resolve(rows)
    with pytest.raises(AmbiguousRequest, match="overlap"):
        resolve(rows, q_len=8)


def test_driver_version_chooses_a_build_or_is_named():
    old, new = make_row(min_driver=12000), make_row(min_driver=13000)
    assert resolve([old, new], driver=12080).min_driver == 12000
    assert resolve([old, new], driver=13000).min_driver == 13000
    with pytest.raises(KernelNotFound, match=r"CUDA 13\.0, but this one is for CUDA 12\.8"):
        resolve([new], driver=12080)


def test_an_entry_that_overflows_shared_memory_gives_way():
    rows = [make_row("sm_80", shared_bytes=99 * 1024 + 1), make_row("sm_80", tile=64)]
    assert resolve(rows, "sm_80").values["tile"] == 128
    assert resolve(rows, "sm_86").values["tile"] == 64


def test_a_miss_names_the_nearest_entries_and_what_ruled_each_out():
    with pytest.raises(KernelNotFound) as caught:
        resolve(grid_rows(), head_dim=96)
    error = pickle.loads(pickle.dumps(caught.value))
    assert {miss.mismatches for miss in error.nearest} == {
        (("head_dim", 96, 64),),
        (("head_dim", 96, 128),),
    }
    assert "Its values are 64, 128" in str(error)
    with pytest.raises(KernelNotFound, match="arch is sm_90a, which sm_100 cannot run"):
        resolve(grid_rows(), "sm_100")


def test_misspellings_get_a_suggestion():
    with pytest.raises(RequestError, match="did you mean 'head_dim'"):
        resolve(grid_rows(), headdim=64)
    with pytest.raises(KernelNotFound, match="did you mean 'bf16'"):
        resolve(grid_rows(), dtype="bf61")


@pytest.mark.parametrize("wrong", [{"head_dim": 1.5}, {"head_dim": [64]}, {"causal": "maybe"}])
def test_a_value_of_another_type_is_named(wrong):
    with pytest.raises(RequestError, match=f"{next(iter(wrong))} takes"):
        resolve(grid_rows(), **wrong)


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [("head_dim", 128, 128.0), ("head_dim", 1, True), ("causal", False, 0.0), ("causal", False, 0)],
)
def test_a_spelling_gets_the_same_answer_cold_and_warm(name, usual, other):
    resolver = Resolver(make_table(grid_rows(head_dims=(1, 128))))

    def answer(value):
        try:
            return resolver.resolve(Device("sm_90"), {"dtype": "bf16", "head_dim": 1, name: value})
        except RequestError as error:
            return str(error)

    cold, _, warm = answer(other), answer(usual), answer(other)
    assert cold == warm
    assert isinstance(cold, str) == isinstance(other, float)


@pytest.mark.parametrize("guard", ["256 % q_len == 0", "(q_len + 2) * 9223372036854775807 > 0"])
def test_a_guard_that_cannot_be_worked_out_fails_only_its_own_entry(guard):
    rows = [make_row(), make_row(tile=16, guard=guard), make_row(head_dim=256, guard=guard)]
    assert resolve(rows, q_len=0).values["tile"] == 128
    with pytest.raises(KernelNotFound, match="but q_len=0"):
        resolve(rows, head_dim=256, q_len=0)


def test_only_the_guards_of_entries_that_fit_the_columns_are_tested(monkeypatch):
    rows = [make_row(head_dim=n // 100, guard=f"q_len == {n}") for n in range(1000)]
    resolver, tested, evaluate = Resolver(make_table(rows)), set(), expression.evaluate
    monkeypatch.setattr(expression, "evaluate", lambda t, *v: tested.add(t) or evaluate(t, *v))
    for q_len in range(300, 400):
        number = resolver.resolve(Device("sm_90"), {"dtype": "bf16", "head_dim": 3, "q_len": q_len})
        assert resolver.table.row(number).guard == f"q_len == {q_len}"
    assert sum(isinstance(tree, tuple) for tree in tested) == 100


def test_a_column_with_more_values_than_a_byte_holds():
    table = make_table([make_row(head_dim=n) for n in range(700)])
    resolver = Resolver(table)
    for n in range(700):
        number = resolver.resolve(Device("sm_90"), {"dtype": "bf16", "head_dim": n})
        assert table.row(number).values["head_dim"] == n


GUARDS = {"": lambda n: True, "q_len <= 4": lambda n: n <= 4, "q_len % 2": lambda n: n % 2}
CELLS = {
    "dtype": st.sampled_from(["fp16", "bf16"]),
    "head_dim": st.sampled_from([64, 128]),
    "causal": st.booleans(),
    "tile": st.sampled_from([8, 16, 32, 128]),
}
RUNS = {"sm_100": ["sm_100a", "sm_100f", "compute_80"], "sm_103": ["sm_100f", "compute_80"]}
ROWS = st.builds(
    make_row,
    arch=st.sampled_from(["sm_90", *RUNS["sm_100"]]),
    guard=st.sampled_from(list(GUARDS)),
    **CELLS,
)


def scan(rows, arch, request):
    wanted = {"causal": False, **request}
    q_len = wanted.pop("q_len")

    def rank(row):
        tile = {16: 0, 128: 1}.get(row.values["tile"], 2)
        return RUNS[arch].index(row.arch), tile, not row.guard

    fits = [
        row
        for row in rows
        if row.arch in RUNS[arch] and wanted.items() <= row.values.items()
        if GUARDS[row.guard](q_len)
    ]
    best = [row for row in fits if rank(row) == min(map(rank, fits))]
    if not fits:
        return KernelNotFound
    return best[0].symbol if len(best) == 1 and "dtype" in wanted else AmbiguousRequest


@settings(max_examples=150)
@given(
    st.lists(ROWS, min_size=10, max_size=40, unique_by=lambda row: row.symbol),
    st.sampled_from(list(RUNS)),
    st.lists(
        st.fixed_dictionaries(
            {"q_len": st.integers(0, 9), "head_dim": CELLS["head_dim"]},
            optional={name: CELLS[name] for name in ("dtype", "causal", "tile")},
        ),
        min_size=4,
        max_size=8,
    ),
)
def test_agrees_with_a_naive_scan(rows, arch, requests):
    resolver = Resolver(make_table(rows))
    for request in requests:
        try:
            answer = resolver.table.row(resolver.resolve(Device(arch), request)).symbol
        except (KernelNotFound, AmbiguousRequest) as error:
            answer = type(error)
        assert answer == scan(rows, arch, request)
