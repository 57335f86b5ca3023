"""The worked examples in the docstrings of the `weights` package, against the code."""

from megarlhf import Layout
from megarlhf.models.architecture import Architecture, Layer
from megarlhf.models.kinds.attention import Attention
from megarlhf.models.kinds.mlp import MLP
from megarlhf.models.kinds.norm import RMSNorm
from megarlhf.weights.reshard_plan import Holders, Resharding
from megarlhf.weights.weight_map import WeightMap


def weight_map(ffn_hidden_size=6):
    """Return the map of one layer with a hidden size of 4, and 3 KV groups, each of two query heads of size 1."""
    norm = RMSNorm(eps=1e-6)
    attention = Attention(num_heads=6, num_kv_heads=3, head_dim=1, rope=None)
    layer = Layer.pre_norm(attention, MLP(ffn_hidden_size=ffn_hidden_size), norm)
    return WeightMap(
        Architecture(layers=(layer,), final_norm=norm, hidden_size=4, embedding_rows=8, tie_embeddings=False)
    )


def slices_at_tp2(parameter, tp_rank):
    """Return a parameter's shard slices as the projection's name, its rows, and their first row in the parameter."""
    layout = Layout(tp=2)
    slices = weight_map().shard_slices(layout, layout.rank_coords(2)[tp_rank])
    return [(s.tensor.split(".")[-2], s.box[0], s.offset[0]) for s in slices if s.parameter.endswith(parameter)]


def test_a_shard_of_an_mlp_has_its_gate_rows_and_then_its_up_rows():
    assert slices_at_tp2("linear_fc1.weight", 1) == [("gate_proj", range(3, 6), 0), ("up_proj", range(3, 6), 3)]


def test_qkv_is_interleaved_by_kv_group_and_the_last_rank_is_padded():
    assert [name for name, _, _ in slices_at_tp2("linear_qkv.weight", 0)] == ["q_proj", "k_proj", "v_proj"] * 2
    last_group = [("q_proj", range(4, 6), 0), ("k_proj", range(2, 3), 2), ("v_proj", range(2, 3), 3)]
    assert slices_at_tp2("linear_qkv.weight", 1) == last_group


def test_from_tp4_to_tp2_a_rank_receives_only_its_neighbours_rows():
    training = Layout(tp=4)
    source = Holders(weight_map(ffn_hidden_size=8), training, training.rank_coords(4))
    plan = Resharding(source, Layout(tp=2))
    for receiver in range(4):
        rows_by_sender = {
            sender: move.box[0]
            for sender in range(4)
            for move in source.moves(sender, receiver, plan.wanted_slices(receiver))
            if move.held.tensor.endswith("up_proj.weight")
        }
        assert rows_by_sender == {rank: range(2 * rank, 2 * rank + 2) for rank in (receiver, receiver ^ 1)}
