"""Tiny random models of transformers and peft, with padded batches and no wrapper."""

import pytest
import torch
import torch.nn.functional as F

from nnrmt import InputError, empirical_ck, empirical_ntk, layer_kernels, ntk_operator
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.empirical.zoo import Net, randomised, samples

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

LENGTHS = torch.tensor([5, 2, 3, 5, 1])
MASK = (torch.arange(5) < LENGTHS[:, None]).long()
IDS = (samples(5, 5, tokens=10) + 1) * MASK
TOKENS = transformers.BatchEncoding({"input_ids": IDS, "attention_mask": MASK})


def unpadded_ntk(model, select):
    """The kernel of the sentences without their padding, one at a time."""
    by_index = Net(lambda m, i: select(m.f(IDS[i, : LENGTHS[i]])), f=model)
    return summed(looped_ntk(by_index, torch.arange(5)))


def test_bert():
    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=11, num_hidden_layers=2, **sizes)
    model = randomised(transformers.BertForSequenceClassification(config))
    exact = unpadded_ntk(model, lambda out: out.logits)
    assert_matches(empirical_ntk(model, TOKENS, select="logits"), exact)
    assert_matches(ntk_operator(model, TOKENS, select="logits") @ torch.eye(5), exact)
    h = model.bert(**TOKENS).pooler_output.detach()
    assert_matches(empirical_ck(model, TOKENS), h @ h.T / 4)
    with pytest.raises(InputError, match="keys 'logits'"):
        empirical_ntk(model, TOKENS)


@pytest.mark.parametrize("targets", [None, ["c_attn", "lm_head"]], ids=["all weights", "LoRA"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_gpt2(targets):
    def last_token(out, batch):
        return out.logits[torch.arange(len(out.logits)), batch["attention_mask"].sum(1) - 1, :2]

    config = transformers.GPT2Config(vocab_size=11, n_positions=5, n_embd=4, n_layer=1, n_head=2)
    model = base = transformers.GPT2LMHeadModel(config)
    if targets:
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=targets))
    exact = unpadded_ntk(randomised(model), lambda out: out.logits[:, -1, :2])
    assert_matches(empirical_ntk(model, TOKENS, select=last_token), exact)
    h = base.transformer(**TOKENS).last_hidden_state.flatten(1).detach()
    assert_matches(empirical_ck(model, TOKENS, mask=False), h @ h.T / 20)
    h = (h.view(5, 5, 4) * (MASK / LENGTHS[:, None].double().sqrt())[..., None]).flatten(1)
    assert_matches(empirical_ck(model, TOKENS), h @ h.T / 4)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_the_main_blocks_give_the_hidden_states_of_the_sentences_alone(kind):
    sizes = {"vocab_size": 11, "hidden_size": 4, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0, "intermediate_size": 6}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=7, **sizes)
    model = randomised(transformers.AutoModel.from_config(config))
    left = {
        key: torch.stack([F.pad(row[:n], (7 - n, 0)) for row, n in zip(t, LENGTHS, strict=True)])
        for key, t in TOKENS.items()
    }
    kernels = layer_kernels(model, left)
    names = {"bert": "embeddings encoder.layer.0 encoder.layer.1", "gpt2": "drop h.0 h.1"}
    assert list(kernels) == names[kind].split()
    alone = [model(IDS[[i], :n], output_hidden_states=True) for i, n in enumerate(LENGTHS)]
    for depth, kernel in enumerate(list(kernels.values())[:2]):
        h = torch.cat([out.hidden_states[depth].mean(1) for out in alone]).detach()
        assert_matches(kernel, h @ h.T / 4)
