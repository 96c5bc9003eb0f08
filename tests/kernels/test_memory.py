import torch

from megatron_mpo.kernels import linear_logprobs, memory


def test_recycled_memory_is_not_lent_again_while_a_view_of_it_lives():
    def borrow(value):
        return memory.recycled((2048, 1024), torch.float32, torch.device("cpu")).fill_(value)

    view = borrow(1).detach().T[5:]
    others = [borrow(value) for value in (2, 3)]
    del others[0]
    others.append(borrow(4))
    assert [each.unique().tolist() for each in (view, *others)] == [[1], [3], [4]]


def test_heads_in_flight_together_keep_their_own_logits():
    torch.manual_seed(0)
    weight, labels = torch.randn(20_000, 8, requires_grad=True), torch.randint(20_000, (512,))
    for rows in (512, 300):  # the second round has the memory of the first
        states = torch.randn(2, rows, 8)
        ours = sum(linear_logprobs(each, weight, labels[:rows]).sum() for each in states)
        exact = (states.double() @ weight.double().T).log_softmax(2)[:, range(rows), labels[:rows]].sum()
        actual, expected = (torch.autograd.grad(total, weight)[0] for total in (ours, exact))
        assert (actual - expected).norm() < 2e-6 * expected.norm()
