"""What the 7B model is given on cards of each size. These are sums, not allocations."""

import dataclasses
import functools
import re

import pytest

from duplex.errors import DuplexError
from duplex.models.personaplex import load as loading
from duplex.models.personaplex.budget import GB, Footprint, Machine
from duplex.models.personaplex.formats import choose_formats
from duplex.models.personaplex.geometry import Geometry, Stack
from duplex.options import EngineOptions
from duplex.scheduler.costs import Cost
from tests.support.checkpoints import load


def choice(free_gb, on_gpu=True, host_gb=0, geometry=None, gb_per_s=3000, loaded=None, **options):
    machine = Machine(on_gpu, int(free_gb * GB), host_gb * GB, gb_per_s * GB)
    return choose_formats("7b", geometry or Geometry(), EngineOptions(**options), machine, loaded=loaded)


def plan(*arguments, **options):
    return choice(*arguments, **options).budget


def full_windows(budget):
    return min(budget.capacity.sessions, budget.capacity.pages // budget.capacity.window)


@pytest.mark.parametrize(
    ("free_gb", "precision"),
    [
        (80, "bfloat16"),
        (23, "bfloat16"),
        (17.8, "bfloat16+int8_cache"),
        (15.5, "bfloat16+int8_cache+int8_weights"),
        (10.4, "bfloat16+int8_cache+int8_weights"),
        (10.0, "bfloat16+int4_cache+int8_weights"),
        (8.1, "bfloat16+int8_cache+int4_weights"),
        (7.4, "bfloat16+int4_cache+int4_weights"),
    ],
)
def test_with_no_flags_the_widest_formats_that_fit_are_taken_and_named(free_gb, precision):
    budget, notice, _ = choice(free_gb)
    assert str(budget.formats) == precision and full_windows(budget) >= 1
    if precision == "bfloat16":
        assert notice is None
    else:
        assert "--weight-bits {} --cache-bits {}".format(*budget.formats.bits) in notice


def test_a_slow_card_narrows_until_one_call_is_on_time():
    assert [plan(23, gb_per_s=speed).formats.bits for speed in (900, 260, 100)] == [(16, 16), (8, 8), (4, 8)]


def test_formats_narrow_until_they_serve_max_sessions_and_no_further():
    chosen = {calls: choice(84, host_gb=128, max_sessions=calls) for calls in (30, 60, 110, 4000)}
    assert [each.budget.formats.cache_bits for each in chosen.values()] == [16, 8, 4, 4]
    assert all(chosen[calls].budget.calls["duplex"] == calls for calls in (30, 60, 110))
    assert "that serve 60 calls on time" in chosen[60].notice and "closest" in chosen[4000].notice
    assert chosen[4000].budget.formats.weight_bits > 4
    assert plan(84, host_gb=128, max_sessions=60, llm_url="http://localhost").formats.bits == (16, 16)  # `turn` calls


def test_the_start_up_line_says_what_the_next_formats_would_serve():
    budget, _, next_up = choice(47, gb_per_s=780)
    line = loading.capacity_line(budget.calls, budget.formats, next_up)
    assert next_up.calls["duplex"] > budget.calls["duplex"] > 1
    assert (
        f"serves {budget.calls['duplex']} duplex" in line
        and f"-bits 8 would serve about {next_up.calls['duplex']} " in line
    )


@pytest.mark.parametrize("gap_gb", [0.05, 0.2])
def test_no_card_is_refused_after_loading_for_the_gaps_that_loading_leaves(gap_gb):
    for tenths in range(76, 200):
        before = plan(tenths / 10).formats
        after = plan(tenths / 10 - gap_gb, loaded=before)
        assert after.formats.weight_bits == before.weight_bits and full_windows(after) >= 1
    assert plan(7.5, loaded=plan(8.1).formats).formats.bits == (4, 4)


def test_a_card_without_bfloat16_gets_float16():
    machine = Machine(True, 15 * GB, 0, 300 * GB, has_bfloat16=False)
    assert str(choose_formats("7b", Geometry(), EngineOptions(), machine).budget.formats).startswith("float16+")


@pytest.mark.parametrize(
    ("free_gb", "spared"), [(84, True), (23, True), (20, False), (16, True), (12, False), (8, False)]
)
def test_a_transcriber_gets_room_unless_that_would_cost_the_speech_model_quality(free_gb, spared):
    choose = functools.partial(choose_formats, "7b", Geometry(), EngineOptions())
    assert loading.can_spare(choose, Machine(True, free_gb * GB, 0, 900 * GB), loading.TRANSCRIBER_BYTES) == spared


def test_a_cpu_gives_up_float32_before_it_quantises_and_takes_it_back_after():
    assert [str(plan(gb, on_gpu=False).formats) for gb in (64, 24, 15)] == [
        "float32",
        "bfloat16",
        "float32+int8_weights",
    ]


def test_a_format_that_was_asked_for_is_never_narrowed():
    assert plan(80, weight_bits=4).formats.bits == (4, 16) and choice(80, weight_bits=4).notice is None
    with pytest.raises(DuplexError, match=r"needs 1\d\.\d GB .* 15\.5 GB is free on the GPU.*pass --weight-bits 4,"):
        plan(15.5, weight_bits=16)
    with pytest.raises(DuplexError, match=r"needs 7\.\d GB .* Free some, or use a larger machine"):
        plan(5)


def test_eight_bits_fit_a_16_gb_card_and_64_full_windows_on_an_80_gb_one():
    assert full_windows(plan(15.5, weight_bits=8)) >= 2
    assert full_windows(plan(79 * 2**30 / GB, cache_bits=8)) >= 64


def test_a_4_bit_cache_fits_128_full_windows_and_256_turn_calls_on_80_gb():
    budget = plan(80, host_gb=128, cache_bits=4)
    assert budget.formats.weight_bits == 16 and full_windows(budget) >= 128 and budget.capacity.sessions >= 256


@pytest.mark.parametrize("free_gb", [7.4, 7.9, 11.5, 23, 80])
@pytest.mark.parametrize("host_gb", [0, 128])
def test_the_cache_never_eats_the_workspace_even_at_the_largest_cache_gb(free_gb, host_gb):
    with pytest.raises(DuplexError, match="cache_gb must be from") as refusal:
        plan(free_gb, host_gb=host_gb, cache_gb=free_gb)
    least, most = map(float, re.findall(r"\d+\.\d+", refusal.value.message))
    for cache_gb in (None, least, most):
        budget = plan(free_gb, host_gb=host_gb, cache_gb=cache_gb)
        sizes, capacity = Footprint(Geometry(), budget.formats, on_gpu=True), budget.capacity
        held = sizes.weights + (capacity.pages + 1) * sizes.page + (capacity.sessions + 1) * sizes.codec_slot
        assert held + sizes.workspace(capacity.sessions) <= free_gb * GB and full_windows(budget) >= 1


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_page_takes_the_bytes_that_were_budgeted(tiny_folder, bits):
    model = load(tiny_folder, cache_bits=bits, max_sessions=1)
    assert sum(paged.nbytes for paged in model.memory.cache.paged) == (model.capacity.pages + 1) * model.page_bytes
    assert model.info.precision == {16: "float32", 8: "float32+int8_cache", 4: "float32+int4_cache"}[bits]


def test_heads_that_cannot_be_rotated_refuse_a_4_bit_cache_only_if_it_was_asked_for():
    geometry = Geometry(Stack(3072, 32, 32, 8448, 3000))
    assert plan(80, geometry=geometry).formats.bits == (16, 16)
    with pytest.raises(DuplexError, match=r"power of two.* is 96"):
        plan(80, geometry=geometry, cache_bits=4)


@pytest.mark.parametrize(
    ("step_s", "verdict"),
    [(0.02, "quick enough for real"), (0.06, "enough for short"), (0.2, "too slow.*--weight-bits 4")],
)
def test_a_cpu_says_whether_it_is_quick_enough(tiny, monkeypatch, step_s, verdict):
    monkeypatch.setattr(tiny, "costs", dataclasses.replace(tiny.costs, step=Cost(0, step_s), rows_per_page=0.001))
    assert re.search(verdict, loading.cpu_speed(tiny, plan(64, on_gpu=False).formats))


@pytest.mark.parametrize(("bytes_per_s", "reason"), [(20e9, "needs a GPU"), (200e9, "may be quick enough")])
def test_with_no_model_named_a_quick_cpu_is_told_what_to_try(monkeypatch, bytes_per_s, reason):
    monkeypatch.setattr(loading, "bandwidth", lambda device: bytes_per_s)
    monkeypatch.setattr(loading, "free_bytes", lambda device: 32 * GB)
    with pytest.raises(DuplexError, match=reason):
        loading.require_gpu("7b", EngineOptions(device="cpu"))
