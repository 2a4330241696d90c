import numpy as np
import torch

from circuits.handbuilt import induction_model
from circuits.store import native_model
from circuits.store.manifest import Sizes


def test_only_the_given_weights_are_set_layer_by_layer():
    sizes = Sizes(n_layers=2, n_heads=1, d_model=3, d_head=2, d_vocab=4, n_ctx=5, d_mlp=6)
    model = native_model.zero_model(sizes, "small")
    W_E, W_in = np.arange(12.0).reshape(4, 3), np.arange(36.0).reshape(2, 3, 6)
    native_model.set_weights(model, {"W_E": W_E, "W_in": W_in})
    assert model.W_E.tolist() == W_E.tolist()
    assert [weights["W_in"].tolist() for weights in native_model.layer_weights(model)] == W_in.tolist()
    assert sum(weight.sum() for weight in model.parameters()) == W_E.sum() + W_in.sum()


def test_one_sequence_gives_its_logits_and_each_layers_patterns():
    logits, (previous, induction) = native_model.logits_and_patterns(induction_model(8, 4), torch.tensor([3, 7, 5, 3]))
    assert logits[-1].argmax() == 7
    assert previous[0].argmax(-1).tolist() == [0, 0, 1, 2]
    assert induction[0, -1].argmax() == 1
