import torch

from megatron_mpo.kernels import memory
from megatron_mpo.kernels.head import linear_logprobs


def test_pooled_memory_is_not_reused_while_a_view_of_it_is_alive():
    def allocate(value):
        return memory.pooled_empty((2048, 1024), torch.float32, torch.device("cpu")).fill_(value)

    view = allocate(1).detach().T[5:]
    others = [allocate(value) for value in (2, 3)]
    del others[0]
    others.append(allocate(4))
    assert [each.unique().tolist() for each in (view, *others)] == [[1], [3], [4]]


def test_heads_in_flight_together_keep_their_own_logits():
    torch.manual_seed(0)
    weight, labels = torch.randn(20_000, 8, requires_grad=True), torch.randint(20_000, (512,))
    for rows in (512, 300):  # the second round reuses the memory of the first
        states = torch.randn(2, rows, 8)
        ours = sum(linear_logprobs(each, weight, labels[:rows]).sum() for each in states)
        exact = (states.double() @ weight.double().T).log_softmax(2)[:, range(rows), labels[:rows]].sum()
        actual, expected = (torch.autograd.grad(total, weight)[0] for total in (ours, exact))
        assert (actual - expected).norm() < 2e-6 * expected.norm()
