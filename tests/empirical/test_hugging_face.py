"""Tiny random models of transformers and peft, with padded batches and no wrapper."""

import pytest
import torch

from nnrmt import InputError, empirical_ck, empirical_ntk, ntk_operator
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
    assert_matches(empirical_ck(model, TOKENS), h @ h.T / 20)
