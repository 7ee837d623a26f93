import pytest
from msgspec.structs import replace

from kerneltui.records.errors import InputError
from kerneltui.suite.choice import MOST_BLOCKS, choose_blocks, named_blocks
from tests.suite.kit import block, nested

LAYERS = ["encoder.layer.0", "encoder.layer.1"]
ENCODER = nested(
    block("model", [""], 1.0),
    block("encoder", ["encoder"], 0.9),
    block("layer", LAYERS, 0.88),
    block("attention", [f"{layer}.attention" for layer in LAYERS], 0.5),
    block("embeddings", ["embeddings"], 0.08),
    block("pooler", ["pooler"], 0.01, leaf=True),
)
GENERATION = [
    replace(block(f"{name}_{phase}", paths, share * part, name, phase), within=(f"model_{phase}",) * (name != "model"))
    for phase, share in (("decode", 0.7), ("prefill", 0.2))
    for name, paths, part in (("model", [""], 1.0), ("layer", LAYERS, 0.9))
]


def chosen(reasons):
    return sorted(name for name, reason in reasons.items() if not reason)


def test_whole_layers_go_before_their_stack_and_their_parts():
    reasons = choose_blocks(ENCODER, {})
    assert chosen(reasons) == ["embeddings", "layer"]
    assert reasons["attention"] == "it overlaps layer" and "less than 2%" in reasons["pooler"]


def test_a_final_norm_does_not_displace_the_layers_that_have_such_norms_too():
    norm = block("norm", [*(f"{layer}.norm" for layer in LAYERS), "encoder.norm"], 0.05, leaf=True)
    assert chosen(choose_blocks(nested(*ENCODER, norm), {})) == ["embeddings", "layer"]


def test_the_parts_stand_in_for_a_layer_that_cannot_be_cut_out():
    assert chosen(choose_blocks(ENCODER, {"layer": "it takes a callable"})) == ["attention", "embeddings"]


def test_the_parts_stand_in_for_a_layer_that_no_patch_could_use():
    blocks = [replace(one, unpatchable="it has a table" * (one.name == "layer")) for one in ENCODER]
    assert chosen(choose_blocks(blocks, {})) == ["attention", "embeddings"]
    with pytest.raises(InputError, match="it has a table"):
        named_blocks(blocks, {}, ["layer"])


def test_decoding_takes_the_whole_step_and_prefill_its_layers():
    assert chosen(choose_blocks(GENERATION, {})) == ["layer_prefill", "model_decode"]


def test_an_encoder_that_runs_outside_the_step_is_searched_beside_it():
    encoder = block("encoder_layer", ["source.0", "source.1"], 0.1)
    assert chosen(choose_blocks([*GENERATION, encoder], {})) == ["encoder_layer", "layer_prefill", "model_decode"]


def test_small_layers_do_not_displace_the_block_that_has_the_time():
    assert chosen(choose_blocks(nested(block("model", [""], 1.0), block("norm", ["a", "b"], 0.1)), {})) == ["model"]


def test_only_so_many_blocks_are_searched():
    blocks = [block(f"b{n}", [f"m{n}"], 0.03 + n / 1000, leaf=True) for n in range(MOST_BLOCKS + 1)]
    assert [name for name, reason in choose_blocks(blocks, {}).items() if reason] == ["b0"]


@pytest.mark.parametrize("name", ["attention", "Attention", "encoder.layer.1.attention"])
def test_the_user_names_a_block_by_name_class_or_path(name):
    assert chosen(named_blocks(ENCODER, {}, [name, name, "pooler"])) == ["attention", "pooler"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [(["Atention"], "Did you mean Attention"), (["layer", "attention"], "overlaps layer"), (["model"], "too large")],
)
def test_a_choice_that_cannot_be_searched_is_refused(names, cause):
    with pytest.raises(InputError, match=cause):
        named_blocks(ENCODER, {"model": "too large"}, names)


def test_a_step_that_serves_few_of_its_calls_gives_way_to_its_layers():
    step = replace(GENERATION[0], unserved=6, floor_ms=1.0, most_gain=1.1)
    assert chosen(choose_blocks([step, *GENERATION[1:]], {})) == ["layer_decode", "layer_prefill"]
