"""`heedful.enable()`: a program means what it meant, and Heedful does the work."""

import math
import subprocess
import sys

import pytest
import torch
from compilers import compile_whole
from test_sdpa import BLIND_ROW, TOLERANCES, gradients
from torch.nn import attention
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import heedful

OPERATOR = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def switched(run, served=1, passed_back=0):
    """What `run` gives with the switch on, and then with it off."""
    before = heedful.stats()
    with heedful.enable():
        ours = run()
    theirs, after = run(), heedful.stats()
    counts = [after[name] - before[name] for name in ("served", "passed_back")]
    assert counts == [served, passed_back], after
    return ours, theirs


def close(ours, theirs, dtype=torch.float32):
    torch.testing.assert_close(ours, theirs, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("mask", [None, BLIND_ROW, torch.randn(2, 1, 1, 9).expand(2, 4, 5, 9)])
def test_outputs_and_gradients_are_pytorchs(dtype, mask):
    q, k, v = (
        torch.randn(2, n, heads, 16).to(dtype).transpose(1, 2)
        for n, heads in [(5, 4), (9, 2), (9, 2)]
    )
    mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
    options = {"attn_mask": mask, "is_causal": mask is None, "scale": 0.3, "enable_gqa": True}
    close(*switched(lambda: torch_sdpa(q, k, v, **options)), dtype)
    close(*switched(lambda: gradients(torch_sdpa, q, k, v, **options)), dtype)


@pytest.mark.parametrize("stored_dim", [8, 16])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_both_results_lie_in_memory_as_pytorchs_do(order, stored_dim):
    q = torch.randn(3, 3, 3, stored_dim).permute(order)[..., :8]
    mask = torch.zeros(3, 3).index_fill(0, torch.tensor(1), -math.inf)
    ours, theirs = switched(lambda: OPERATOR(q, q, q, attn_mask=mask))
    torch.testing.assert_close(ours, theirs, check_stride=True)


def test_a_compiled_program_is_served_and_trains():
    compiled = compile_whole(torch_sdpa, "inductor")
    tensors = torch.randn(3, 2, 5, 4, 16).transpose(2, 3)
    close(*switched(lambda: gradients(compiled, *tensors, is_causal=True)))


def test_what_cannot_be_served_goes_back_with_its_reason():
    q, wide = torch.randn(1, 2, 3, 8).double(), torch.randn(1, 1, 3, 2048)
    assert torch.equal(*switched(lambda: torch_sdpa(q, q, q), 0, 1))
    assert torch.equal(*switched(lambda: torch_sdpa(wide, wide, wide), 0, 1))
    reasons = " ".join(heedful.stats()["reasons"])
    assert "query is not float32" in reasons and "head_dim is 2048" in reasons
    with heedful.enable(), pytest.raises(RuntimeError, match="dropout"):
        OPERATOR(q, q, q, 0.5)


def test_a_call_on_which_pytorch_is_faster_goes_back():
    q, k = torch.randn(1, 8, 512, 64), torch.randn(1, 8, 1, 64)
    assert torch.equal(*switched(lambda: torch_sdpa(q, k, k), 0, 1))
    assert "PyTorch is as fast on 4 keys or fewer" in heedful.stats()["reasons"]


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_row_of_the_lowest_finite_bias_means_what_it_did(dtype):
    """transformers hides keys so, and a padding token may see no other."""
    q, k, v = torch.randn(3, 1, 2, 40, 32).to(dtype)
    mask = torch.full((40, 40), torch.finfo(dtype).min, dtype=dtype).triu()
    close(*switched(lambda: torch_sdpa(q, k, v, mask)), dtype)


def test_pytorchs_own_samples_pass_forward_and_backward():
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (x for x in op_db if x.name == "nn.functional.scaled_dot_product_attention")
    before = heedful.stats()["served"]
    for sample in info.sample_inputs("cpu", torch.float32):

        def run(sample=sample):
            tensors, options = (sample.input, *sample.args), sample.kwargs
            torch.manual_seed(0)
            return torch_sdpa(*tensors, **options), gradients(torch_sdpa, *tensors, **options)

        with heedful.enable():
            ours = run()
        close(ours, run())
    assert heedful.stats()["served"] > before


PADDING = torch.arange(7) >= torch.tensor([7, 2, 5])[:, None]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"src_key_padding_mask": PADDING},
        {"src_key_padding_mask": PADDING.flip(1)},
        {"mask": torch.ones(7, 7, dtype=torch.bool).triu(1), "src_key_padding_mask": PADDING},
    ],
)
def test_an_encoder_is_reached_and_its_padding_holds_what_it_did(masks):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(3, 7, 32)
    close(*switched(lambda: encoder(x, **masks), served=2))


def test_multi_head_attention_is_served_unless_its_weights_are_wanted():
    layer, x = torch.nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.randn(3, 7, 32)
    close(*switched(lambda: layer(x, x, x, PADDING, need_weights=False)))
    close(*switched(lambda: layer(x, x, x, PADDING), 0, 1))


def test_the_switch_nests_and_is_listed():
    q = torch.randn(1, 2, 3, 8)

    def is_on():
        before = heedful.stats()["served"]
        torch_sdpa(q, q, q)
        is_served = heedful.stats()["served"] > before
        assert attention.current_flash_attention_impl() == ("heedful" if is_served else None)
        return is_served

    assert "heedful" in attention.list_flash_attention_impls() and not is_on()
    heedful.enable()
    with heedful.enable():
        assert is_on()
    assert is_on()
    heedful.disable()
    heedful.disable()
    assert not is_on()
    attention.activate_flash_attention_impl("heedful")
    assert is_on()
    attention.restore_flash_attention_impl()
    assert not is_on()


def test_installing_the_package_does_not_even_load_it():
    code = """if True:
        import sys, torch
        q = torch.randn(1, 2, 3, 8)
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
        assert "heedful" not in sys.modules
        assert "heedful" in torch.nn.attention.list_flash_attention_impls()
    """
    subprocess.run([sys.executable, "-I", "-c", code], check=True)
