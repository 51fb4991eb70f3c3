import pytest

from llm_jax import UserError, preset
from llm_jax.models.build import annotated_params, parameter_count
from llm_jax.models.registry import PRESETS

PUBLISHED = {
    "t5-small": 60_506_624,
    "t5-base": 222_903_552,
    "t5-large": 737_668_096,
    "t5-3b": 2_851_598_336,
    "t5-11b": 11_307_321_344,
    "t5-1.1-small": 76_961_152,
    "t5-1.1-base": 247_577_856,
    "t5-1.1-large": 783_150_080,
    "t5-1.1-xl": 2_849_757_184,
    "t5-1.1-xxl": 11_135_332_352,
    "mt5-small": 300_176_768,
    "mt5-base": 582_401_280,
    "mt5-large": 1_229_581_312,
    "mt5-xl": 3_742_619_648,
    "mt5-xxl": 12_921_057_280,
    "byt5-small": 299_637_760,
    "byt5-base": 581_653_248,
    "byt5-large": 1_228_183_552,
    "byt5-xl": 3_737_801_728,
    "byt5-xxl": 12_906_899_328,
    "switch-base-8": 619_339_008,
    "switch-base-64": 3_790_748_928,
    "switch-base-128": 7_415_217_408,
    "gpt3-small": 125_226_240,
    "gpt3-medium": 355_871_744,
    "gpt3-large": 760_300_032,
    "gpt3-xl": 1_315_723_264,
    "gpt3-2.7b": 2_651_553_280,
    "gpt3-6.7b": 6_658_404_352,
    "gpt3-13b": 12_853_386_240,
    "gpt3-175b": 174_604_259_328,
    "llama-7b": 6_738_415_616,
    "llama-13b": 13_015_864_320,
    "llama-33b": 32_528_943_616,
    "llama-65b": 65_285_660_672,
    "llama2-7b": 6_738_415_616,
    "llama2-13b": 13_015_864_320,
    "llama2-70b": 68_976_648_192,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "llama3.1-405b": 405_853_388_800,
    "llama3.2-1b": 1_235_814_400,
    "llama3.2-3b": 3_212_749_824,
    "mistral-7b": 7_241_732_096,
    "mistral-7b-v0.3": 7_248_023_552,
    "mixtral-8x7b": 46_702_792_704,
    "mixtral-8x22b": 140_620_634_112,
    "qwen2-0.5b": 494_032_768,
    "qwen2-1.5b": 1_543_714_304,
    "qwen2-7b": 7_615_616_512,
    "qwen2-72b": 72_706_203_648,
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-14b": 14_768_307_200,
    "qwen3-32b": 32_762_123_264,
}


@pytest.mark.parametrize("name", PRESETS | PUBLISHED)
def test_parameter_count(name):
    assert parameter_count(preset(name)) == PUBLISHED[name]


def test_t5s_head_size_is_independent_of_d_model():
    query = annotated_params(preset("t5-11b"))["encoder"]["layers"]["attention"]["query"]["kernel"]
    assert (query.value.shape, query.names) == ((24, 1024, 16384), ("layers", "embed", "heads"))


@pytest.mark.parametrize(("d_model", "d_ff"), [(768, 2048), (2048, 5632), (4096, 11008)])
def test_the_two_thirds_rule(d_model, d_ff):
    assert preset("t5-base", d_model=d_model, ffn="geglu", d_ff=None).d_ff == d_ff
    assert preset("gpt3-xl", d_model=d_model).d_ff == 4 * d_model
    assert preset("gpt3-xl", d_model=d_model).replace(ffn="swiglu").d_ff == d_ff


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_kv_heads": 5}, "Choose from: 1, 2, 4, 8, 16, 32"),
        ({"num_heads": 24}, "does not divide d_model"),
        ({"head_dim": 7}, "even head_dim"),
        ({"ffn": "swigloo"}, "Did you mean 'swiglu'"),
        ({"rope_scaling": {"name": "yarn", "factor": 2}}, "needs original_length"),
        ({"positions": "none", "rope_scaling": {"name": "ntk", "factor": 2}}, "needs positions = rope"),
    ],
)
def test_impossible_shapes_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        preset("llama-7b", **fields)
